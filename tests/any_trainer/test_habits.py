"""The two mixins under a team's ordinary habits."""

import dataclasses
import pickle
import random

import numpy as np
import pytest
import torch
import transformers
import trl
from datasets import Dataset

from robust_trainer import CheckpointError, ConfigError, RobustConfigMixin, RobustTrainerMixin
from robust_trainer.record.report.run import read_run
from robust_trainer.record.report.verdict import verdict
from tests import faults, tiny
from tests.any_trainer.kinds import CLASSIFIER, DPO, alarms, history, pausing, scorer


class Bare(RobustConfigMixin, DPO.stock_config):
    pass


@dataclasses.dataclass
class WithFields(RobustConfigMixin, DPO.stock_config):
    tags: list[str] = dataclasses.field(default_factory=list)


class Team(RobustTrainerMixin, transformers.Trainer):
    pass


def test_the_wrong_order_of_bases_is_refused_with_the_right_one():
    with pytest.raises(ConfigError, match=r"Write class Late\(RobustTrainerMixin, DPOTrainer\)"):
        type("Late", (trl.DPOTrainer, RobustTrainerMixin), {})
    with pytest.raises(ConfigError, match=r"Write class Late\(RobustConfigMixin, TrainingArguments\)"):
        type("Late", (transformers.TrainingArguments, RobustConfigMixin), {})
    with pytest.raises(ConfigError, match="no trainer among its bases"):
        type("Alone", (RobustTrainerMixin,), {})()


@pytest.mark.versioned
@pytest.mark.parametrize("config", [Bare, WithFields])
def test_a_config_is_parsed_copied_and_pickled_with_our_options(tmp_path, config):
    flags = f"--output_dir {tmp_path} --use_cpu --bf16 false --max_bad_steps 3 --disabled_guards spikes stalls"
    (parsed,) = getattr(trl, "TrlParser", transformers.HfArgumentParser)([config]).parse_args_into_dataclasses(
        flags.split()
    )
    changed = pickle.loads(pickle.dumps(dataclasses.replace(parsed, max_rollbacks=2)))
    assert (changed.max_bad_steps, changed.max_rollbacks, changed.disabled_guards) == (3, 2, ["spikes", "stalls"])
    positional = config(str(tmp_path), use_cpu=True, bf16=False, run_metadata={"path": tmp_path})
    assert positional.output_dir == str(tmp_path)
    assert str(tmp_path) in positional.to_json_string() and positional.to_dict()["max_bad_steps"] == 10
    with pytest.raises(ConfigError, match="max_bad_steps=0"):
        config(str(tmp_path), max_bad_steps=0)


@pytest.mark.versioned
def test_an_own_constructor_and_loss_train_as_on_stock_and_a_declared_mean_counts_once(tmp_path):
    class Weighted:
        def __init__(self, model, weight=2.0, **options):
            super().__init__(model, options.pop("args"), **options)
            self._metrics = [weight]

        def compute_loss(self, model, inputs, return_outputs=False, **_):
            labels = inputs.pop("labels")
            return self._metrics[0] * torch.nn.functional.cross_entropy(model(**inputs).logits, labels)

    def trained(name, *bases, accumulation=2, **attributes):
        torch.manual_seed(0)
        sizes = {"gradient_accumulation_steps": accumulation, "per_device_train_batch_size": 4 // accumulation}
        kind = type("Ours", (Weighted, *bases), attributes)
        trainer = CLASSIFIER.build(kind, tmp_path / name, model=scorer(3), optim="sgd", max_grad_norm=1e9, **sizes)
        return tiny.trained(trainer)

    assert tiny.same_weights(trained("ours", Team), trained("stock", transformers.Trainer))
    assert alarms(tmp_path / "ours") == []
    assert "rescaling is off" in faults.status(tmp_path / "ours")["guards"]["loss_scaling"]
    whole = tiny.weights(trained("whole", transformers.Trainer, accumulation=1))
    assert torch.allclose(tiny.weights(trained("declared", Team, loss_is_scaled_for_ga=False)), whole, atol=1e-6)

    def of_2024(self, model, inputs, return_outputs=False):
        return Weighted.compute_loss(self, model, inputs)

    assert torch.allclose(tiny.weights(trained("old", Team, compute_loss=of_2024)), whole, atol=1e-6)


@pytest.mark.versioned
@pytest.mark.skipif(not hasattr(DPO.stock_config, "dataset_num_proc"), reason="this trl has no such setting")
def test_a_half_built_trainer_goes_to_the_workers_that_prepare_its_data(tmp_path):
    assert list(tiny.ours(tmp_path, dataset_num_proc=2).train_dataset) == list(tiny.stock(tmp_path).train_dataset)


def test_numpys_numbers_among_the_trainers_metrics_cost_no_resume(tmp_path):
    class Noting(DPO.guarded):
        def compute_loss(self, model, inputs, **options):
            metrics = self._metrics if hasattr(self, "_metrics") else self._stored_metrics
            metrics["train"]["step_before"].append(np.float32(self.state.global_step))
            return super().compute_loss(model, inputs, **options)

    DPO.build(Noting, tmp_path, save_steps=3, logging_steps=2, callbacks=pausing(3)).train()
    ours = tiny.trained(DPO.build(Noting, tmp_path, save_steps=3, logging_steps=2), resume_from_checkpoint=True)
    assert [row["step_before"] for row in history(ours)] == [0.5, 2.5, 4.5]


def test_dpo_ranks_by_its_own_metric_and_says_that_the_speed_options_do_nothing(tmp_path):
    schedule = {"save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "load_best_model_at_end": True}
    best = {**schedule, "metric_for_best_model": "eval_rewards/margins"}
    ours = tiny.trained(DPO.ours(tmp_path / "ours", fast_steps=True, trim_padding=True, plot_loss=True, **best))
    stock = tiny.trained(DPO.stocks(tmp_path / "stock", **best))
    assert tiny.same_weights(ours, stock) and history(ours) == history(stock)
    assert alarms(tmp_path / "ours") == ["trim_padding", "fast_steps"]
    assert faults.status(tmp_path / "ours")["guards"]["fast_steps"].startswith("off")
    assert (tmp_path / "ours/report.html").is_file()


class Scripted(torch.nn.Module):
    """A model of a team's own, whose loss and gradient are what each row says."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, level, slope):
        return {"loss": (level + slope * (self.weight - self.weight.detach())).mean()}


def on_rows(folder, rows, config=transformers.TrainingArguments, **options):
    callbacks = options.pop("callbacks", None)
    return Team(Scripted(), tiny.arguments(folder, config, **options), train_dataset=rows, callbacks=callbacks)


def test_no_threshold_of_a_cross_entropy_judges_another_loss(tmp_path):
    def run(name, levels, slopes):
        class InOrder(Team):
            def _get_train_sampler(self, *_):
                return torch.utils.data.SequentialSampler(self.train_dataset)

        rows = [{"level": level, "slope": slope} for level, slope in zip(levels, slopes, strict=True)]
        args = tiny.arguments(tmp_path / name, CLASSIFIER.stock_config, max_steps=40, per_device_train_batch_size=1)
        InOrder(Scripted(), args, train_dataset=rows).train()
        return alarms(tmp_path / name), verdict(read_run(tmp_path / name, []))["answer"]

    # A fit that ends at exactly 0, and meets a hard row long after its gradient has vanished.
    assert run("fit", [500.0] * 3 + [0.01] * 33 + [300.0] + [0.0] * 3, [1.0] * 3 + [1e-4] * 33 + [2.0] * 4) == (
        [],
        "yes",
    )
    assert run("flat", [0.0] * 40, [1.0] * 40) == ([], "unknown")
    assert run("spike", [-float(step) for step in range(40)], [1.0] * 30 + [1e3] + [1.0] * 9)[0] == ["spike"]


class Augmented(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = random.SystemRandom().random()
        return {"level": torch.tensor(self.rows[index]["level"] + noise), "slope": self.rows[index]["slope"]}


def with_a_fresh_unused_column(rows):
    return Dataset.from_list([{**row, "id": random.SystemRandom().random()} for row in rows])


@pytest.mark.parametrize(("held_as", "count"), [(with_a_fresh_unused_column, 5000), (list, 16), (Augmented, 16)])
def test_a_resume_sees_other_rows_in_any_column_of_any_dataset(tmp_path, held_as, count):
    def resume(slopes, **options):
        rows = held_as([{"level": 1.0, "slope": float(slope)} for slope in slopes])
        on_rows(tmp_path, rows, save_steps=3, **options).train(resume_from_checkpoint=True)

    slopes = list(range(count))
    resume(slopes, callbacks=pausing(3))
    with pytest.raises(CheckpointError, match="another order"):
        resume([0, 1, 2, 5, 4, 3, *slopes[6:]])
    with pytest.raises(CheckpointError, match="other tokens or labels"):
        resume([slope + 0.5 for slope in slopes])
    resume(slopes, callbacks=pausing(4))
    assert not faults.events(tmp_path, "setting_changed")
    resume([0, -1, *slopes[2:]])
    assert faults.events(tmp_path, "setting_changed")[0]["setting"] == "The training data"


class Normed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(1)

    def forward(self, feature):
        return {"loss": (self.norm(feature[:, None]) - 1).square().mean()}


def test_a_skipped_step_leaves_running_statistics_finite(tmp_path):
    rows = [{"feature": float(value)} for value in [*range(7), "nan"]]
    arguments = tiny.arguments(tmp_path, transformers.TrainingArguments, per_device_train_batch_size=2, max_steps=4)
    norm = tiny.trained(Team(Normed(), arguments, train_dataset=rows)).model.norm
    assert len(faults.events(tmp_path, "step_skipped")) == 1
    assert 0 < norm.running_mean < 7 and norm.running_var.isfinite()
