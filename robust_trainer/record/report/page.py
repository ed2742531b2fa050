"""The page's tables, each of bounded size, and its rendering."""

import time
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from ..events import INTERVENTIONS
from . import answers
from .curves import number
from .run import Run, listed, mapping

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
_SHOWN_ELSEWHERE = ("saved", "preflight", "preflight_finding", "setting_changed")
_LISTED = (*INTERVENTIONS, "started", "interrupted", "failed", "finished")


def mark_steps(run: Run) -> dict[str, np.ndarray]:
    steps = {kind: [event["step"] for event in run.of_kind(kind)] for kind in MARKS}
    steps["saved"] += [one["step"] for one in run.checkpoints if one["verdict"] != "unfinished"]
    return {kind: np.array(some, float).clip(0, 1e15) for kind, some in steps.items() if some}


def render(run: Run, charts: dict[str, str | None] | None) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(cut=_cut, clock=_clock, duration=answers.duration, count="{:,.0f}".format)
    template = environment.from_string(files(__name__.rpartition(".")[0]).joinpath("page.jinja").read_text("utf-8"))
    marked = set(mark_steps(run))
    if not all(np.isfinite(curve.values).all() for curve in run.curves.values()):
        marked.add("not_finite")
    timeline = [event for event in run.events if event["kind"] not in _SHOWN_ELSEWHERE]
    summary = mapping(run.last("preflight").get("summary"))
    # Every attempt repeats the preflight, so only the last one's findings still hold.
    attempt = max(run.last("preflight").get("attempt", 0), run.last("preflight_finding").get("attempt", 0))
    first_versions = mapping(next(iter(run.of_kind("started")), {}).get("versions"))
    return template.render(
        run=run,
        now=time.time(),
        answers={
            "Did the run finish?": answers.did_it_finish(run),
            "Is the model sound?": answers.is_it_sound(run),
            "What happened?": answers.what_happened(run),
            "What do I run next?": answers.what_next(run),
        },
        charts=charts,
        legend=[mark for kind, mark in MARKS.items() if kind in marked],
        costs=_costs(run),
        events=_sample(timeline, [one["kind"] if one["kind"] in _LISTED else "other" for one in timeline], 10),
        event_count=len(timeline),
        checkpoints=_sample(run.checkpoints, [(one["verdict"], one["weights_finite"]) for one in run.checkpoints], 10),
        figures=_figures(summary),
        example=[pair for pair in listed(summary.get("example")) if len(listed(pair)) == 2],
        findings=[event for event in run.of_kind("preflight_finding") if event["attempt"] == attempt],
        settings=run.of_kind("setting_changed"),
        versions=[(name, now, first_versions.get(name, now)) for name, now in run.versions.items()],
    )


def _sample(items: Sequence[Any], groups: Sequence[Any], ends: int) -> list[Any]:
    """The first and last few of each group, so that a thousand skips don't hide the one rollback."""
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    return [items[index] for index in sorted({i for some in members.values() for i in some[:ends] + some[-ends:]})]


def _costs(run: Run) -> list[dict[str, Any]]:
    names = INTERVENTIONS | {"saved": "saving (no fault)"}
    return [
        {"name": name, "count": len(events), **{key: sum(e[key] for e in events) for key in ("seconds", "steps_lost")}}
        for kind, name in names.items()
        if (events := run.of_kind(kind))
    ]


def _figures(summary: dict[str, Any]) -> dict[str, str]:
    return {
        name: format(number(summary[key]), ".1%" if key.endswith("share") else ",.0f")
        for key, name in _FIGURES.items()
        if summary.get(key) is not None
    }


def _cut(value: Any, limit: int = 600) -> str:
    """Cuts the middle, because a traceback's point is at its end."""
    text = str(value)
    return text if len(text) <= limit else f"{text[: limit // 2]} […] {text[-(limit // 2) :]}"


def _clock(seconds: Any) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds)) if 0 < number(seconds) < 3e10 else ""
