"""``fast_steps`` gives stock's update whatever a script puts between a batch and its gradient, and whenever it does."""

import functools
import sys

import peft
import pytest
import torch
import transformers
import trl

from robust_trainer import RobustSFTTrainer
from robust_trainer.compat.libraries import is_from_libraries
from robust_trainer.step.fast import census, check
from tests import faults, tiny
from tests.preflight.cases import Table, pad
from tests.step.test_fast import CHECKPOINTING, build, notices, passes_of

PROMPT = [6 + at % 26 for at in range(70)]
INVOCATION = [4, 5]


def long_rows():
    """All that tells them apart comes later than a trial looks."""
    rows = [[*PROMPT, *range(6 + row, 8 + row + row % 5), *INVOCATION, 7 + row, 9, 1] for row in range(8)]
    return Table.from_dict({"input_ids": rows, "labels": rows})


def launch(kind, folder, script, net=tiny.model, **options):
    """``script`` is given the trainer before it trains. Returns the update, and the steps that shared their prompt."""
    options = {"per_device_train_batch_size": 2, "max_length": 128, **tiny.WHOLE_LOGITS, **options}
    trainer = build(kind, folder, model=net(), train_dataset=long_rows(), data_collator=pad, **options)
    start, sizes, shared = tiny.weights(trainer), passes_of(trainer), []

    def note(state, **_):
        shared.extend([state.global_step] * (sum(sizes) < 2 * len(PROMPT)))
        sizes.clear()

    trainer.add_callback(faults.At("on_step_end", range(9), note))
    script(trainer)
    trainer.train(resume_from_checkpoint=options.get("save_steps") and True)
    return tiny.weights(trainer) - start, shared


def steps_sped_up(folder, script, **options):
    stocks, _ = launch(trl.SFTTrainer, folder / "stock", script, **options)
    ours, shared = launch(RobustSFTTrainer, folder, script, fast_steps=True, **options)
    assert (ours - stocks).norm() < 1e-4 * stocks.norm()
    return shared


def in_step_2(change):
    """A script whose callback makes the change as step 2 begins, and undoes it after that step."""

    def script(trainer):
        undo = []
        trainer.add_callback(faults.At("on_step_begin", 1, lambda **_: undo.append(change(trainer))))
        trainer.add_callback(faults.At("on_step_end", 2, lambda **_: undo.pop()()))

    return script


def wrapping(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(functools.partial(wrapper, original)))
    return lambda: setattr(owner, name, original)


def without_eos(arguments):
    if arguments.get("labels") is not None:
        arguments["labels"] = arguments["labels"].masked_fill(arguments["labels"] == 1, -100)
    return arguments


def late_doubled(hidden):
    return torch.cat([hidden[:, :75], 2 * hidden[:, 75:]], 1)


def smoothing(trainer):
    trainer.label_smoother = transformers.trainer_pt_utils.LabelSmoother(0.5)
    return lambda: setattr(trainer, "label_smoother", None)


def tenfold_loss_then_deleted(trainer):
    wrapping(trainer, "compute_loss", lambda plain, *args, **named: 10 * plain(*args, **named))
    return lambda: delattr(trainer, "compute_loss")


CHANGES = {
    "compute_loss": tenfold_loss_then_deleted,
    "training_step": lambda trainer: wrapping(
        trainer, "training_step", lambda step, model, inputs, *rest: step(model, without_eos(inputs), *rest)
    ),
    "label_smoother": smoothing,
    "the model's forward": lambda trainer: wrapping(
        trainer.model, "forward", lambda forward, **named: forward(**without_eos(named))
    ),
    "a layer's forward": lambda trainer: wrapping(
        trainer.model.model.norm, "forward", lambda forward, hidden: late_doubled(forward(hidden))
    ),
    "a hook on the labels": lambda trainer: (
        trainer.model.register_forward_pre_hook(
            lambda _, args, named: (args, without_eos(named)), with_kwargs=True
        ).remove
    ),
    "a hook on a weight": lambda trainer: (
        trainer.model.lm_head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)).remove
    ),
}
SHARES = tiny.TRANSFORMERS >= (4, 47)  # Earlier stacks regroup each micro-batch by itself.


@pytest.mark.parametrize("change", CHANGES)
def test_code_that_a_callback_sets_and_removes(tmp_path, change):
    shared = steps_sped_up(tmp_path, in_step_2(CHANGES[change]))
    assert shared == [1, 3] or not SHARES
    assert len(notices(tmp_path)) == 1 or not SHARES


def in_place(_, __, hidden):
    hidden[:, 75:] *= 2


def on_the_gradient(_, __, hidden):
    if hidden.requires_grad:
        hidden.register_hook(late_doubled)


def waking_in_step_2(act):
    def script(trainer):
        trainer.model.model.norm.register_forward_hook(
            lambda *given: act(*given) if trainer.state.global_step == 1 else None
        )

    return script


@pytest.mark.parametrize("act", [lambda _, __, hidden: late_doubled(hidden), in_place, on_the_gradient])
def test_a_step_in_which_a_hook_wakes_up_is_taken_back(tmp_path, act):
    assert steps_sped_up(tmp_path, waking_in_step_2(act)) == [1] or not SHARES
    assert sum("the hook <lambda> on model.norm changes the pass" in one for one in notices(tmp_path)) == 1


def test_a_resume_remembers_a_hook_that_has_gone_back_to_sleep(tmp_path):
    def run(folder, **options):
        options |= {"net": functools.partial(tiny.model, attention_dropout=0.2), "fast_steps": True, "save_steps": 2}
        return launch(RobustSFTTrainer, folder, waking_in_step_2(in_place), **options)[0]

    run(tmp_path / "paused", callbacks=[faults.At("on_step_end", 2, faults.pause)])
    assert torch.equal(run(tmp_path / "paused"), run(tmp_path))


def test_hooks_that_only_look_cost_no_speed_and_no_further_trial(tmp_path, monkeypatch):
    seen, trials = [], []

    def script(trainer):
        net = trainer.model
        net.register_forward_pre_hook(lambda _, __, named: seen.append(named["input_ids"].numel()), with_kwargs=True)
        net.model.norm.register_forward_hook(lambda _, __, hidden: hidden)
        net.model.norm.register_full_backward_hook(lambda _, __, gradients: seen.append(gradients[0].norm()))
        net.lm_head.weight.register_hook(lambda gradient: seen.append(gradient.norm()))

    tried = check.try_speedups
    monkeypatch.setattr(check, "try_speedups", lambda *given: trials.append(None) or tried(*given))
    evaluating = {"eval_dataset": long_rows(), "eval_strategy": "steps", "eval_steps": 1}
    assert steps_sped_up(tmp_path, script, **evaluating, **CHECKPOINTING) == [1, 2, 3] or not SHARES
    assert len(trials) == 1 and not any("neither" in one for one in notices(tmp_path))


def test_a_base_class_that_edits_each_batch(tmp_path):
    class Editing(trl.SFTTrainer):
        def training_step(self, model, inputs, *rest, **named):
            return super().training_step(model, without_eos(dict(inputs)), *rest, **named)

    class Ours(RobustSFTTrainer, Editing):
        pass

    stocks, _ = launch(Editing, tmp_path / "stock", lambda _: None)
    ours, regrouped = launch(Ours, tmp_path, lambda _: None, fast_steps=True)
    assert (ours - stocks).norm() < 1e-4 * stocks.norm() and not regrouped


@pytest.mark.skipif(not hasattr(peft.LoraConfig, "alora_invocation_tokens"), reason="this peft has no aLoRA")
def test_a_switch_to_an_adapter_that_acts_from_each_rows_invocation_on(tmp_path):
    def net():
        both = peft.get_peft_model(tiny.model(), tiny.lora(lora_dropout=0.0))
        both.add_adapter("activated", tiny.lora(lora_dropout=0.0, alora_invocation_tokens=INVOCATION))
        both.base_model.set_adapter(["default", "activated"])  # So that the optimizer holds both.
        return both

    def script(trainer):
        trainer.add_callback(faults.At("on_train_begin", 0, lambda **_: trainer.model.set_adapter("default")))
        trainer.add_callback(faults.At("on_step_end", 1, lambda **_: trainer.model.set_adapter("activated")))

    assert steps_sped_up(tmp_path, script, net=net, **CHECKPOINTING) == [1]
    assert "by that row's own tokens" in notices(tmp_path)[0]


def test_a_wrapper_is_no_librarys_for_bearing_its_name_or_its_decorator():
    forward = tiny.model().forward
    disguised = functools.wraps(forward)(lambda **named: forward(**named))
    assert is_from_libraries(torch.no_grad()(forward)) and is_from_libraries(functools.partial(forward))
    assert not any(map(is_from_libraries, [disguised, torch.no_grad()(disguised), functools.partial(disguised)]))


def test_looking_for_changes_takes_a_few_calls_for_each_module(tmp_path):
    trainer = tiny.ours(tmp_path, model=tiny.model(num_hidden_layers=80))
    calls = []
    sys.setprofile(lambda _, event, __: calls.append(event) if event == "call" else None)
    try:
        taken = census.take(trainer)
    finally:
        sys.setprofile(None)
    modules = len(list(trainer.model.modules()))
    assert modules > 1000 and len(calls) < 12 * modules
    assert taken == census.take(trainer) and not taken.foreign()
