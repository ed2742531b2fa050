"""What preflight hands back."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypedDict, cast, get_args

Level = Literal["info", "warning", "error"]
Figure = Literal["rows_read", "rows_dropped", "rows_truncated", "rows_sampled", "trained_share", "padding_share"]
FIGURES: tuple[Figure, ...] = get_args(Figure)


class Summary(TypedDict):
    """As stored in the ``preflight`` event. None is a figure that can't be known."""

    rows_read: int | None
    rows_dropped: int | None
    rows_truncated: int | None
    rows_sampled: int | None
    trained_share: float | None
    padding_share: float | None
    estimated: list[Figure]  # those that come from a sample
    example: list[list[str | bool]]  # pairs of a text and whether it is trained on


@dataclass(frozen=True)
class Note:
    """One finding. Level ``error`` is a refusal."""

    name: str
    level: Level
    message: str


class CannotJudge(Exception):
    """The reason why a check has no answer."""


@dataclass
class Findings:
    """All that one rank found."""

    summary: Summary = field(
        default_factory=lambda: cast(Summary, dict(dict.fromkeys(FIGURES), estimated=[], example=[]))
    )
    notes: list[Note] = field(default_factory=list)
    turn_ends: list[int] = field(default_factory=list)  # The tokens after which the trained model should stop.

    def add(self, name: str, level: Level, message: str) -> None:
        self.notes.append(Note(name, level, _printable(message)))

    def record(self, name: Figure, value: float, exact: bool) -> None:
        cast(dict[Figure, float], self.summary)[name] = value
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
            marked = "".join(f"[[{text}]]" if trained else str(text) for text, trained in example)
            lines += ["  an example, with the [[trained part]] marked:", f"    {_printable(marked)}"]
        return "\n".join(lines)


def _printable(text: str) -> str:
    """Data must not send escape sequences to the terminal, or pass for a line of the log."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
