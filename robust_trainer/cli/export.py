"""The ``export`` command, which writes a run's model as a standalone folder.

Its options are read before torch is imported.
"""

import argparse
import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from ..errors import ConfigError
from .outages import raise_if_outage


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises ``ConfigError`` where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See {self.prog} --help.")


class _Signalled(BaseException):
    """Raised by a signal, to unwind the export. It is no ``Exception``, so no handler of errors takes it for one."""


def _read(argv: list[str]) -> argparse.Namespace:
    about = "Write the model that a run saved last as a standalone one. Exits with 1 if it isn't the trained one."
    parser = _Parser("robust-trainer export", description=about, allow_abbrev=False)
    add = parser.add_argument
    add("run", metavar="RUN", help="the run's output_dir, or one checkpoint")
    add("--to", required=True, metavar="DIR", help="a new or empty folder")
    add("--no-merge", "--no_merge", action="store_true", help="write an adapter apart from its base")
    add("--base", type=os.path.expanduser, metavar="MODEL", help="the base model, if it has moved or has no name")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="of the exported weights (default: as trained)")
    add(
        "--trust-remote-code",
        "--trust_remote_code",
        action="store_true",
        help="run the model's own code, and any in its shards",
    )
    given = parser.parse_args(argv)
    if not os.path.isdir(os.path.expanduser(given.run)):
        raise ConfigError(f"{given.run} is not a folder. Give the run's output_dir, or one checkpoint.")
    return given


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Turns the signals that end a job into ``_Signalled``.

    By default these end the process on the spot, and the draft would stay.
    """

    def stop(number: int, _frame: object) -> None:
        raise _Signalled(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGUSR1") if is_main and hasattr(signal, name)]
    with contextlib.ExitStack() as stack:
        for number in numbers:
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


def export(argv: list[str]) -> int:
    given = _read(argv)

    import torch

    from ..export import export as write
    from ..export.source import Request

    run, target = (Path(name).expanduser() for name in (given.run, given.to))
    dtype = given.dtype and getattr(torch, given.dtype)
    try:
        with _unwinding_on_signals():
            write(Request(run, target, not given.no_merge, given.base, dtype, given.trust_remote_code))
    except _Signalled as signalled:
        return 128 + signalled.args[0]
    except ConfigError as error:
        raise_if_outage(error)
        raise
    return 0
