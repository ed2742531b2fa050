"""Words the answers at the top of the report: whether the run finished, what happened, and what to do next."""

import shlex
from pathlib import Path

from ...findings import line_to_accept
from ..command_line import is_our_command, with_known_values
from ..events import INTERVENTIONS
from ..secrets import MASK
from .run import RunRecord, listed
from .verdict import Answer, dead_since, is_it_sound, usable


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _counted(count: int, name: str) -> str:
    if count == 1:
        return f"1 {name}"
    plural = f"{name.removesuffix('y')}ies" if name.endswith("y") else f"{name}s"
    return f"{count:,} {plural}"


def did_it_finish(run: RunRecord) -> Answer:
    where = f"step {run.step:,}" + (f" of {run.max_steps:,}" if run.max_steps > 0 else "")
    if run.state == "finished":
        early = run.status.get("stopped_early") or run.step < run.max_steps
        return Answer("good", "Yes, early" if early else "Yes", f"Training ended at {where}.")
    if run.state == "running":
        return Answer("plain", "Still running", f"It was at {where} when this page was written.")
    if run.state == "interrupted":
        ending = run.status or run.last("interrupted")
        if not ending.get("signal") and (ending.get("stopped_early") or not run.status):
            return Answer("warning", "No, it was paused", f"A callback paused it at {where}.")
        signal = ending.get("signal") or run.last("interrupted").get("signal") or "A signal"
        return Answer("warning", "No, it was interrupted", f"{signal} stopped it at {where}.")
    if run.state == "killed":
        return Answer("bad", "No, it was killed", f"Its last sign of life was at {where}, and it recorded no error.")
    if run.state == "failed":
        return Answer("bad", "No, it failed", f"{run.error.get('type', 'An error')} stopped it at {where}.")
    return Answer("warning", "Not as far as its files show", f"They end at {where}. It stopped, or is still running.")


def what_happened(run: RunRecord) -> Answer:
    if not run.events:
        return Answer("plain", "Not recorded", "This folder has no event file, so only its log and checkpoints tell.")
    faults = [event for event in run.events if event["kind"] in INTERVENTIONS]
    counts = {name: len(run.of_kind(kind)) for kind, name in INTERVENTIONS.items()}
    words = ", ".join(_counted(count, name) for name, count in counts.items() if count)
    if not faults:
        return Answer("plain" if run.error else "good", "No interventions", "No guard had to step in.")
    lost = duration(sum(event["seconds"] for event in faults))
    return Answer("warning", _counted(len(faults), "intervention"), f"{lost} lost to {words}.")


def what_next(run: RunRecord) -> Answer:
    def ours(verb: str) -> str:
        return shlex.join(["robust-trainer", verb, run.url or str(run.folder)])

    since = dead_since(run)
    good = [
        checkpoint
        for checkpoint in usable(run)
        if checkpoint["weights_finite"] is not False
        and (checkpoint["weights_finite"] or since is None or checkpoint["step"] < since)
    ]
    known = listed(run.status["known_flags"]) if "known_flags" in run.status else None
    words = with_known_values([str(word) for word in listed(run.status.get("command"))], known)
    by_command = is_our_command(words)
    if is_it_sound(run).tone == "bad":
        advice = "Find the cause first: bad rows, too high a learning rate, or fp16."
        if not good:
            return Answer("plain", "Start again", f"{advice} No checkpoint is good, so use a new output_dir.")
        headline = f"Go back to {good[-1]['name']}"
        path = str(run.folder / good[-1]["name"])
        if run.url:
            advice = f"{advice} Download that checkpoint from the mirror."
            path = good[-1]["name"]
        if by_command:
            return _again(run, headline, f"{advice} ", [*words, "--resume_from_checkpoint", path])
        call = f"trainer.train(resume_from_checkpoint={path!r})"
        return Answer("plain", headline, f"{advice} Then, in the training script:", call)
    if run.state == "running":
        return Answer("plain", "Wait", "To see how far it has got:", ours("status"))
    if run.state == "finished":
        return _after_training(run)

    headline = f"Resume from {good[-1]['name']}" if good else "Start again, as no checkpoint is usable"
    if run.state == "failed":
        headline = f"{'Free some disk space' if run.status.get('disk_full') else 'Fix the error'}. {headline}"
    if len(words) < 2 or "ipykernel_launcher" in words:  # No command was recorded, or it only starts an interpreter.
        call = f"trainer.train({'resume_from_checkpoint=True' if good else ''})"
        return Answer("plain", headline, "Once the job is gone, build a RobustSFTTrainer as before, and call:", call)
    if by_command:
        # Either flag, given again, would start over or from an older checkpoint. The last spelling wins.
        if good and any(word.replace("-", "_").startswith(("__resume_from", "__overwrite_output")) for word in words):
            words += ["--resume_from_checkpoint", "true"]
        return _again(run, headline, "", words)
    return _again(run, headline, "The script must call train(resume_from_checkpoint=True). " if good else "", words)


def _after_training(run: RunRecord) -> Answer:
    """The remedy for an open finding, which its message has, or else the export."""
    if findings := run.open_findings():
        name = str(findings[0].get("finding"))
        others = f" Then see to the {_counted(len(findings) - 1, 'other finding')} below." if findings[1:] else ""
        way_out = f"If it is intended, set {line_to_accept([name])}."
        return Answer("warning", f"Mend {name}, and train again", f"{findings[0].get('message')} {way_out}{others}")
    if not (usable(run) or any(run.folder.glob("*.safetensors"))):
        return Answer("plain", "Nothing", "Training is done. This folder has no checkpoint or model to export.")
    best = f"{winner} scored best. " if (winner := run.status.get("best_checkpoint")) else ""
    first = "Download it from the mirror. " if run.url else ""
    folder = Path(run.url.rstrip("/").rpartition("/")[2]) if run.url else run.folder
    command = shlex.join(["robust-trainer", "export", str(folder), "--to", str(folder / "export")])
    return Answer(
        "plain", "Export it", f"{best}{first}This writes one model that any server loads, and checks it:", command
    )


def _again(run: RunRecord, headline: str, advice: str, words: list[str]) -> Answer:
    detail = f"{advice}Run this from the folder where the job was started."
    if run.status.get("world_size") not in (None, 1):
        detail += f" It is one rank's command: give it to the launcher that started all {run.status['world_size']}."
    if any(MASK in word for word in words):
        detail += " Put each value back in place of ***."
    return Answer("plain", headline, detail, shlex.join(words))
