"""Notices when the user's code meets an error in the forked child that it may never meet in training.

The child has no open files, sockets or threads. Code that catches the errors then makes up rows of its own.
"""

import functools
import queue
import sys
import sysconfig
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from .result import CannotJudge

_OF_A_FORK = (OSError, EOFError, queue.Empty, CannotJudge)
_Result = TypeVar("_Result")


def refused(work: Callable[[], _Result]) -> _Result:
    """For the child. Raises ``CannotJudge`` if such an error reaches the user's code in ``work``, caught or not."""
    met: list[str] = []

    def on_event(frame: FrameType, event: str, details: Any) -> Any:
        if event == "exception" and issubclass(details[0], _OF_A_FORK) and details[0] is not FileNotFoundError:
            met.append(f"{frame.f_code.co_name} met {details[0].__name__} ({str(details[1])[:200]})")
        return on_event

    def on_call(frame: FrameType, *_: object) -> Any:
        if not _is_users(frame.f_code.co_filename, frame.f_globals.get("__name__")):
            return None
        frame.f_trace_lines = False
        return on_event

    sys.settrace(on_call)
    try:
        result = work()
    finally:
        sys.settrace(None)
    if met:
        raise CannotJudge(f"your {met[0]} in the process that tried it, which has none of your open files or threads.")
    return result


@functools.cache
def _is_users(file: str, module: str | None) -> bool:
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return not (file.startswith((*installed, "<frozen")) or (module or "").startswith("robust_trainer."))
