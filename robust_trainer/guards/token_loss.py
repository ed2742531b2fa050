"""The guard that adds ``eval_token_loss``: the mean over all labels, where ``eval_loss`` is a mean of batch means."""

import logging
from dataclasses import dataclass, field

import torch
from transformers.trainer_utils import default_compute_objective

from ..compat.adapter import Batch
from ..compat.evaluation_scale import EvaluationScale
from ..compat.hooks import Handler, Hook, Original
from ..compat.overrides import overrides
from ..step.pieces import is_joined
from .base import Guard
from .evaluation import Prediction

_NAME = "token_loss"


@dataclass
class _Tally:
    """What this rank has seen of one evaluation."""

    batches: list[torch.Tensor] = field(default_factory=list)  # The summed loss and the number of labels of each.
    has_repeats: bool = False  # Whether a batch held rows of its own beside rows that only fill it up.


class TokenLoss(Guard):
    """Weighs each batch's loss by its labels, so that the result doesn't depend on the batch size."""

    name = "steps"
    lasting = True

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.EVALUATION_LOOP: self._evaluation}

    @property
    def _chooses_the_best(self) -> bool:
        return (self.trainer.args.metric_for_best_model or "").endswith(_NAME)

    def _why_left_out(self) -> str | None:
        trainer = self.trainer
        task = self.session.task
        is_own = overrides(trainer, "prediction_step") or task.model_has_own_loss(trainer)
        if is_own and not trainer.loss_is_token_mean:
            return (
                "the loss is custom (set loss_is_token_mean = True on your trainer class if it is a mean over labels)"
            )
        if trainer.args.n_gpu > 1 or self.adapter.splits_model:
            return "several devices work on one batch"
        is_searching = trainer.hp_search_backend is not None
        if is_searching and trainer.compute_objective is default_compute_objective and not self._chooses_the_best:
            return "the search would add it to its objective"
        return task.why_not_summed(trainer)

    def before_train(self) -> None:
        trainer = self.trainer
        if self._chooses_the_best and (why := self._why_left_out()):
            message = f"metric_for_best_model names eval_{_NAME}, which is left out because {why}. Use eval_loss."
            may_be_users = trainer.compute_metrics or overrides(trainer, "evaluate", "evaluation_loop")
            self.findings.add("best_metric", message, certain=not may_be_users)
            self.findings.enforce(self.session.ranks)

    def _evaluation(self, evaluation_loop: Original, /, *args: object, **kwargs: object) -> object:
        if self._why_left_out():
            return evaluation_loop(*args, **kwargs)
        tally = _Tally()

        def predict(step: Original, model: torch.nn.Module, inputs: Batch, *rest: object, **named: object) -> object:
            # Before the step, which may take the labels out.
            labels = self.session.task.count_labels(inputs)
            own_labels = self._without_repeats(inputs, labels, tally)
            scale = EvaluationScale(self.adapter)
            with scale.watching(model):
                prediction: Prediction = step(model, inputs, *rest, **named)
            if torch.is_tensor(loss := prediction[0]) and labels is not None and own_labels is not None:
                mean = scale.mean_of(loss.detach().float().mean(), labels.to(loss.device))
                weight = own_labels.to(mean)
                tally.batches.append(torch.stack([torch.where(weight > 0, mean * weight, weight), weight]))
            return prediction

        with self.adapter.attach(Hook.PREDICTION_STEP, predict):
            output = evaluation_loop(*args, **kwargs)
        prefix = kwargs.get("metric_key_prefix", "eval")
        if f"{prefix}_loss" in (output.metrics or {}) and (mean := self._mean(tally)) is not None:
            output.metrics.setdefault(f"{prefix}_{_NAME}", mean)
        return output

    def _without_repeats(self, inputs: Batch, labels: torch.Tensor | None, tally: _Tally) -> torch.Tensor | None:
        """The number of labels, without those of the rows that are repeated to give each rank a full last batch."""
        args = self.trainer.args
        progress = self.trainer.accelerator.gradient_state
        is_filled_up = progress.end_of_dataloader and progress.remainder > 0 and not args.dataloader_drop_last
        if labels is None or args.world_size == 1 or not is_filled_up:
            return labels
        rows = args.per_device_eval_batch_size if is_joined(inputs) else len(inputs["labels"])
        own_rows = max(progress.remainder - args.process_index * rows, 0)
        if own_rows >= rows:
            return labels
        tally.has_repeats = own_rows > 0
        return self.session.task.count_labels({"labels": inputs["labels"][:own_rows]})

    def _mean(self, tally: _Tally) -> float | None:
        """Collective. The mean over the labels of all ranks, if there are any."""
        args = self.trainer.args
        sums = torch.stack(tally.batches).cpu().double().sum(0).tolist() if tally.batches else [0.0, 0.0]
        totals = torch.tensor([[*sums, tally.has_repeats]], dtype=torch.float64)
        if args.world_size > 1:
            totals = self.trainer.accelerator.gather(totals.to(args.device, torch.float32)).cpu().double()
        loss, labels, repeats = totals.sum(0).tolist()
        if repeats:
            message = (
                f"Rows are repeated to fill one rank's last evaluation batch, and shift that batch's part in "
                f"eval_{_NAME}. It is exact if per_device_eval_batch_size divides the number of rows."
            )
            self.events.once("token_loss", message, logging.INFO)
        return loss / labels if labels else None
