"""What preflight hands back: its findings, and a summary of the data."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypedDict, cast, get_args

from ..findings import EVALUATION_PREFIX, UNCHECKED_PREFIX, Found

Figure = Literal["rows_read", "rows_dropped", "rows_truncated", "rows_sampled", "trained_share", "padding_share"]
FIGURES: tuple[Figure, ...] = get_args(Figure)
_STOP_IF_EVALUATED = ("token_ids", "template_fails", "overlap")
_CURED_IN_EVERY_SET = ("double_bos",)


class SourceSize(TypedDict):
    """What is trained on of one source of a mixture, and what trl has dropped or ``max_length`` has cut."""

    name: str
    rows: int
    rows_left_out: int
    tokens: int | None
    tokens_left_out: int | None
    is_estimate: bool  # Whether the tokens were counted in a sample.


class Summary(TypedDict):
    """The figures of the training data, as the ``preflight`` event stores them. One that can't be known is None."""

    rows_read: int | None
    rows_dropped: int | None
    rows_truncated: int | None
    rows_sampled: int | None
    trained_share: float | None
    padding_share: float | None
    estimated: list[Figure]  # those that come from a sample
    example: list[list[str | bool]]  # pairs of a text and whether it is trained on
    sources: list[SourceSize]


def _empty_summary() -> Summary:
    return cast(Summary, dict(dict.fromkeys(FIGURES), estimated=[], example=[], sources=[]))


class CannotJudge(Exception):
    """The reason why a check has no answer."""


@dataclass
class PreflightResult:
    """All that one rank's checks have found. It is plain data, so that a forked child can send it back."""

    summary: Summary = field(default_factory=_empty_summary)
    found: list[Found] = field(default_factory=list)
    turn_ends: list[int] = field(default_factory=list)  # The tokens after which the trained model should stop.
    has_answers: bool = False  # Whether the rows are chats or completions, and not plain text.
    blind_spot: str | None = None  # While it is set, the checks can't be certain, for this reason.
    is_confirming: bool = False  # Whether the user's code runs in this process, to confirm what the child has found.
    from_child: list[Found] = field(default_factory=list)  # What rests on the child behaving as this process does.

    def add(self, name: str, message: str, *, certain: bool = True, intended: bool = False) -> None:
        case = Found.of(name, message, certain=certain, intended=intended)
        if self.blind_spot and case.acts:
            case = Found.of(name, f"{message} {self.blind_spot}", certain=False)
        self.found.append(Found(case.name, printable(case.message), case.policy))

    def has(self, *names: str) -> bool:
        return any(case.name in names for case in self.found)

    def acts_on(self, name: str) -> bool:
        return any(case.name == name and case.acts for case in self.found)

    def record(self, name: Figure, value: float, exact: bool) -> None:
        cast(dict[Figure, float], self.summary)[name] = value
        if not exact:
            self.summary["estimated"].append(name)

    @contextlib.contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """Turns the failure of a check into a note. If the fault is in the user's code, training will raise it."""
        try:
            yield
        except Exception as error:
            reason = error if isinstance(error, CannotJudge) else f"{type(error).__name__}: {error}"
            self.add(UNCHECKED_PREFIX + what.replace(" ", "_"), f"Preflight did not check the {what}: {reason}")

    @property
    def text(self) -> str:
        """The summary, as it is printed."""
        lines = ["Preflight"]
        for name in FIGURES:
            value = self.summary[name]
            style = ".1%" if name.endswith("share") else ","
            shown = "unknown" if value is None else format(value, style)
            origin = " (estimated from a sample)" if name in self.summary["estimated"] else ""
            lines.append(f"  {name.replace('_', ' '):<16}{shown}{origin}")
        lines += map(_source_line, self.summary["sources"])
        if example := self.summary["example"]:
            marked = "".join(f"[[{text}]]" if trained else str(text) for text, trained in example)
            lines += ["  an example, with the [[trained part]] marked:", f"    {printable(marked)}"]
        return "\n".join(lines)


def _source_line(size: SourceSize) -> str:
    used, lost = ("unknown" if count is None else f"{count:,}" for count in (size["tokens"], size["tokens_left_out"]))
    origin = " (estimated from a sample)" if size["is_estimate"] else ""
    return (
        f"  source {printable(size['name'][:80])}: {size['rows']:,} rows and {used} tokens; "
        f"left out {size['rows_left_out']:,} rows and {lost} tokens{origin}"
    )


@dataclass
class EvaluationResult(PreflightResult):
    """The findings on one evaluation set. Only what would end the run, or mislead its choices, is a stop."""

    set_name: str = ""
    is_evaluated: bool = True

    def add(self, name: str, message: str, *, certain: bool = True, intended: bool = False) -> None:
        where = f"In the evaluation set {self.set_name!r}" if self.set_name else "In the evaluation set"
        message = f"{where}: {message}"
        if certain and name in _CURED_IN_EVERY_SET and not self.blind_spot:
            super().add(name, message)  # The sets share one collator, and so one cure.
            return
        may_stop = self.is_evaluated and name in _STOP_IF_EVALUATED
        super().add(EVALUATION_PREFIX + name, message, certain=certain and may_stop, intended=intended)

    def has(self, *names: str) -> bool:
        return super().has(*(EVALUATION_PREFIX + name for name in names))


def printable(text: str) -> str:
    """Escapes control characters, so that data can't steer the terminal or pass for a line of the log."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
