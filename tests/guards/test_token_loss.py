"""``eval_token_loss`` is the mean over all labels, however they are batched."""

import pytest
import torch
from datasets import Dataset

from robust_trainer import RobustSFTTrainer
from tests import faults, processes, tiny
from tests.engines import engine

ROWS = [list(range(6, 6 + length)) for length in (3, 20, 5, 14, 2, 9)]


def held_out(rows=ROWS):
    return Dataset.from_dict({"input_ids": rows})


def expected(rows=ROWS):
    net = tiny.model(initializer_range=0.5)
    sums = [net(input_ids=torch.tensor([row]), labels=torch.tensor([row])).loss.item() * (len(row) - 1) for row in rows]
    return pytest.approx(sum(sums) / sum(len(row) - 1 for row in rows), rel=1e-5)


def evaluating(kind, folder, size, **options):
    return tiny.build(kind, folder, model=tiny.model(initializer_range=0.5), per_device_eval_batch_size=size, **options)


class OwnMean(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


class DeclaredMean(OwnMean):
    loss_is_token_mean = True


class Forwarding(RobustSFTTrainer):
    loss_is_token_mean = True

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


@pytest.mark.versioned
@pytest.mark.parametrize(
    ("kind", "size"), [(RobustSFTTrainer, 1), (RobustSFTTrainer, 4), (DeclaredMean, 4), (Forwarding, 4)]
)
def test_each_set_gets_the_mean_over_its_labels(tmp_path, kind, size):
    metrics = evaluating(kind, tmp_path, size).evaluate({"a": held_out(), "b": held_out(ROWS[:3])}, None, "dev")
    assert (metrics["dev_a_token_loss"], metrics["dev_b_token_loss"]) == (expected(), expected(ROWS[:3]))


def test_an_undeclared_loss_gets_none(tmp_path):
    assert "eval_token_loss" not in evaluating(OwnMean, tmp_path, 4).evaluate(held_out())


def test_it_may_choose_the_best(tmp_path):
    ranking = {"metric_for_best_model": "eval_token_loss", "greater_is_better": False, "load_best_model_at_end": True}
    evaluation = {"eval_dataset": tiny.held_out(), "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    trainer = tiny.trained(tiny.ours(tmp_path, max_steps=2, **ranking, **evaluation))
    assert trainer.state.best_metric == min(row.get("eval_token_loss", 99) for row in faults.log_rows(tmp_path))


def on_two_ranks(folder):
    trainer = engine.build(
        tiny.ours, "ddp", folder, model=tiny.model(initializer_range=0.5), per_device_eval_batch_size=2
    )
    assert trainer.evaluate(held_out())["eval_token_loss"] == expected()


@pytest.mark.engines
def test_rows_that_fill_up_a_rank_do_not_count(tmp_path):
    assert processes.run_ranks(on_two_ranks, tmp_path) == [0, 0]
