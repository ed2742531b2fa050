"""Whatever an override returns, batch 4 and 1 x 4 accumulated give the same gradient."""

import pytest
import torch
import trl
from datasets import Dataset

from robust_trainer import RobustSFTTrainer
from tests import faults, tiny

pytestmark = pytest.mark.versioned


def summed_loss(model, inputs):
    logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    labels = inputs["labels"][:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels, reduction="sum"), len(labels)


def mean_loss(model, inputs):
    total, count = summed_loss(model, inputs)
    return total / count


class OldMean(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False):
        return mean_loss(model, inputs)


class MeanIgnoringTheCount(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return mean_loss(model, inputs)


class DividesByTheAccumulation(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return mean_loss(model, inputs) / self.args.gradient_accumulation_steps


class DividesInAHelper(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return self.share_of_the_step(mean_loss(model, inputs))

    def share_of_the_step(self, loss):
        return loss / self.args.gradient_accumulation_steps


class MeanOfFourTerms(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return sum([mean_loss(model, inputs)] * 4) / 4


class MeanOfFourTermsWithALog(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.note_progress()
        return sum([mean_loss(model, inputs)] * 4) / 4

    def note_progress(self):
        self.batches_seen = self.state.global_step * self.args.gradient_accumulation_steps


class MeanSwallowingKeywords(RobustSFTTrainer):
    def compute_loss(self, model, inputs, **kwargs):
        return model(**inputs).loss


class MeanAfterPassingTheCountOn(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.stock_loss = super().compute_loss(model, dict(inputs), num_items_in_batch=num_items_in_batch).item()
        return mean_loss(model, inputs)


class DividesByTheCount(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        total, count = summed_loss(model, inputs)
        return total / (count if num_items_in_batch is None else num_items_in_batch)


class GivesTheModelTheCount(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(
            **inputs, **({} if num_items_in_batch is None else {"num_items_in_batch": num_items_in_batch})
        ).loss


class SuperPlusAMean(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False):
        return 0.5 * super().compute_loss(model, dict(inputs)) + 0.5 * mean_loss(model, inputs)


class DropsTheCount(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return 2 * super().compute_loss(model, inputs, return_outputs)


class MasksMoreLabels(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False):
        inputs["labels"][:, :4] = -100
        return super().compute_loss(model, inputs, return_outputs)


class OwnBackward(RobustSFTTrainer):
    def training_step(self, model, inputs):
        loss = self.compute_loss(model, self._prepare_inputs(inputs))
        self.accelerator.backward(loss)
        return loss.detach() / self.args.gradient_accumulation_steps


class DeclaredMean(RobustSFTTrainer):
    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.count = None if num_items_in_batch is None else int(num_items_in_batch)
        return mean_loss(model, inputs)


def one_step(trainer_class, folder, batch, accumulation, **options):
    """The gradient and the logged loss, on rows of one length so that token weighting makes no difference."""
    rows = Dataset.from_dict({"text": [" ".join(tiny.LETTERS[i : i + 7]) + " <eos>" for i in range(4)]})
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    plain_step = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "max_steps": 1}
    options = {"train_dataset": rows, "cures_stocks_scale": True, **sizes, **plain_step, **options}
    trainer = tiny.build(trainer_class, folder, **options)
    before = tiny.weights(trainer)
    trainer.train()
    return before - tiny.weights(trainer), trainer.state.log_history[0]["loss"]


def doubts(folder):
    return [event for event in faults.events(folder, "loss_scaling") if "confirmed" in event["message"].lower()]


@pytest.mark.contract
@pytest.mark.parametrize(
    "subclass",
    [
        OldMean, MeanIgnoringTheCount, MeanSwallowingKeywords, MeanAfterPassingTheCountOn, DividesByTheCount,
        GivesTheModelTheCount, SuperPlusAMean, DropsTheCount, MasksMoreLabels, OwnBackward, DeclaredMean,
        DividesByTheAccumulation, DividesInAHelper, MeanOfFourTerms, MeanOfFourTermsWithALog,
    ],
)  # fmt: skip
def test_accumulation_does_not_change_the_scale(tmp_path, subclass):
    whole, whole_loss = one_step(subclass, tmp_path / "whole", 4, 1)
    accumulated, accumulated_loss = one_step(subclass, tmp_path / "accumulated", 1, 4)
    assert (accumulated - whole).norm() < 1e-4 * whole.norm()
    assert accumulated_loss == pytest.approx(whole_loss, rel=1e-3)
    assert not doubts(tmp_path / "accumulated")


@pytest.mark.contract
def test_a_mean_on_a_model_without_loss_arguments(tmp_path):
    class Unaware(OldMean):
        def train(self):
            self.model_accepts_loss_kwargs = False
            return super().train()

    (whole, whole_loss), (accumulated, loss) = one_step(Unaware, tmp_path, 4, 1), one_step(Unaware, tmp_path, 1, 4)
    assert (accumulated - whole).norm() < 1e-4 * whole.norm()
    assert loss == pytest.approx(whole_loss, rel=1e-3)


needs_count = pytest.mark.skipif(tiny.TRANSFORMERS < (4, 46), reason="this stack has no token count")


@pytest.mark.contract
@needs_count
def test_a_mean_without_a_token_count(tmp_path):
    class Uncounted(OldMean):
        def get_batch_samples(self, epoch_iterator, num_batches):
            return super().get_batch_samples(epoch_iterator, num_batches)[0], None

    whole, accumulated = one_step(Uncounted, tmp_path, 4, 1)[0], one_step(Uncounted, tmp_path, 1, 4)[0]
    assert (accumulated - whole).norm() < 1e-4 * whole.norm()


@needs_count
def test_stock_multiplies_a_mean_by_the_accumulation_count(tmp_path):
    stock = type("Stock", (trl.SFTTrainer,), {"compute_loss": MeanIgnoringTheCount.compute_loss})
    ratio = one_step(stock, tmp_path, 1, 4)[0].norm() / one_step(stock, tmp_path, 4, 1)[0].norm()
    assert ratio == pytest.approx(4, rel=1e-3)


@needs_count
def test_a_loss_that_is_already_scaled_is_stocks(tmp_path):
    stock = type("Stock", (trl.SFTTrainer,), {"compute_loss": DividesByTheCount.compute_loss})
    assert torch.equal(one_step(DividesByTheCount, tmp_path, 1, 4)[0], one_step(stock, tmp_path, 1, 4)[0])


class CountBecomesANumber(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return summed_loss(model, inputs)[0] / num_items_in_batch.item()


class ScaledPlusAMean(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, dict(inputs), False, num_items_in_batch) + mean_loss(model, inputs)


class OwnBackwardToday(RobustSFTTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.accelerator.backward(loss := mean_loss(model, inputs))
        return loss.detach()


@needs_count
@pytest.mark.parametrize("subclass", [CountBecomesANumber, ScaledPlusAMean, OwnBackwardToday])
def test_doubt_is_said_once(tmp_path, subclass):
    one_step(subclass, tmp_path, 1, 4)
    assert len(doubts(tmp_path)) == 1
    name = "backward_scale_unconfirmed" if subclass is OwnBackwardToday else "loss_scale_unconfirmed"
    assert name in faults.findings(tmp_path)
    one_step(type("Declared", (subclass,), {"loss_is_scaled_for_ga": True}), tmp_path / "declared", 1, 4)
    assert not doubts(tmp_path / "declared")


@pytest.mark.contract
def test_where_stock_scales_its_own_gradient_wrongly_that_is_cured(tmp_path):
    def is_wrong(kind):
        whole, accumulated = (one_step(kind, tmp_path, *sizes)[0].norm() for sizes in ((4, 1), (1, 4)))
        return accumulated / whole != pytest.approx(1, rel=1e-3)

    assert not is_wrong(RobustSFTTrainer)
    assert ("stock_scale_wrong" in faults.cures(tmp_path)) == is_wrong(trl.SFTTrainer)
