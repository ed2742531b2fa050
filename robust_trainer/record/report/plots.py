"""Draws the curves with their events. It uses ``Figure`` alone, so pyplot's figures and backend stay the user's."""

import base64
import io
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from .curves import Curve
from .page import MARKS, mark_steps
from .run import RunRecord

_COLOURS = ("#2563eb", "#0d9488", "#c026d3", "#a16207", "#475569", "#65a30d")
_INK = "#556070"
_STRETCHES = 600  # About one for each pixel.
_PLACES = 100  # Marks of one kind that fit side by side.
_CROWD = 20  # More marks of one kind would hide the curve, so they go to a lane below it.


def page_charts(run: RunRecord) -> dict[str, str | None]:
    """Titles to SVG in base64, or to None for what was not logged."""
    return {
        title: base64.b64encode(_saved(draw(run, curves), "svg")).decode() if curves else None
        for title, curves in _panels(run).items()
    }


def loss_pictures(run: RunRecord) -> dict[str, bytes]:
    panels = _panels(run)
    names = {"Loss": "training_loss.png", "Evaluation loss": "training_eval_loss.png"}
    return {name: _saved(draw(run, panels[title], title), "png") for title, name in names.items() if panels[title]}


def _panels(run: RunRecord) -> dict[str, dict[str, Curve]]:
    keys = {
        "Loss": ["loss"],
        "Evaluation loss": list(run.evaluations())[: len(_COLOURS)],
        "Gradient norm": ["grad_norm"],
        "Learning rate": ["learning_rate"],
    }
    panels = {title: {key: run.curves[key] for key in wanted if key in run.curves} for title, wanted in keys.items()}
    for title, loss in (("Loss by source", "loss"), ("Evaluation loss by source", "eval_loss")):
        if len(curves := run.of_sources(loss)) > 1:
            panels[title] = dict(list(curves.items())[: len(_COLOURS)])
    return panels


def _saved(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=160, facecolor="white")
    return buffer.getvalue()


def draw(run: RunRecord, curves: dict[str, Curve], title: str | None = None) -> Figure:
    """Draws one panel. With a ``title`` the figure stands alone; without, the page gives it a title and a legend."""
    figure = Figure(figsize=(7.2, 4.2) if title else (5.8, 2.5))
    axes = figure.add_axes((0.1, 0.2, 0.87, 0.71) if title else (0.11, 0.11, 0.86, 0.84), facecolor="white")
    marks = mark_steps(run)
    end = max(run.step, 1, *(steps.max() for steps in marks.values()))
    axes.set_xlim(-0.015 * end, 1.015 * end)
    lines = [_line(axes, key, curve, colour) for (key, curve), colour in zip(curves.items(), _COLOURS, strict=False)]
    marks["not_finite"] = np.concatenate([curve.steps[~np.isfinite(curve.values)] for curve in curves.values()])
    for kind, steps in marks.items():
        if steps.size:
            _mark(axes, kind, steps[np.unique(steps * _PLACES // end, return_index=True)[1]], lines[0])

    values = np.concatenate([line.values for line in lines])
    if "learning_rate" in curves or not values.size:
        axes.yaxis.set_major_formatter("{x:.5g}")
    elif values.max() > 30 * (typical := np.median(np.abs(values))) > 0:  # One spike must not flatten the rest.
        if values.min() > 0:
            axes.set_yscale("log")
        else:
            axes.set_yscale("symlog", linthresh=typical)
        axes.yaxis.set_major_formatter("{x:.5g}")
        axes.yaxis.set_minor_formatter(LogFormatter(labelOnlyBase=True))
    axes.margins(y=0.18)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.tick_params(which="both", length=0, labelsize=8.5, colors=_INK)
    axes.grid(axis="y", color="#e8ebf0", linewidth=0.8)
    axes.set_axisbelow(True)
    for side, spine in axes.spines.items():
        spine.set(visible=side == "bottom", color="#c5ccd6")
    if title:
        axes.set_title(f"{title} by step", loc="left", color="#111827")
        legend = axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.08), ncol=5, frameon=False, fontsize=8)
    elif len(curves) > 1:
        legend = axes.legend(handles=[line for line in axes.lines if line.get_label() in curves], fontsize=8)
    else:
        return figure
    for text in legend.get_texts():
        text.set(parse_math=False, color=_INK)  # An evaluation set's name may have a $ in it.
    return figure


def _line(axes: Axes, key: str, curve: Curve, colour: str) -> Curve:
    finite = curve.finite()
    finite.values = finite.values.clip(-1e38, 1e38)  # Matplotlib's scales overflow near the largest floats.
    line = finite.extremes(_STRETCHES)
    noisy = len(finite) >= 150 and key in ("loss", "grad_norm")
    style: dict[str, Any] = {"linewidth": 0.7, "alpha": 0.4} if noisy else {"linewidth": 1.5}
    axes.plot(line.steps, line.values, color=colour, label=key, marker="." if len(line) <= 40 else "", **style)
    if noisy:
        trend = finite.medians(min(len(finite) // 8, 100))
        axes.plot(trend.steps, trend.values, color=colour, linewidth=1.5, label="median")
    return line


def _mark(axes: Axes, kind: str, steps: np.ndarray, line: Curve) -> None:
    name, _, shape, colour = MARKS[kind]
    along = axes.get_xaxis_transform()
    upright = shape in ("dashed", "dotted")
    marker = "|" if upright else shape
    size = 3 if len(steps) > _CROWD else 5
    dots = partial(axes.plot, marker=marker, markersize=size, color=colour, linestyle="", label=name, clip_on=False)
    if kind in ("saved", "not_finite") or len(steps) > _CROWD or not (upright or line):
        lane = 1 if kind == "not_finite" else 0.02 + 0.022 * list(MARKS).index(kind)
        dots(steps, np.full(len(steps), lane), transform=along)
    elif upright:
        axes.vlines(steps, 0, 1, transform=along, colors=colour, linestyle=shape, linewidth=1.2, label=name)
    else:
        dots(steps, np.interp(steps, line.steps, line.values))
