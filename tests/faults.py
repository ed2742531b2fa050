"""Faults to inject into a real run, and readers of what the run recorded."""

import json
import os
from pathlib import Path

import torch
from transformers import TrainerCallback


class At(TrainerCallback):
    """Calls ``action`` in ``event`` whenever ``global_step`` is one of ``steps``."""

    def __init__(self, event, steps, action):
        def handle(args, state, control, **kwargs):
            if state.global_step in ([steps] if isinstance(steps, int) else steps):
                action(control=control, args=args, state=state, **kwargs)

        setattr(self, event, handle)


class Boom(Exception):
    pass


def boom(**_):
    raise Boom("injected")


def pause(control, **_):
    control.should_training_stop = True


def send(number):
    return lambda **_: os.kill(os.getpid(), number)


def in_steps(trainer, steps):
    return trainer.state.global_step + 1 in steps and trainer.model.training


def poison_gradient(trainer, steps, factor=float("nan"), name="layers.1.mlp.up_proj.weight"):
    parameter = next(
        one for its_name, one in trainer.model.named_parameters() if name in its_name and one.requires_grad
    )
    parameter.register_hook(lambda grad: grad * factor if in_steps(trainer, steps) else grad)
    return trainer


def poison_loss(trainer, steps, change=lambda loss: loss * float("nan")):
    compute_loss = trainer.compute_loss

    def poisoned(*args, **kwargs):
        loss = compute_loss(*args, **kwargs)
        return change(loss) if in_steps(trainer, steps) else loss

    trainer.compute_loss = poisoned
    return trainer


def skipping(steps):
    """Makes stock skip those steps, as the reference for what a skip should leave behind."""

    def drop_gradients(model, **_):
        for parameter in model.parameters():
            parameter.grad = None

    class Skip(TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **_):
            if inner := getattr(optimizer, "optimizer", optimizer):  # transformers 4.49 hands callbacks none.
                inner.register_step_pre_hook(lambda *_: self.on_pre_optimizer_step(args, state, control, model))

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step + 1 in steps:
                drop_gradients(model)

    return Skip()


def limit_memory(trainer, positions, where="forward", only_if=lambda: True):
    """Any pass over more positions than that runs out of memory. Returns the sizes of the run's passes."""
    layer = next(module for name, module in trainer.model.named_modules() if name.endswith("layers.0.mlp"))
    sizes = []

    def fail(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory (injected)")

    def check(module, inputs, output):
        size = output.shape[0] * output.shape[1]
        if module.training or trainer.state.global_step or not trainer.is_in_train:  # Or it is a trial before step 1.
            sizes.append(size)
        if size > positions and only_if():
            if where == "forward":
                fail()
            elif output.requires_grad:
                output.register_hook(fail)  # By then the later layers have added their gradients.

    layer.register_forward_hook(check)
    return sizes


def json_lines(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def events(folder, kind):
    return [row for row in json_lines(Path(folder) / "_robust/events.jsonl") if row["kind"] == kind]


def log_rows(folder):
    return json_lines(Path(folder) / "trainer_log.jsonl")


def status(folder):
    return json.loads((Path(folder) / "_robust/status.json").read_text())


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))


def findings(folder):
    """The messages of the warnings that preflight and training recorded, by name."""
    rows = [row for row in json_lines(Path(folder) / "_robust/events.jsonl") if "finding" in row]
    return {row["finding"]: row["message"] for row in rows if row["level"] != "info"}


def cures(folder):
    """The names of the findings that were cured, each as often as that was said."""
    return [row["finding"] for row in json_lines(Path(folder) / "_robust/events.jsonl") if row.get("cured")]
