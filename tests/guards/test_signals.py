"""Real signals, sent to real processes."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time

import pytest

from tests import faults, processes, tiny
from tests.checkpoints.test_exact_resume import NoisyCollator


def build(kind, folder, **options):
    evaluation = {
        "eval_dataset": tiny.rows(6),
        "eval_strategy": "steps",
        "eval_steps": 2,
        "per_device_eval_batch_size": 2,
    }
    return kind(folder, model=tiny.model(attention_dropout=0.2), gradient_accumulation_steps=2, **evaluation, **options)


def script(kind, folder, event, step, numbers, group=False, **options):
    def send(**_):
        while numbers:
            (os.killpg if group else os.kill)(os.getpid(), numbers.pop())
            time.sleep(0.2 * group)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.setpgid(0, 0)
    trainer = build(kind, folder, callbacks=[faults.At(event, step, send)], **options)
    trainer.train()
    trainer.save_model()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return tiny.trained(build(tiny.stock, tmp_path_factory.mktemp("stock")))


@pytest.mark.parametrize(
    ("number", "event", "step", "saved", "options"),
    [
        pytest.param(signal.SIGTERM, "on_substep_end", 2, 3, {}, marks=pytest.mark.contract),
        (signal.SIGUSR1, "on_step_begin", 3, 4, {}),
        (signal.SIGINT, "on_substep_end", 0, 1, {}),
        (signal.SIGTERM, "on_prediction_step", 4, 4, {}),
        (signal.SIGTERM, "on_substep_end", 2, 3, {"background_save": True}),
        (signal.SIGTERM, "on_substep_end", 2, 3, {"enable_jit_checkpoint": True}),
    ],
)
def test_the_step_is_saved_and_nothing_is_published(tmp_path, unbroken, number, event, step, saved, options):
    assert processes.run(script, tiny.ours, tmp_path, event, step, [number], **options) == 128 + number
    status = faults.status(tmp_path)
    assert (status["state"], status["signal"], status["step"]) == ("interrupted", number.name, saved)
    assert faults.checkpoints(tmp_path) == [saved]
    assert not (tmp_path / "model.safetensors").exists()
    resumed = tiny.trained(build(tiny.ours, tmp_path), resume_from_checkpoint=True)
    assert tiny.same_weights(resumed, unbroken)
    assert [row["current_steps"] for row in faults.log_rows(tmp_path)] == [
        entry["step"] for entry in unbroken.state.log_history
    ]


def test_stock_saves_nothing(tmp_path):
    assert processes.run(script, tiny.stock, tmp_path, "on_substep_end", 2, [signal.SIGTERM]) == -signal.SIGTERM
    assert not faults.checkpoints(tmp_path)


def test_a_signal_that_also_kills_the_loaders_workers(tmp_path, unbroken):
    options = {"group": True, "dataloader_num_workers": 1}
    assert processes.run(script, tiny.ours, tmp_path, "on_substep_end", 2, [signal.SIGTERM], **options) == 143
    assert faults.checkpoints(tmp_path) in ([2], [3])
    assert tiny.same_weights(tiny.trained(build(tiny.ours, tmp_path), resume_from_checkpoint=True), unbroken)


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    assert processes.run(script, tiny.ours, tmp_path, "on_substep_end", 2, [signal.SIGINT] * 2) == 130
    assert (faults.status(tmp_path)["state"], faults.checkpoints(tmp_path)) == ("interrupted", [])


@pytest.mark.parametrize(
    ("number", "exits", "accepted", "code"),
    [
        (signal.SIGUSR1, False, [], None),
        (signal.SIGHUP, True, [], 7),
        (signal.SIGUSR1, False, ["own_signal_handler"], 128 + signal.SIGUSR1),
        (signal.SIGTERM, False, [], 128 + signal.SIGTERM),
    ],
)
def test_an_earlier_handler_is_called_after_the_save_and_restored(tmp_path, unbroken, number, exits, accepted, code):
    seen = []

    def handler(number, _):
        seen.append((number, faults.checkpoints(tmp_path)))
        if exits:
            sys.exit(7)

    callbacks = [faults.At("on_step_begin", 0, faults.send(number))]
    trainer = build(tiny.ours, tmp_path, callbacks=callbacks, accept_findings=accepted)
    before = signal.signal(number, handler)
    try:
        with pytest.raises(SystemExit, match=f"^{code}$") if code else contextlib.nullcontext():
            trainer.train()
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)
    assert seen == [(number, [1])]
    assert faults.status(tmp_path)["state"] == ("interrupted" if code else "finished")
    if exits:
        trainer = tiny.trained(build(tiny.ours, tmp_path), resume_from_checkpoint=True)
    assert tiny.same_weights(trainer, unbroken) == (exits or not code)


def test_the_scripts_handler_does_not_wait_for_an_evaluation(tmp_path, unbroken):
    def handler(*_):
        seen.append([row for row in trainer.state.log_history if "eval_loss" in row])
        shutil.copytree(tmp_path / "run/checkpoint-2", tmp_path / "checkpoint-2")

    seen, numbers = [], [signal.SIGUSR1]
    once = faults.At("on_prediction_step", 2, lambda **_: numbers and os.kill(os.getpid(), numbers.pop()))
    trainer = build(tiny.ours, tmp_path / "run", save_steps=2, callbacks=[once])
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        trainer.train()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen == [[]]
    assert [event["step"] for event in faults.events(tmp_path / "run", "saved")] == [2, 2, 4, 6]
    resumed = tiny.trained(build(tiny.ours, tmp_path / "again"), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert tiny.same_weights(trainer, unbroken) and tiny.same_weights(resumed, unbroken)
    assert [row["step"] for row in resumed.state.log_history] == [row["step"] for row in unbroken.state.log_history]


def test_training_in_a_thread(tmp_path, unbroken):
    trainer = build(tiny.ours, tmp_path, save_steps=2)
    thread = threading.Thread(target=trainer.train)
    thread.start()
    thread.join()
    assert tiny.same_weights(trainer, unbroken)


def test_a_forked_child_can_still_be_terminated(tmp_path):
    codes = []

    def time_limited_child(**_):
        forking = multiprocessing.get_context("fork")
        ready = forking.Event()
        child = forking.Process(target=lambda: (ready.set(), time.sleep(20)))
        child.start()
        ready.wait()
        child.terminate()
        child.join()
        codes.append(child.exitcode)

    tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 1, time_limited_child)]).train()
    assert codes == [-signal.SIGTERM]


def lose_the_reader(folder, opener, number):
    reader, writer = opener()
    for descriptor in (1, 2):
        os.dup2(writer, descriptor)
    sys.stdout, sys.stderr = (open(descriptor, "w", buffering=1) for descriptor in (1, 2))  # noqa: SIM115
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    gone = faults.At("on_step_begin", 2, lambda **_: (os.close(reader), number and os.kill(os.getpid(), number)))
    chatty = faults.At("on_substep_end", range(9), lambda **_: print("."))
    build(tiny.ours, folder, disable_tqdm=False, save_steps=6, callbacks=[gone, chatty]).train()


@pytest.mark.parametrize(
    ("opener", "number", "saved"), [(os.pipe, signal.SIGTERM, 3), (os.openpty, signal.SIGHUP, 3), (os.pipe, 0, 6)]
)
def test_a_dead_tee_or_a_closed_terminal_loses_no_step(tmp_path, opener, number, saved):
    assert processes.run(lose_the_reader, tmp_path, opener, number) == (number and 128 + number)
    assert faults.checkpoints(tmp_path) == [saved]
    assert len(faults.events(tmp_path, "output_lost")) == 1


def test_a_signal_stops_a_replay(tmp_path):
    class Signalling(NoisyCollator):
        def __call__(self, rows):
            if self.calls == 3 and os.getpid() == parent:
                os.kill(parent, signal.SIGUSR1)
            return super().__call__(rows)

    parent, options = os.getpid(), {"train_dataset": tiny.rows(60), "max_steps": 30, "save_steps": 25}
    tiny.ours(
        tmp_path, data_collator=NoisyCollator(), callbacks=[faults.At("on_step_end", 25, faults.pause)], **options
    ).train()
    with pytest.raises(SystemExit):
        tiny.ours(tmp_path, data_collator=(collator := Signalling()), **options).train(resume_from_checkpoint=True)
    assert collator.calls < 7
    assert (faults.checkpoints(tmp_path), faults.status(tmp_path)["state"]) == ([25], "interrupted")
