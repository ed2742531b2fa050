"""What a script can do with stock's trainer, it can do with ours."""

import copy
import dataclasses
import math
import pickle

import pytest
import torch
from accelerate.state import GradientState
from transformers import TrainerCallback

from robust_trainer import CheckpointError, MemoryExhaustedError, RobustSFTTrainer
from tests import faults, tiny

pytestmark = pytest.mark.versioned

ANY_MODEL = {"loss_type": "nll"} if "loss_type" in tiny.STOCK_FIELDS else {}  # The default is tied to its model.


def test_a_shallow_copy_evaluates_its_own_model_and_logs_once(tmp_path):
    options = {"eval_dataset": tiny.rows(4), **ANY_MODEL}
    twin = copy.copy(tiny.ours(tmp_path, **options))
    other = tiny.stock(tmp_path / "stock", model=tiny.model(1), **options)
    twin.model = twin.model_wrapped = other.model
    expected = other.evaluate()["eval_loss"]
    assert twin.evaluate()["eval_loss"] == expected
    assert len(faults.log_rows(tmp_path)) == 1


@pytest.fixture
def no_earlier_loaders():
    """accelerate keeps every unfinished loader in a global that copies include, workers and all."""
    GradientState._reset_state()


@pytest.mark.usefixtures("no_earlier_loaders")
@pytest.mark.skipif(tiny.TORCH < (2, 4), reason="this torch can't copy a generator, which stock's optimizer leads to")
@pytest.mark.parametrize("event", ["on_substep_end", "on_step_end", "on_save"])
def test_a_callback_may_copy_the_trainer_and_the_optimizer(tmp_path, event):
    def run(kind):
        def take_copies(optimizer, **_):
            copy.copy(trainer), copy.deepcopy(optimizer), copy.deepcopy(trainer.state)

        trainer = kind(tmp_path / kind.__name__, gradient_accumulation_steps=2, save_steps=2)
        trainer.add_callback(faults.At(event, 2, take_copies))
        return tiny.trained(trainer)

    assert tiny.same_weights(run(tiny.ours), run(tiny.stock))


@pytest.mark.usefixtures("no_earlier_loaders")
def test_the_accelerator_may_be_pickled_as_a_later_epoch_begins(tmp_path):
    """As it is for a worker that is spawned, whose collator is a method of the trainer."""

    def pickled_by(kind):
        pickles = []
        trainer = kind(tmp_path / kind.__name__, max_steps=2, train_dataset=tiny.rows(2), **ANY_MODEL)
        trainer.add_callback(
            faults.At("on_epoch_begin", 1, lambda **_: pickles.append(pickle.dumps(trainer.accelerator)))
        )
        trainer.train()
        GradientState._reset_state()
        return pickles[0]

    try:
        pickled_by(tiny.stock)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError):
        pytest.skip("stock's can't be pickled on this stack")
    accelerator = pickle.loads(pickled_by(tiny.ours))
    assert accelerator.clip_grad_norm_.__self__ is accelerator


def test_a_callback_may_measure_the_gradient_between_steps(tmp_path):
    def measure(model, **_):
        trainer.accelerator.clip_grad_norm_(model.parameters(), math.inf)

    trainer = tiny.ours(tmp_path, callbacks=[faults.At("on_step_begin", range(9), measure)])
    assert tiny.weights(tiny.trained(faults.poison_gradient(trainer, [3]))).isfinite().all()
    assert [event["step"] for event in faults.events(tmp_path, "step_skipped")] == [3]


@pytest.mark.usefixtures("no_earlier_loaders")
def test_a_pickled_trainer_is_still_guarded(tmp_path):
    try:
        pickle.loads(pickle.dumps(tiny.stock(tmp_path / "stock", **ANY_MODEL))).train()
    except (TypeError, AttributeError):
        pytest.skip("stock doesn't survive a pickle on this stack")
    GradientState._reset_state()  # The control has left its loader there.
    trainer = pickle.loads(pickle.dumps(tiny.ours(tmp_path, **ANY_MODEL)))
    assert tiny.weights(tiny.trained(faults.poison_gradient(trainer, [2]))).isfinite().all()
    assert len(faults.log_rows(tmp_path)) == 7


@pytest.mark.skipif(tiny.TRANSFORMERS >= (5, 0), reason="this trl can't search")
def test_a_diverged_trial_ends_that_trial_only(tmp_path):
    rates, trainer = [1e-6, 1e30, 1e-2], tiny.ours(tmp_path, eval_dataset=tiny.rows(4), save_steps=3, max_bad_steps=2)
    trainer.model_init = lambda: tiny.model()
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("rate", *[rates[trial.number]] * 2)},
        lambda metrics: metrics["eval_loss"],
        n_trials=3,
        backend="optuna",
    )
    assert best.hyperparameters == {"rate": 1e-2}
    assert [faults.status(tmp_path / f"run-{number}")["state"] for number in range(3)] == [
        "finished",
        "failed",
        "finished",
    ]


def hardest_row(model, inputs, return_outputs=False, num_items_in_batch=None):
    outputs, labels = model(input_ids=inputs["input_ids"], use_cache=False), inputs["labels"][:, 1:]
    losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels, reduction="none")
    loss = (losses.sum(1) / (labels != -100).sum(1)).max()
    return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize("declared", [False, True])
def test_a_loss_on_the_instance_is_never_cut_up(tmp_path, declared):
    runs = [tiny.stock(tmp_path / "stock", **ANY_MODEL), tiny.ours(tmp_path, trim_padding=True, **ANY_MODEL)]
    for trainer in runs:
        trainer.compute_loss, trainer.loss_is_token_mean = hardest_row, declared
    assert tiny.same_weights(*map(tiny.trained, runs))
    assert "assigned on the instance" in faults.events(tmp_path, "trim_padding")[0]["message"]


def test_a_custom_loss_is_not_cut_up_in_evaluation(tmp_path):
    kind = type("Hardest", (RobustSFTTrainer,), {"compute_loss": lambda self, *args, **kw: hardest_row(*args, **kw)})
    trainer = tiny.build(kind, tmp_path, eval_dataset=tiny.rows(8), **ANY_MODEL)
    faults.limit_memory(trainer, 30)
    with pytest.raises(MemoryExhaustedError, match="loss is custom"):
        trainer.evaluate()


@pytest.mark.parametrize("event", ["on_step_end", "on_substep_end", "on_evaluate", "on_save", "on_epoch_end"])
def test_a_callbacks_stop_is_a_pause(tmp_path, event):
    options = {"train_dataset": tiny.rows(8), "gradient_accumulation_steps": 2, "save_steps": 2}
    options |= {"eval_dataset": tiny.rows(2), "eval_strategy": "steps", "eval_steps": 2}
    tiny.ours(tmp_path, callbacks=[faults.At(event, 2, faults.pause)], **options).train()
    assert (faults.status(tmp_path)["state"], faults.status(tmp_path)["signal"]) == ("interrupted", None)
    resumed = tiny.trained(tiny.ours(tmp_path, **options), resume_from_checkpoint=True)
    assert tiny.same_weights(resumed, tiny.trained(tiny.stock(tmp_path / "stock", **options)))
    assert faults.status(tmp_path)["state"] == "finished"


def test_without_the_steps_guard_a_nan_spreads_to_the_end_but_is_not_saved(tmp_path):
    trainer = faults.poison_loss(
        tiny.ours(tmp_path, save_steps=1, disabled_guards=["steps"]), [2], lambda x: x * math.nan
    )
    with pytest.raises(CheckpointError, match="not finite.*checkpoint-1 is intact"):
        trainer.train()
    assert (trainer.state.global_step, faults.checkpoints(tmp_path)) == (6, [1])


def renumber(trainer):
    trainer.state.global_step += 2


def swap_the_step(trainer):
    trainer.training_step = type(trainer).training_step.__get__(trainer)


def announce_a_save(trainer):
    trainer.save_model(f"{trainer.args.output_dir}/mine")
    trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)


@pytest.mark.parametrize(
    ("habit", "event", "step"),
    [(renumber, "on_train_begin", 0), (renumber, "on_step_begin", 1), (announce_a_save, "on_step_end", 2)]
    + [(swap_the_step, event, 0 if "train" in event else 2) for event in ("on_train_begin", "on_step_begin", "on_log")],
)
def test_a_callbacks_habit_is_not_taken_for_a_lost_hook(tmp_path, habit, event, step):
    def run(kind, *others):
        trainer = kind(
            tmp_path / kind.__name__, callbacks=[faults.At(event, step, lambda **_: habit(trainer)), *others]
        )
        return trainer

    ours = tiny.trained(faults.poison_gradient(run(tiny.ours), [5]))
    assert tiny.same_weights(ours, tiny.trained(run(tiny.stock, faults.skipping([5]))))


def test_a_shallow_copy_trains(tmp_path):
    twin = tiny.trained(copy.copy(tiny.ours(tmp_path, save_steps=3)))
    assert tiny.same_weights(twin, tiny.trained(tiny.stock(tmp_path / "stock")))


@pytest.mark.parametrize(("owner", "name"), [("accelerator", "clip_grad_norm_"), ("optimizer", "step")])
def test_a_class_may_be_patched_in_mid_run(tmp_path, owner, name):
    def calls_under(kind):
        def patch(**_):
            its_class = type(getattr(trainer, owner))
            method = getattr(its_class, name)
            patches.setattr(its_class, name, lambda *args: calls.append(trainer.state.global_step) or method(*args))

        calls = []
        trainer = kind(tmp_path / kind.__name__, callbacks=[faults.At("on_step_end", 3, patch)])
        with pytest.MonkeyPatch.context() as patches:
            trainer.train()
        return calls

    if not (in_stock := calls_under(tiny.stock)):
        pytest.skip("stock itself passes such a patch by on this stack")
    assert calls_under(tiny.ours) == in_stock == [3, 4, 5]


def test_callbacks_are_never_compared(tmp_path):
    @dataclasses.dataclass
    class Average(TrainerCallback):
        weights: torch.Tensor

    trainer = tiny.ours(tmp_path, callbacks=[Average(torch.zeros(2))])
    trainer.callback_handler.callbacks[1:] = [Average(torch.ones(2)) for _ in trainer.callback_handler.callbacks[1:]]
    assert trainer.train().global_step == 6
