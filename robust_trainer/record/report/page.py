"""The page's tables, each of bounded size, and its rendering."""

import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from importlib.resources import files
from typing import TypeVar

import jinja2
import numpy as np

from ...formats import DESCRIPTION_EVENT, SAMPLES_EVENT, WORST_ROWS_EVENT
from ..events import INTERVENTIONS
from ..secrets import masked
from . import answers, quality
from .curves import number
from .run import RunRecord, listed, mapping
from .verdict import is_it_sound

_Item = TypeVar("_Item")

# Name, sign in the page's legend, matplotlib's marker or line style, and colour.
MARKS = {
    "saved": ("save", "▲", "^", "#16a34a"),
    "resumed": ("resume", "╎", "dashed", "#475569"),
    "rollback": ("rollback", "┊", "dotted", "#be185d"),
    "spike": ("spike", "◆", "D", "#ea580c"),
    "out_of_memory": ("out of memory", "■", "s", "#7c3aed"),
    "step_skipped": ("skipped step", "●", "o", "#ca8a04"),
    "not_finite": ("NaN or infinite", "✕", "x", "#dc2626"),
}
_FIGURES = {
    "rows_read": "Rows read",
    "rows_dropped": "Dropped",
    "rows_truncated": "Truncated",
    "rows_sampled": "Sampled",
    "trained_share": "Tokens trained on",
    "padding_share": "Padding",
}
_COSTS = INTERVENTIONS | {"saved": "saving (no fault)"}
_SHOWN_ELSEWHERE = (
    "saved",
    "preflight",
    "setting_changed",
    "speed",
    DESCRIPTION_EVENT,
    SAMPLES_EVENT,
    WORST_ROWS_EVENT,
)
_LISTED = (*INTERVENTIONS, "started", "interrupted", "failed", "finished")


def mark_steps(run: RunRecord) -> dict[str, np.ndarray]:
    steps = {kind: [event["step"] for event in run.of_kind(kind)] for kind in MARKS}
    steps["saved"] += [one["step"] for one in run.checkpoints if one["verdict"] != "unfinished"]
    return {kind: np.array(some, float).clip(0, 1e15) for kind, some in steps.items() if some}


def render(run: RunRecord, charts: dict[str, str | None] | None) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(cut=_cut, listed=listed, clock=_clock, duration=answers.duration, count="{:,.0f}".format)
    template = environment.from_string(files(__name__.rpartition(".")[0]).joinpath("page.jinja").read_text("utf-8"))
    marked = set(mark_steps(run))
    if not all(np.isfinite(curve.values).all() for curve in run.curves.values()):
        marked.add("not_finite")
    timeline = [event for event in run.events if event["kind"] not in _SHOWN_ELSEWHERE and "finding" not in event]
    summary = mapping(run.last("preflight").get("summary"))
    first_versions = mapping(next((event.get("versions") for event in run.of_kind("started")), None))
    return template.render(
        run=run,
        now=time.time(),
        answers={
            "Did the run finish?": answers.did_it_finish(run),
            "Is the model sound?": is_it_sound(run),
            "What happened?": answers.what_happened(run),
            "What do I run next?": answers.what_next(run),
        },
        subject=quality.subject(run),
        changed=quality.changed_settings(run),
        sources=quality.sources(run),
        samples=quality.answers(run),
        worst=quality.worst_rows(run),
        charts=charts,
        legend=[mark for kind, mark in MARKS.items() if kind in marked],
        costs={name: events for kind, name in _COSTS.items() if (events := run.of_kind(kind))},
        events=_sample(timeline, [one["kind"] if one["kind"] in _LISTED else "other" for one in timeline]),
        event_count=len(timeline),
        checkpoints=_sample(run.checkpoints, [(one["verdict"], one["weights_finite"]) for one in run.checkpoints]),
        speed=run.last("speed").get("message"),
        figures=_figures(summary),
        example=[pair for pair in listed(summary.get("example")) if len(listed(pair)) == 2],
        findings=run.findings(),
        settings=run.of_kind("setting_changed"),
        versions=[(name, now, first_versions.get(name, now)) for name, now in run.versions.items()],
    )


def _sample(items: Sequence[_Item], groups: Sequence[Hashable]) -> list[_Item]:
    """The first and last ten of each group, so that a thousand skips don't hide the one rollback."""
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    return [items[index] for index in sorted({i for some in members.values() for i in some[:10] + some[-10:]})]


def _figures(summary: dict[str, object]) -> dict[str, str]:
    return {
        name: format(number(summary[key]), ".1%" if key.endswith("share") else ",.0f")
        for key, name in _FIGURES.items()
        if summary.get(key) is not None
    }


def _cut(value: object, limit: int = 600) -> str:
    """Cuts the middle, because a traceback's point is at its end."""
    text = masked(str(value))
    return text if len(text) <= limit else f"{text[: limit // 2]} […] {text[-(limit // 2) :]}"


def _clock(seconds: object) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(moment)) if 0 < (moment := number(seconds)) < 3e10 else ""
