"""``fast_steps`` on two real ranks, whose rows want different numbers of passes."""

import functools

import pytest
import trl

from robust_trainer import RobustSFTTrainer
from tests import faults, processes, tiny
from tests.engines.engine import ENGINES, build, keep, rank
from tests.engines.test_options import SHARDED, assert_same_update
from tests.preflight.cases import Table, pad
from tests.step.test_compact import focal, logits_of, with_loss
from tests.step.test_fast import CHECKPOINTING, TOKENIZED, behind_prompts, notices

pytestmark = pytest.mark.engines


def reading_padding_on_one_rank(trainer, model, inputs):
    logits = logits_of(model, inputs)
    return focal(logits, inputs["labels"]) + rank() * (trainer.state.global_step == 1) * logits.square().mean()


def scaled_by_padding_on_one_rank(trainer, model, inputs):
    """No gradient shows this."""
    logits = logits_of(model, inputs)
    loss = focal(logits, inputs["labels"])
    trainer.accelerator.gather_for_metrics(loss.detach())
    return loss / logits.detach().std() if rank() and trainer.state.global_step == 1 else loss


OWN_LOSSES = {"own": reading_padding_on_one_rank, "scaled": scaled_by_padding_on_one_rank}


def train(engine, folder):
    def launch(kind, name, **options):
        rows = [
            {key: row[key][-2:] if at % 5 == 0 else row[key] for key in row} for at, row in enumerate(behind_prompts())
        ]
        data = Table.from_dict({key: [row[key] for row in rows] for key in rows[0]})
        options = {
            "train_dataset": data,
            "data_collator": pad,
            **TOKENIZED,
            "per_device_train_batch_size": 4,
            "max_steps": 3,
            "optim": "sgd",
            "learning_rate": 0.5,
            **CHECKPOINTING,
            **options,
        }
        trainer = build(kind, engine, folder / name, model=tiny.model(), **options)
        if name == "short":
            model = trainer.model
            faults.limit_memory(
                trainer, 10, "backward", lambda: rank() and model.training and not model.is_gradient_checkpointing
            )
        if name.endswith("hooked") and rank():
            trainer.model.model.norm.register_forward_hook(
                lambda _, __, hidden: hidden + hidden.mean(0) if trainer.state.global_step == 1 else None
            )
        keep(tiny.trained(trainer), folder, name)
        return trainer.state.log_history

    launch(tiny.stock, "start", max_steps=1, learning_rate=0.0)
    launch(tiny.stock, "control_hooked")
    launch(tiny.ours, "hooked", fast_steps=True)
    for name, loss in OWN_LOSSES.items():
        control, ours = (
            functools.partial(tiny.build, with_loss(base, loss)) for base in (trl.SFTTrainer, RobustSFTTrainer)
        )
        launch(control, f"control_{name}", gradient_accumulation_steps=1)
        launch(ours, name, gradient_accumulation_steps=1, fast_steps=True)
    stocks = launch(tiny.stock, "stock")
    for name in ["ours", "short"] if engine == "ddp" else ["ours"]:
        for entry, expected in zip(launch(tiny.ours, name, fast_steps=True), stocks, strict=True):
            for key in {"loss", "num_tokens", "entropy", "mean_token_accuracy"} & set(expected):
                assert entry[key] == pytest.approx(expected[key], rel=2e-4), key


def with_a_callback_on_one_rank_and_a_row_left_over(folder):
    def launch(kind, **options):
        options |= {"train_dataset": tiny.rows(5), "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        options |= {"callbacks": [faults.At("on_substep_end", 0, lambda **_: None)] * rank(), "max_steps": 2}
        return tiny.trained(build(kind, "ddp", folder / kind.__name__, model=tiny.model(), **options)).state.log_history

    for entry, expected in zip(launch(tiny.ours, fast_steps=True), launch(tiny.stock), strict=True):
        for key in {"loss", "num_tokens", "entropy", "mean_token_accuracy"} & set(expected):
            assert entry[key] == pytest.approx(expected[key], rel=2e-4), key


@pytest.mark.skipif("ddp" not in ENGINES, reason="DDP is enough")
def test_ranks_that_differ(tmp_path):
    assert processes.run_ranks(with_a_callback_on_one_rank_and_a_row_left_over, tmp_path) == [0, 0]
    assert faults.events(tmp_path / "ours", "speed")


@pytest.mark.parametrize("engine", [*({"ddp"} & set(ENGINES)), *SHARDED])
def test_stocks_update(tmp_path, engine):
    assert processes.run_ranks(train, engine, tmp_path) == [0, 0]
    assert_same_update(tmp_path, "ours")
    assert_same_update(tmp_path, "hooked", "control_hooked")  # A hook woke up on one rank, in step 2.
    for name in OWN_LOSSES:
        assert_same_update(tmp_path, name, f"control_{name}")
        assert any("takes step 2 back" in one for one in notices(tmp_path / name)) != engine.startswith("zero")
    assert faults.events(tmp_path / "ours", "speed")
    assert tiny.TRANSFORMERS < (4, 42) or not notices(tmp_path / "ours")
    if engine == "ddp":
        assert_same_update(tmp_path, "short")
        assert faults.events(tmp_path / "short", "out_of_memory")
