"""Runs one part of a draw: quietly, and if need be in a process of its own, on a mount or on the stand-in device."""

import contextlib
import functools
import gc
import logging
import os
import pickle
import signal
import traceback
import warnings
from pathlib import Path
from unittest import mock

import jinja2

from tests import mounts, processes, stand_in


class Mismatch(Exception):
    pass


class Raised(Exception):
    """A part ended otherwise than by returning. The arguments are the kind of ending and its description."""

    def __str__(self):
        return self.args[1] or self.args[0]


def require(condition, reason):
    if not condition:
        raise Mismatch(reason)


_compile_once = functools.lru_cache(jinja2.Environment.compile)


@contextlib.contextmanager
def surroundings(is_quiet):
    with contextlib.ExitStack() as stack:
        # Every save compiles the model card's template again, which takes longer than the rest of it.
        stack.enter_context(mock.patch.object(jinja2.Environment, "compile", _compile_once))
        # When a loader is collected as part of a cycle, torch waits this long for each persistent worker: 5 seconds.
        stack.enter_context(mock.patch("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1))
        stack.callback(gc.collect)
        if is_quiet:
            nowhere = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
            stack.enter_context(contextlib.redirect_stderr(nowhere))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.CRITICAL)
        yield


def describe(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {str(error)[:300]}"


def _outcome(part, one, scratch, args, is_quiet):
    with surroundings(is_quiet):
        try:
            return part(one, scratch, *args)
        except Mismatch as mismatch:
            return mismatch
        except SystemExit as exit:
            return Raised(f"SystemExit({exit.code})", "")
        except Exception as error:
            traceback.print_exc()
            return Raised(type(error).__name__, describe(error))


def _in_its_process(part, one, scratch, args, is_quiet, is_mounted):
    if one.device:
        stand_in.install()
    if is_mounted:
        mounts.mount(one.mount, scratch / "run")
    (scratch / "outcome").write_bytes(pickle.dumps(_outcome(part, one, scratch, args, is_quiet)))


def run(part, one, scratch, *args, is_quiet, is_apart=False, is_mounted=False):
    """Return ``part(one, scratch, *args)``. Neither the device nor an audit hook can be removed from a process."""
    if one.device or is_apart or is_mounted:
        if code := processes.run(_in_its_process, part, one, scratch, args, is_quiet, is_mounted):
            raise Raised(signal.Signals(-code).name if code < 0 else f"exit code {code}", "")
        outcome = pickle.loads((scratch / "outcome").read_bytes())
    else:
        outcome = _outcome(part, one, scratch, args, is_quiet)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
