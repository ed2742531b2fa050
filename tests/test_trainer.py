"""A healthy run is stock's run."""

import copy
import inspect

import pytest
import torch
import trl
from transformers import EarlyStoppingCallback

from robust_trainer import ConfigError
from robust_trainer.guards import NAMES
from tests import faults, tiny


def evaluated(**options):
    return {"eval_dataset": tiny.rows(6), "eval_strategy": "steps", "eval_steps": 2, **options}


def stream():
    rows = tiny.rows(20)
    if tiny.TRL == (0, 15):
        rows = rows.map(lambda row: tiny.tokenizer()(row["text"]), remove_columns=["text"])
        return {"train_dataset": rows.to_iterable_dataset(), "dataset_kwargs": {"skip_prepare_dataset": True}}
    if tiny.TRL < (0, 12):  # That trl can't tokenise a stream.
        rows = rows.map(lambda row: tiny.tokenizer()(row["text"]), remove_columns=["text"])
        return {"train_dataset": rows.to_iterable_dataset(), "dataset_text_field": "text"}
    return {"train_dataset": rows.to_iterable_dataset()}


SETUPS = {
    "full": dict,
    "lora": lambda: {"peft_config": tiny.lora()},
    "accumulation over uneven epochs": lambda: {"gradient_accumulation_steps": 5, "train_dataset": tiny.rows(23)},
    "dropout, evaluation and saves": lambda: evaluated(model=tiny.model(attention_dropout=0.2), save_steps=2),
    "packing": lambda: {"packing": True, "max_length": 16},
    "stream": lambda: {**stream(), "gradient_accumulation_steps": 3},
    "neftune": lambda: {"neftune_noise_alpha": 5.0},
    "gradient checkpointing": lambda: {"gradient_checkpointing": True, "peft_config": tiny.lora()},
    "no clipping": lambda: {"max_grad_norm": 0.0},
    # torch 2.1's own attention refuses mixed precision on a CPU.
    "bf16": lambda: {
        "bf16": True,
        **({"model": tiny.model(attn_implementation="eager")} if tiny.TORCH < (2, 2) else {}),
    },
    "label smoothing": lambda: {"label_smoothing_factor": 0.1, **tiny.WHOLE_LOGITS},
    "epochs": lambda: {"max_steps": -1, "num_train_epochs": 1.5, "save_strategy": "epoch"},
    "best model": lambda: evaluated(
        save_steps=2,
        save_total_limit=1,
        learning_rate=1.0,
        max_steps=12,
        load_best_model_at_end=True,
        callbacks=[EarlyStoppingCallback(2)],
    ),
    "auto batch size": lambda: {"auto_find_batch_size": True},
}


def comparable(history):
    """Without the timings, and the one metric that we add."""
    left_out = ("runtime", "per_second", "preparation_time", "token_loss")
    return [{name: value for name, value in entry.items() if not name.endswith(left_out)} for entry in history]


@pytest.mark.contract
@pytest.mark.parametrize("setup", SETUPS)
def test_weights_and_logs_are_stocks(tmp_path, setup):
    stock = tiny.trained(tiny.stock(tmp_path / "stock", **SETUPS[setup]()))
    ours = tiny.ours(tmp_path / "ours", **SETUPS[setup]())
    untrained = tiny.weights(ours)
    ours.train()
    assert tiny.same_weights(ours, stock)
    assert not torch.equal(tiny.weights(ours), untrained)
    if setup != "best model":  # Its learning rate brings spikes, which are counted in the log.
        assert comparable(ours.state.log_history) == comparable(stock.state.log_history)
    assert faults.status(tmp_path / "ours")["state"] == "finished"


def test_training_twice_is_stocks(tmp_path):
    stock = tiny.trained(tiny.trained(tiny.stock(tmp_path / "stock", save_steps=3)))
    assert tiny.same_weights(tiny.trained(tiny.trained(tiny.ours(tmp_path / "ours", save_steps=3))), stock)


def wrapped(trainer):
    """The names that stand in an instance's own dictionary in place of a method of its class."""
    owners = (trainer, trainer.callback_handler, trainer.accelerator, trainer.optimizer, trainer.state)
    return [{name for name in vars(one) if inspect.isfunction(getattr(type(one), name, None))} for one in owners]


@pytest.mark.versioned
def test_with_every_guard_off_nothing_is_attached(tmp_path):
    def attached(kind, name, **options):
        seen = []
        look = faults.At("on_substep_end", 1, lambda **_: seen.append(wrapped(trainer)))
        trainer = kind(tmp_path / name, save_steps=3, gradient_accumulation_steps=2, callbacks=[look], **options)
        return tiny.trained(trainer), seen

    (stock, stocks), (ours, seen) = attached(tiny.stock, "stock"), attached(tiny.ours, "ours", disabled_guards=NAMES)
    assert tiny.same_weights(ours, stock)
    assert seen == stocks != attached(tiny.ours, "guarded")[1]
    stocks, ours = (
        {path.relative_to(folder) for path in folder.rglob("*")} for folder in (tmp_path / "stock", tmp_path / "ours")
    )
    assert ours == stocks


def test_all_that_we_keep_on_the_trainer_has_one_mangled_name(tmp_path):
    stock, ours = (tiny.trained(kind(tmp_path / kind.__name__, save_steps=3)) for kind in (tiny.stock, tiny.ours))
    assert {name for name in set(dir(ours)) - set(dir(stock)) if name[0] == "_" != name[1]} == {
        "_RobustTrainerMixin__session"
    }


def test_a_trainer_that_is_training_refuses_to_start_again(tmp_path):
    def again(**_):
        with pytest.raises(ConfigError, match="already training"):
            trainer.train()

    trainer = tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 2, again)])
    assert tiny.same_weights(tiny.trained(trainer), tiny.trained(tiny.stock(tmp_path / "stock")))


@pytest.mark.versioned
@pytest.mark.skipif("model_init" not in inspect.signature(trl.SFTTrainer).parameters, reason="this trl lacks it")
def test_model_init(tmp_path):
    options = {"model": None, "model_init": lambda: tiny.model(3), "save_steps": 3}
    stock = tiny.trained(tiny.stock(tmp_path / "stock", **options))
    assert tiny.same_weights(tiny.trained(tiny.ours(tmp_path / "ours", **options)), stock)


def test_a_copy_of_the_trainer_drives_its_own_model(tmp_path):
    original = tiny.ours(tmp_path)
    before = tiny.weights(original)
    clone = tiny.trained(copy.deepcopy(original))
    assert torch.equal(tiny.weights(original), before)
    assert not tiny.same_weights(clone, original)
    assert len(clone.state.log_history) == 7


def test_a_newer_stack_runs_with_one_notice(tmp_path, monkeypatch):
    from robust_trainer.compat import versions

    monkeypatch.setitem(versions.NEWEST_TESTED, "trl", "0.1")
    tiny.ours(tmp_path).train()
    assert len(faults.events(tmp_path, "untested_stack")) == 1
