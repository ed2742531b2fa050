"""What preflight is given, and what it hands back."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

FIGURES = ("rows_read", "rows_dropped", "rows_truncated", "rows_sampled", "trained_share", "padding_share")


@dataclass
class Source:
    """What ``SFTTrainer``'s constructor was given. ``settings`` stands in for a config that lacks trl's fields."""

    dataset: Any = None
    formatting_func: Callable | None = None
    settings: Any = None


@dataclass(frozen=True)
class Note:
    name: str
    level: str  # "info", "warning", or "error" for a refusal
    message: str


class CannotJudge(Exception):
    """The reason why a check has no answer."""


@dataclass
class Findings:
    """In ``summary``, None is a figure that can't be known, and ``estimated`` names those from a sample."""

    summary: dict[str, Any] = field(default_factory=lambda: {**dict.fromkeys(FIGURES), "estimated": [], "example": []})
    notes: list[Note] = field(default_factory=list)

    def add(self, name: str, level: str, message: str) -> None:
        self.notes.append(Note(name, level, _printable(message)))

    def record(self, name: str, value: float, exact: bool) -> None:
        self.summary[name] = value
        if not exact:
            self.summary["estimated"].append(name)

    @contextlib.contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """A check that fails stops nothing. If the fault is in the user's code, training will raise it."""
        try:
            yield
        except Exception as error:
            reason = error if isinstance(error, CannotJudge) else f"{type(error).__name__}: {error}"
            self.add(f"unchecked_{what.replace(' ', '_')}", "info", f"Preflight did not check the {what}: {reason}")

    @property
    def text(self) -> str:
        lines = ["Preflight"]
        for name in FIGURES:
            value = self.summary[name]
            shown = "unknown" if value is None else format(value, ".1%" if name.endswith("share") else ",")
            origin = " (estimated from a sample)" if name in self.summary["estimated"] else ""
            lines.append(f"  {name.replace('_', ' '):<16}{shown}{origin}")
        if example := self.summary["example"]:
            marked = "".join(f"[[{text}]]" if trained else text for text, trained in example)
            lines += ["  an example, with the [[trained part]] marked:", f"    {_printable(marked)}"]
        return "\n".join(lines)


def _printable(text: str) -> str:
    """Data must not send escape sequences to the terminal, or pass for a line of the log."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
