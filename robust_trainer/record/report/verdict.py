"""The verdict on whether a run's model is sound, for the page and for ``status``."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...findings import PREFLIGHT_EVENT
from .curves import Curve, number
from .run import Checkpoint, RunRecord, listed, mapping, token_loss_beside

_RISE = 1.25  # A loss this many times its earlier level is no longer noise.
_GUESSING = 14.0  # The loss of a blind guess among a million tokens.
_WORDS = {"good": "yes", "warning": "doubtful", "bad": "no", "plain": "unknown"}


@dataclass
class Answer:
    """One card: a few words, the reason for them, and perhaps a command to copy."""

    tone: str  # good, warning, bad or plain
    headline: str
    detail: str
    command: str = ""


def verdict(run: RunRecord) -> dict[str, object]:
    answer = is_it_sound(run)
    findings = [str(event.get("finding")) for event in run.open_findings()]
    return {
        "sound": answer.tone == "good",
        "answer": _WORDS[answer.tone],
        "reason": answer.detail,
        "findings": findings,
    }


def dead_since(run: RunRecord) -> int | None:
    """Where the log's last stretch of NaN begins. Weights never recover from NaN, so an earlier stretch is harmless."""
    loss = run.curve("loss")
    norm = run.curve("grad_norm")
    loss = loss[~(np.isin(loss.steps, run.curve("skipped_steps").steps) & ~np.isfinite(loss.values))]
    bad_norm = np.isin(loss.steps, norm.steps[~np.isfinite(norm.values)])
    dead = ~np.isfinite(loss.values) | ((loss.values == 0) & bad_norm)  # Stock's filter logs a NaN loss as 0.0.
    if not loss or not dead[-1]:
        return None
    alive = np.flatnonzero(~(dead | bad_norm))
    return int(loss.steps[alive[-1] + 1 if alive.size else 0])


def usable(run: RunRecord) -> list[Checkpoint]:
    return [one for one in run.own_checkpoints() if one["verdict"] in ("verified", "plausible", "unchecked")]


def is_it_sound(run: RunRecord) -> Answer:
    newest = usable(run)[-1] if usable(run) else None
    since = dead_since(run)
    if since is not None:
        return Answer("bad", "No", f"Training has been NaN since step {since:,}. A logged loss of 0.0 hides a NaN.")
    if newest and newest["weights_finite"] is False:
        return Answer("bad", "No", f"The weights in {newest['name']} hold NaN or infinity.")
    if run.error.get("type") == "DivergedError":
        return Answer("bad", "No", "The run diverged, and was stopped.")
    if reasons := list(_reasons_to_distrust(run)):
        return Answer("warning", "Doubtful", " ".join(reasons))
    if (course := _course(run)) is None:
        return Answer("plain", "Not known", "Too few steps were recorded to tell whether the loss fell.")
    facts = [f"Loss went from {course[0]:.4g} to {course[1]:.4g}."]
    if course[1] >= course[0]:  # Only a trainer's own loss gets here. GRPO's stays near 0 however much is learned.
        return Answer("plain", "Not known", f"{facts[0]} This trainer's loss need not fall, so judge by its metrics.")
    evaluations = _evaluations(run)
    if curve := (evaluations.get("eval_token_loss") or evaluations.get("eval_loss", Curve())).finite():
        went = f"went from {curve.values[0]:.4g} to" if len(curve) > 1 else "is"
        facts.append(f"Evaluation loss {went} {curve.values[-1]:.4g}.")
    if newest and newest["weights_finite"]:
        return Answer("good", "Yes", " ".join([*facts, f"The weights in {newest['name']} are finite."]))
    return Answer("good", "Yes, by its log", " ".join([*facts, "No saved weights were checked."]))


def _evaluations(run: RunRecord) -> dict[str, Curve]:
    """The curve of each evaluation set: its mean over all labels, which no batch size sways, unless that began late."""
    curves = _recorded_evaluations(run)
    chosen = {}
    for key in sorted(run.evaluations()):
        if names := [name for name in (token_loss_beside(key), key) if curves.get(name)]:
            earliest = min(names, key=lambda name: curves[name].steps[0])
            chosen[earliest] = curves[earliest]
    return chosen


def _recorded_evaluations(run: RunRecord) -> dict[str, Curve]:
    if not isinstance(recorded := run.status.get("evaluations"), dict):
        return run.curves
    found = {}
    for key in recorded:
        pairs = [pair for pair in map(listed, listed(recorded[key])) if len(pair) == 2]
        if by_step := {number(step): number(value, np.nan) for step, value in pairs}:
            found[key] = Curve(np.array(list(by_step)), np.array(list(by_step.values())))
    return found


def _course(run: RunRecord) -> tuple[float, float] | None:
    """Where the loss began and ended: as the run recorded it, or else as far as its log shows."""
    if recorded := mapping(run.status.get("loss")):
        return None if recorded.get("ended") is None else (number(recorded.get("began")), number(recorded["ended"]))
    loss = run.curve("loss").finite()
    count = max(min(len(loss) // 4, 100), 1)
    return (float(loss.values[:count].mean()), float(loss.values[-count:].mean())) if len(loss) > 1 else None


def _doubts_of_the_course(run: RunRecord) -> Iterator[str]:
    began, ended = _course(run) or (np.inf, -np.inf)
    if ended >= began:
        course = "rose" if ended > _RISE * began > 0 else "did not fall: it went"
        yield f"Loss {course} from about {began:.4g} to {ended:.4g}. Check the learning rate."
    elif ended > _GUESSING and not run.status.get("loss"):
        yield f"Loss ends at {ended:.4g}, worse than guessing, and the loss before the first update is not on record."


def _doubts_of_an_evaluation(key: str, curve: Curve) -> Iterator[str]:
    if curve.values[-1] > _RISE * curve.values.min() > 0:
        step = curve.steps[curve.values.argmin()]
        yield f"{key} rose to {curve.values[-1]:.4g} from {curve.values.min():.4g} at step {step:,.0f}."
    elif len(curve) > 1 and curve.steps[0] == 0 and curve.values[-1] >= curve.values[0]:
        yield f"{key} ends at {curve.values[-1]:.4g}, no better than the {curve.values[0]:.4g} before training."


def _reasons_to_distrust(run: RunRecord) -> Iterator[str]:
    loss = run.curve("loss").finite()
    norm = run.curve("grad_norm")
    if run.curve("loss") and not loss:
        yield "Every logged step was skipped."
    is_cross_entropy = not run.status.get("own_loss")
    if is_cross_entropy and loss and loss.values[-1] == 0:
        yield "The last loss is exactly 0.0: a hidden NaN, or batches without a label."
    if norm and not np.isfinite(norm.values[-1]) and norm.steps[-1] not in run.curve("skipped_steps").steps:
        yield "The last gradient norm is not finite. Unless fp16 scaling skipped that step, it spoiled the weights."
    if is_cross_entropy:
        yield from _doubts_of_the_course(run)
    for key, curve in _evaluations(run).items():
        if not np.isfinite(curve.values[-1]):
            yield f"The last {key} is not finite."
        elif is_cross_entropy:
            yield from _doubts_of_an_evaluation(key, curve.finite())
    if (own := run.own_checkpoints()) and own[-1]["verdict"] == "damaged":
        yield f"The newest checkpoint, {own[-1]['name']}, is damaged."
    for event in run.open_findings():
        is_refusal = event["kind"] == PREFLIGHT_EVENT and event["level"] == "error"  # Then nothing was trained so.
        if not is_refusal:
            yield f"Open finding {event.get('finding')}: {event.get('message')}"
