"""Runs the user's code in a forked child, so that whatever it changes in memory ends with the child."""

import contextlib
import gc
import multiprocessing
import os
import random
import signal
import sys
import warnings
from collections.abc import Callable
from typing import NoReturn, TypeVar

import numpy as np
import pyarrow as pa
import torch

from .result import CannotJudge

DEADLINE_SECONDS = 60
_PARALLELISM = "TOKENIZERS_PARALLELISM"
_Result = TypeVar("_Result")


def run(work: Callable[[], _Result]) -> _Result:
    """Brings back what ``work`` returns, or raises ``CannotJudge``.

    Forks by hand: a ``multiprocessing.Process`` flushes the parent's buffers, and a daemon may not start one.
    """
    if sys.platform != "linux":
        raise CannotJudge("your code is tried in a forked process, which is safe only on Linux.")
    reader, writer = multiprocessing.Pipe(duplex=False)
    parent = os.getpid()
    child = 0
    parallelism = os.environ.get(_PARALLELISM)
    with reader, writer:
        try:
            os.environ[_PARALLELISM] = "false"  # or tokenizers warns in the fork, or waits for threads that are gone
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python's about threads; the collator repeats its own in training
                if (child := os.fork()) == 0:
                    _isolate(writer.fileno())
                    writer.send(_answer_of(work))
                    os._exit(0)
            writer.close()
            if not reader.poll(DEADLINE_SECONDS):
                raise CannotJudge(f"the process that tried your code gave no answer in {DEADLINE_SECONDS} s.")
            if isinstance(answer := reader.recv(), CannotJudge):
                raise answer
            return answer
        except EOFError:
            raise CannotJudge("the process that tried your code died.") from None
        finally:
            if os.getpid() != parent:
                os._exit(1)  # not even SystemExit may unwind into the parent's code
            os.environ.pop(_PARALLELISM, None)
            if parallelism is not None:
                os.environ[_PARALLELISM] = parallelism
            with contextlib.suppress(ChildProcessError, ProcessLookupError):  # reaped already, if SIGCHLD is ignored
                if child and os.waitpid(child, os.WNOHANG)[0] == 0:
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)


def _answer_of(work: Callable[[], _Result]) -> _Result | CannotJudge:
    try:
        return work()
    except CannotJudge as reason:
        return reason


def _isolate(pipe: int) -> None:
    gc.freeze()  # the parent's garbage may have finalizers that delete files or free device memory
    # File offsets are shared, so a read would use up the parent's rows. Write-only, it fails instead of finding none.
    null = os.open(os.devnull, os.O_WRONLY)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {pipe, null}:
        os.dup2(null, descriptor)
    sys.stdout = os.fdopen(null, "w", errors="replace")  # a notebook's are no plain files
    sys.stderr = sys.stdout
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.alarm(2 * DEADLINE_SECONDS)  # in case the parent is killed first
    torch.set_num_threads(1)  # OpenMP would wait for threads that a fork doesn't copy
    pa.set_cpu_count(1)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch itself refuses only if the parent has used CUDA
    if torch.distributed.is_available():
        torch.distributed.Work.wait = _refuse_collective  # type: ignore[method-assign]
    # Ranks seed differently, and should still see the same sample.
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def _refuse_collective(*_: object, **__: object) -> NoReturn:
    raise CannotJudge("your code waits for other ranks.")
