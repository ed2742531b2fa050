"""The ``robust-trainer`` command."""

import contextlib
import difflib
import os
import signal
import sys
from importlib import import_module

from ..errors import ConfigError, DataError, PreflightError, RobustTrainerError
from ..record.messages import say

# Each command's module is imported when it is needed, so that reading a folder doesn't wait for torch.
_COMMANDS = {
    "sft": ("sft", "train", "Fine-tune a model, resuming if there is a checkpoint."),
    "check": ("check", "check", "Try the first steps of an sft command, save nothing, and print a plan."),
    "export": ("export", "export", "Write a run's model as a standalone folder, and check it."),
    "status": ("folders", "status", "Say where the run in a folder stands."),
    "verify": ("folders", "verify", "Check a run's checkpoints against their manifests."),
    "report": ("folders", "report", "Write one HTML page about a run."),
}


def main(argv: list[str] | None = None) -> int:
    """Exits with 0 when finished, 1 when failed, 2 on bad input, and 128 plus the signal when interrupted."""
    words = sys.argv[1:] if argv is None else argv
    if not words or words[0] in ("-h", "--help"):
        listing = "".join(f"\n  {name:8}{text}" for name, (*_, text) in _COMMANDS.items())
        say(f"usage: robust-trainer COMMAND [--help]\n{listing}", sys.stdout if words else sys.stderr)
        return 0 if words else 2
    try:
        if words[0] not in _COMMANDS:
            nearest = difflib.get_close_matches(words[0], _COMMANDS, n=1, cutoff=0)[0]
            raise ConfigError(f"{words[0]!r} is not a command. Did you mean {nearest}?")
        module, function, _ = _COMMANDS[words[0]]
        return int(getattr(import_module(f".{module}", __name__), function)(words[1:]))
    except RobustTrainerError as error:
        say(f"robust-trainer: error: {' '.join(str(error).splitlines())}", sys.stderr)
        return 2 if isinstance(error, ConfigError | DataError | PreflightError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        _drop_unread_output()


def _drop_unread_output() -> None:
    """Flushes the output, or discards it if its reader has gone.

    Python replaces the exit status with 120 if its last flush meets a closed pipe.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            try:
                stream.flush()
            except BrokenPipeError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
