"""Runs each kind of fault against stock and ours, and prints what happened: ``python -m benchmarks.fault_table``.

A job that fails is launched once more, without the fault, as a scheduler would.
"""

import errno
import logging
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from tests import faults, processes, tiny
from tests.checkpoints.test_resume import damage
from tests.checkpoints.test_save import fail_saves
from tests.guards.test_trackers import Flaky, board

from .turns import build


def at(event, step, action):
    return lambda trainer, _: trainer.add_callback(faults.At(event, step, action))


def kill_in_a_save(*_):
    ending = "checkpoint-8/trainer_state.json"
    sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith(ending) and os.kill(os.getpid(), 9))


def damage_then_die(name, how):
    def inject(trainer, folder):
        def act(**_):
            time.sleep(1)
            damage(folder / "checkpoint-8" / name, how)
            os.kill(os.getpid(), signal.SIGKILL)

        trainer.add_callback(faults.At("on_step_begin", 8, act))

    return inject


def no_labels(trainer, _):
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: {**(batch := collate(rows)), "labels": torch.full_like(batch["labels"], -100)}


def cast_a_moment(optimizer, **_):
    state = next(iter(optimizer.state.values()))
    state["exp_avg"] = state["exp_avg"].double()


FAULTS = {
    "One NaN gradient": lambda trainer, _: faults.poison_gradient(trainer, [6]),
    "An array is logged": lambda trainer, _: at("on_step_begin", 2, lambda **_: trainer.log({"x": np.ones(2)}))(
        trainer, _
    ),
    "The tracker goes down": lambda trainer, folder: trainer.add_callback(
        board(folder, type("Down", (Flaky,), {"down": [10]}))
    ),
    "Optimizer state in another dtype": at("on_step_end", 6, cast_a_moment),
    "Out of memory": lambda trainer, _: faults.limit_memory(
        trainer, 14, "backward", lambda: trainer.state.global_step == 6
    ),
    "The disk is full for one save": lambda trainer, _: fail_saves(
        trainer, [8], OSError(errno.ENOSPC, "No space left")
    ),
    "SIGTERM": at("on_step_begin", 6, faults.send(signal.SIGTERM)),
    "An exception in a callback": at("on_step_begin", 7, faults.boom),
    "SIGKILL during a save": kill_in_a_save,
    "optimizer.pt goes missing": damage_then_die("optimizer.pt", "missing"),
    "The weights are damaged": damage_then_die("model.safetensors", "zeroed"),
    "No row has a label": no_labels,
    "A hang": at("on_step_begin", 5, lambda **_: time.sleep(600)),
}


def _attempt(kind, folder, fault):
    logging.disable(logging.CRITICAL)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    options = {"max_steps": 12, "save_steps": 4, "optim": "adamw_torch", "learning_rate": 1e-3}
    trainer = build(
        kind, folder, "cpu", **options, **({"hang_timeout": 5} if (kind, fault) == ("ours", "A hang") else {})
    )
    trainer.add_callback(faults.At("on_step_end", range(99), lambda **_: (folder / "steps").open("a").write(".")))
    if fault:
        FAULTS[fault](trainer, folder)
    try:
        trainer.train(resume_from_checkpoint=kind == "ours" or bool(faults.checkpoints(folder)))
    except Exception as error:
        (folder / "error").write_text(type(error).__name__)
        raise
    torch.save(tiny.weights(trainer), folder / "weights.pt")


def outcome(kind, fault, folder, expected):
    folder.mkdir()
    (folder / "steps").touch()
    process = processes.start(_attempt, kind, folder, fault)
    process.join(20)
    if process.is_alive():
        process.kill()
        return "hangs"
    story = []
    if process.exitcode:
        story.append((folder / "error").read_text() if (folder / "error").exists() else f"exit {process.exitcode}")
        if not (folder / "steps").read_text():
            return f"{story[0]} before step 1"
        if processes.run(_attempt, kind, folder, None):
            return f"{story[0]}; the retry dies of {(folder / 'error').read_text()}"
        story.append(f"{len((folder / 'steps').read_text()) - 12} steps redone")
    weights = torch.load(folder / "weights.pt")
    if not weights.isfinite().all():
        return "; ".join([*story, "exit 0 with NaN weights"])
    if kind == "ours" and (skipped := faults.events(folder, "step_skipped")):
        return "; ".join([*story, f"finishes, {len(skipped)} step skipped"])
    return "; ".join(
        [*story, "right weights" if torch.allclose(weights, expected, 0, 1e-5) else "exit 0 with wrong weights"]
    )


def main():
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        assert processes.run(_attempt, "stock", root, None) == 0
        expected = torch.load(root / "weights.pt")
        print(f"{'Fault':34}{'Stock':62}Ours")
        for number, fault in enumerate(FAULTS):
            stock, ours = (outcome(kind, fault, root / f"{kind}{number}", expected) for kind in ("stock", "ours"))
            print(f"{fault:34}{stock:62}{ours}", flush=True)


if __name__ == "__main__":
    main()
