"""The loss-scaling contract: on every stack, an override's own mean counts once per step, not once per micro-batch."""

import dis
import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from transformers import Trainer

from ..compat import tracing, versions
from ..compat.adapter import Batch
from ..compat.hooks import Handler, Hook, Original
from ..compat.overrides import Call, assigned_on, installed_parameters, overrides, parameters
from ..engines.tensors import is_compiled, unwrapped, with_base_model
from ..formats import Part
from ..session import Session
from ..step.audit import Inflation
from ..step.own_state import OwnState
from ..task import OWN_LOSS
from .base import Guard

_DECLARE = "Set loss_is_scaled_for_ga on your trainer class: True if the loss is already scaled, False for a mean."
_COUNT = "num_items_in_batch"
_LOSS_MAKERS_OF_A_MODEL = ("forward", "loss_function", "_loss_function")


@dataclass
class _MicroBatch:
    """What is known while upstream's ``training_step`` asks for one loss."""

    count: torch.Tensor | None
    accumulated: int
    upstream_divides: bool
    share: float  # Of the micro-batch's labels, if this is a piece of it.
    labels: object = None
    labels_version: int = 0
    usage: tracing.Usage = field(default_factory=tracing.Usage)
    asked: bool = False
    rescaled: bool = False
    is_custom: bool = False  # Whether an override made a loss of its own.
    stocks: object = None  # What super().compute_loss returned.
    # A loss shown to the override at the scale of a mean, its version, and stock's value for it.
    shown_as_mean: tuple[torch.Tensor, int, torch.Tensor] | None = None


class LossScaling(Guard):
    """Gives every loss the scale that this stack expects of it, and weighs the pieces of a batch that was cut."""

    name = "loss_scaling"
    serves = ("loss_scaling", "memory", "trim_padding")
    lasting = True
    is_restless = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._count_was_followed = False
        self._loss_function: object = None  # The compute_loss_func of the last loss.
        self._models_code: list[object] | None = None  # What was assigned on the model then.
        self._current: _MicroBatch | None = None
        self.inflation: Inflation | None = None  # What the audit or the first micro-batch has shown of stock's loss.
        self._override_is_scaled: bool | None = None  # Of its latest loss. None if that was stock's.
        self._reads_accumulation: bool | None = None  # None until the attempt's first loss.
        self._overridden = {
            name
            for name in ("compute_loss", "training_step")
            if overrides(self.trainer, name) and not assigned_on(self.trainer, name)
        }

    def inactive_reason(self) -> str | None:
        if self._may_rescale("compute_loss"):
            return None
        return f"rescaling is off, because {OWN_LOSS}. It keeps the scale that its base class gives it"

    def _may_rescale(self, method: str) -> bool:
        """Another trainer's loss is left as it is, unless its scale is declared or stock couldn't call the override."""
        if self.session.task.knows_loss or self.trainer.loss_is_scaled_for_ga is not None:
            return True
        takes = parameters(getattr(type(self.trainer), method))
        takes_count = any(taken.name == _COUNT or taken.kind is taken.VAR_KEYWORD for taken in takes)
        return _COUNT in installed_parameters(self.adapter.base, method) and not takes_count

    def hooks(self) -> dict[Hook, Handler]:
        own_step: dict[Hook, Handler] = {Hook.TRAINING_STEP: self._custom_step}
        return {Hook.COMPUTE_LOSS: self._scaled_loss, **(own_step if "training_step" in self._overridden else {})}

    def on_start(self) -> None:
        self._count_was_followed = False
        self._loss_function = getattr(self.trainer, "compute_loss_func", None)
        self._reads_accumulation = None
        self._models_code = None  # accelerate has yet to wrap the forward.
        self.inflation = None

    def state_dict(self) -> Part:
        # The next attempt may begin with another compute_loss_func, and its first loss shows this anew.
        is_the_functions = self._loss_function is not None and self.inflation is Inflation.WHOLE_LOSS
        return {"inflation": self.inflation.value} if self.inflation and not is_the_functions else {}

    def load_state_dict(self, saved: Part) -> None:
        self.inflation = Inflation(saved["inflation"]) if saved else None

    def trusts_the_model(self) -> bool:
        """Whether upstream leaves it to the model's own loss to divide by the step's count."""
        trainer = self.trainer
        is_ours_to_judge = self.session.options.enabled(self.name) and trainer.loss_is_scaled_for_ga is None
        is_models = getattr(trainer, "compute_loss_func", None) is None and trainer.args.n_gpu <= 1
        return is_ours_to_judge and is_models and not self.upstream_divides(count=torch.ones(()))

    @property
    def found_scaled(self) -> bool | None:
        """Whether the latest loss was divided by the step's count. None if it is as upstream takes it to be."""
        return False if self.inflation is Inflation.WHOLE_LOSS else self._override_is_scaled

    @property
    def _custom(self) -> bool:
        is_own = "compute_loss" in self._overridden
        return is_own and self.session.options.enabled(self.name) and self._may_rescale("compute_loss")

    def step(self, training_step: Callable[[], torch.Tensor], count: torch.Tensor | None, share: float) -> torch.Tensor:
        """Run upstream's ``training_step``, and return what it adds to the step's loss.

        The batch has this ``share`` of its micro-batch's labels, so that the losses of the pieces add up.
        """
        trainer = self.trainer
        accumulation = max(trainer.args.gradient_accumulation_steps, trainer.accelerator.gradient_accumulation_steps)
        is_whole_step = share == 1 and accumulation * self.adapter.counted_ranks == 1
        if is_whole_step and not self._overridden:  # Then stock's loss has only one possible scale.
            return training_step()
        batch = _MicroBatch(count, self.adapter.micro_batches, self.upstream_divides(count), share)
        is_divided_twice = versions.STEP_SCALES_BEFORE_BACKWARD and self.session.engine.backward_divides()
        may_be_off = batch.accumulated > 1 and versions.MEAN_LOSS_NEVER_DIVIDED
        is_off_by_the_count = may_be_off and (count is None) != batch.upstream_divides
        attached = []
        outer = self._current
        try:
            self._current = batch
            # A script's ``del`` took our hook with its own.
            if share != 1 and "compute_loss" not in vars(self.trainer):
                attached.append(self.adapter.attach(Hook.COMPUTE_LOSS, self._scaled_loss))
            if (is_divided_twice or is_off_by_the_count) and self.session.options.enabled(self.name):
                rescale = self._divided_twice if is_divided_twice else self._off_by_count
                attached.append(self.adapter.attach(Hook.BACKWARD, functools.partial(rescale, batch)))
            loss = training_step()
        finally:
            self._current = outer
            for attachment in attached:
                attachment.close()
        if is_off_by_the_count and batch.rescaled:
            return loss * batch.accumulated if count is None else loss / batch.accumulated
        return loss

    def _stocks_fault(self) -> str:
        version = versions.installed("transformers")
        return f"transformers {version} scales this set-up's gradient wrongly, by the accumulation count."

    def _divided_twice(self, batch: _MicroBatch, backward: Original, loss: torch.Tensor, **options: object) -> object:
        """For the releases in which both ``training_step`` and ``backward`` divide."""
        if batch.is_custom or self.findings.cure("stock_scale_wrong", self._stocks_fault()):
            loss = loss * self.trainer.accelerator.gradient_accumulation_steps
        return backward(loss, **options)

    def _off_by_count(self, batch: _MicroBatch, backward: Original, loss: torch.Tensor, **options: object) -> object:
        """For the releases that never divide a mean, and let DeepSpeed divide a loss that is already scaled."""
        trainer = self.trainer
        is_scaled = getattr(trainer, "model_accepts_loss_kwargs", False) or getattr(trainer, "compute_loss_func", None)
        if batch.rescaled or trainer.loss_is_scaled_for_ga is not None or (batch.count is not None and not is_scaled):
            return backward(loss, **options)
        if batch.is_custom:  # It may or may not hold stock's loss.
            self.findings.add("stock_scale_wrong", f"{self._stocks_fault()} Upgrade transformers.", certain=False)
        elif self.findings.cure("stock_scale_wrong", self._stocks_fault()):
            loss = loss / batch.accumulated if batch.count is None else loss * batch.accumulated
        return backward(loss, **options)

    def upstream_divides(self, count: torch.Tensor | None) -> bool:
        """Whether upstream will divide what ``compute_loss`` returns by the accumulation count."""
        trainer = self.trainer
        if self.session.engine.backward_divides() and not versions.STEP_SCALES_BEFORE_BACKWARD:
            return True
        if versions.MEAN_LOSS_NEVER_DIVIDED:
            return False
        if hasattr(Trainer, "loss_is_scaled_for_ga") and trainer.loss_is_scaled_for_ga is not None:
            return not trainer.loss_is_scaled_for_ga
        if getattr(trainer, "compute_loss_func", None) is not None:
            return False
        accepts = getattr(trainer, "model_accepts_loss_kwargs", False)
        return not accepts or (count is None and not versions.MISSING_COUNT_IGNORED)

    def _scaled_loss(self, compute_loss: Original, /, *args: object, **kwargs: object) -> object:
        batch = self._current
        if batch is None or batch.asked or (not self._custom and batch.share == 1):
            return compute_loss(*args, **kwargs)
        call = Call("compute_loss", args, kwargs)
        batch.asked = True
        self._override_is_scaled = None
        inputs = call.get("inputs")
        batch.labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        batch.labels_version = getattr(batch.labels, "_version", 0)
        if batch.count is not None:
            call = call.changed("num_items_in_batch", tracing.trace(batch.count, batch.usage))
        loss = call.to(compute_loss)
        if batch.shown_as_mean and loss is batch.shown_as_mean[0] and loss._version == batch.shown_as_mean[1]:
            return batch.shown_as_mean[2]  # The override only looked, so stock's value stands, bit for bit.
        scaled = self._is_scaled(loss, batch)
        batch.is_custom = self._custom and loss is not batch.stocks
        self._override_is_scaled = scaled if batch.is_custom else None
        loss = tracing.plain(loss)
        is_divided = self._is_divided_by_accumulation(loss)
        if not scaled and batch.share != 1:
            loss = loss * batch.share
        scaled = scaled or is_divided
        if not self._custom or batch.accumulated == 1 or scaled != batch.upstream_divides:
            return loss
        batch.rescaled = True
        what = "is already scaled for accumulation" if scaled else "is a mean over one micro-batch"
        self.events.once(
            "loss_scaling",
            f"The loss from {type(self.trainer).__name__}.compute_loss {what}. It is rescaled, because this stack "
            f"would make it {batch.accumulated} times too {'small' if scaled else 'large'}. If your code divides by "
            f"the accumulation count itself: {_DECLARE}",
        )
        return loss * batch.accumulated if scaled else loss / batch.accumulated

    def _is_divided_by_accumulation(self, loss: object) -> bool:
        """Whether the override reads the accumulation count, and its last operation divides by that number.

        Either alone proves nothing: the count may be read for a log, and a mean of two terms is divided by 2.
        """
        trainer = self.trainer
        if self._reads_accumulation is None:
            self._reads_accumulation = _reads_accumulation(trainer)
        if trainer.loss_is_scaled_for_ga is not None or not self._reads_accumulation:
            return False
        operation = getattr(loss, "grad_fn", None)
        divisor = getattr(operation, "_saved_other", None) if "DivBackward" in type(operation).__name__ else None
        counts = (trainer.args.gradient_accumulation_steps, self.adapter.micro_batches)
        return divisor is not None and divisor.is_cpu and float(divisor) in counts

    def _is_scaled(self, loss: object, batch: _MicroBatch) -> bool:
        declared = self.trainer.loss_is_scaled_for_ga
        if declared is not None:
            return bool(declared)
        traced = tracing.is_traced(loss)
        if batch.accumulated > 1 and (batch.usage.mixed if traced else batch.usage.used):
            reason = "adds a term that num_items_in_batch doesn't scale" if traced else "reads num_items_in_batch"
            self.findings.add(
                "loss_scale_unconfirmed",
                f"{type(self.trainer).__name__}.compute_loss {reason}, so its scale can't be confirmed. It is taken "
                f"as already scaled. A mean in it would count {batch.accumulated} TIMES OVER. {_DECLARE}",
            )
        return traced or batch.usage.used

    def upstream_loss(self, compute: Original, inputs: Batch, count: torch.Tensor | None) -> Any:
        """What ``super().compute_loss`` returns: scaled for the step if it was given the count, else like a mean."""
        batch = self._current
        if batch:
            self._judge_anew_if_changed()
        is_watched = self.inflation or not self._count_was_followed
        if batch and is_watched and batch.accumulated * self.adapter.counted_ranks > 1 and not batch.upstream_divides:
            compute = functools.partial(self._counted_once, compute, inputs, batch.accumulated)
        if batch is None or not batch.asked:
            return compute(tracing.plain(count))
        share = batch.share
        shows_mean = count is None and self._count_still_fits(batch, inputs)
        count = batch.count if shows_mean else tracing.plain(count)
        usage = tracing.Usage()
        result = compute(count if share == 1 else tracing.trace(count, usage))
        loss = tracing.plain(result[0] if isinstance(result, tuple) else result)
        if count is None or batch.upstream_divides or self.trainer.loss_is_scaled_for_ga is False:
            loss = loss / share if usage.used and share else loss
        else:
            part = loss if share == 1 or usage.used else loss * share
            if shows_mean:
                loss = part * (batch.accumulated / (share or 1))
                batch.shown_as_mean = (loss, loss._version, part)
            else:
                loss = tracing.trace(part, batch.usage)
                batch.stocks = loss
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    def _judge_anew_if_changed(self) -> None:
        """A callback may put in another loss at any step, to which the verdict on the last one doesn't apply."""
        models = with_base_model(unwrapped(self.trainer.model))
        code = [vars(one).get(slot) for one in models for slot in _LOSS_MAKERS_OF_A_MODEL]
        function = getattr(self.trainer, "compute_loss_func", None)
        if function != self._loss_function or self._models_code not in (None, code):
            self._count_was_followed = False
            self.findings.reopen("inflated_loss")
            if self.inflation is Inflation.WHOLE_LOSS:
                self.inflation = None
        self._loss_function = function
        self._models_code = code

    def _counted_once(self, compute: Original, inputs: Batch, accumulated: int, count: torch.Tensor | None) -> Any:
        """Upstream trusts a model that takes ``**kwargs``, and any ``compute_loss_func``, to divide by the count."""
        if (
            count is None
            or self.trainer.loss_is_scaled_for_ga is not None
            or not self.session.options.enabled(self.name)
        ):
            return compute(count)
        ranks = self.adapter.counted_ranks  # Upstream multiplies by them, as the gradients will be averaged.
        if self.inflation is Inflation.TERM:
            message = (
                "A term of the model's loss, such as a router's, ignores num_items_in_batch, so accumulation and "
                f"several ranks make it count {accumulated * ranks} times."
            )
            if not self.findings.cure("inflated_loss", message):
                return compute(count)
            # As a step of its own the batch has every term in proportion. It then counts by its share of the labels.
            labels = cast(torch.Tensor, self.session.task.count_labels(inputs)).to(count.device)
            with self.adapter.as_a_lone_step():
                return _with_loss(compute(labels.clamp(min=1)), lambda loss: loss * (labels * ranks) / count)
        result = compute(count) if self.inflation else self._following_count(compute, count)
        if self.inflation and self.findings.cure("inflated_loss", self._ignores_count(accumulated * ranks)):
            return _with_loss(result, lambda loss: loss / (accumulated * ranks))
        return result

    def _following_count(self, compute: Original, count: torch.Tensor) -> Any:
        """Finds out on the first micro-batch whether anything is divided by the count."""
        trainer = self.trainer
        self._count_was_followed = True
        # A compiled model would compile another graph, and DataParallel hands each replica a plain copy of the count.
        if is_compiled(trainer.model_wrapped) or is_compiled(trainer.model) or trainer.args.n_gpu > 1:
            where = "under DataParallel" if trainer.args.n_gpu > 1 else "in a compiled model"
            message = f"Whether the loss is divided by num_items_in_batch is not checked {where}."
            self.events.once("loss_scaling", message, logging.INFO)
            return compute(count)
        usage = count.usage if tracing.is_traced(count) else tracing.Usage()  # type: ignore[attr-defined]
        result = compute(tracing.trace(count, usage))
        if not usage.used:
            self.inflation = Inflation.WHOLE_LOSS
        return _with_loss(result, tracing.plain)

    def _ignores_count(self, factor: int) -> str:
        source = "the model" if getattr(self.trainer, "compute_loss_func", None) is None else "compute_loss_func"
        return (
            f"The loss from {source} ignores num_items_in_batch, so accumulation and several ranks inflate it and its "
            f"gradient about {factor} times. If it is scaled in another way, set loss_is_scaled_for_ga = True on your "
            "trainer."
        )

    def _count_still_fits(self, batch: _MicroBatch, inputs: Batch) -> bool:
        """Whether the step's token count still describes a loss that an override asked for without it."""
        trainer = self.trainer
        labels = inputs.get("labels")
        same_labels = labels is batch.labels and getattr(labels, "_version", 0) == batch.labels_version
        honoured = getattr(trainer, "model_accepts_loss_kwargs", False) and trainer.label_smoother is None
        undeclared = trainer.loss_is_scaled_for_ga is None
        return batch.count is not None and same_labels and honoured and undeclared and not batch.upstream_divides

    def _custom_step(self, training_step: Original, /, *args: object, **kwargs: object) -> object:
        with self.adapter.attach(Hook.BACKWARD, self._own_backward):
            return training_step(*args, **kwargs)

    def _own_backward(self, backward: Original, loss: torch.Tensor, **options: object) -> object:
        """In 2024 ``accelerator.backward`` divided by the accumulation count. Today its caller has to."""
        trainer = self.trainer
        steps = trainer.args.gradient_accumulation_steps
        declared = trainer.loss_is_scaled_for_ga
        is_on = self.session.options.enabled(self.name) and self._may_rescale("training_step")
        if self._current is not None or steps == 1 or not is_on:
            return backward(loss, **options)
        name = f"{type(trainer).__name__}.training_step"
        takes = parameters(type(trainer).training_step)[1:]
        from_2024 = len(takes) == 2 and all(taken.kind is taken.POSITIONAL_OR_KEYWORD for taken in takes)
        divides = self.session.engine.backward_divides(options)
        if declared is None and not from_2024:
            self.findings.add(
                "backward_scale_unconfirmed",
                f"{name} calls backward itself, so the scale of its gradient CAN'T BE CONFIRMED: on this stack "
                f"accelerator.backward {'divides' if divides else 'does not divide'} by {steps}. {_DECLARE}",
            )
        elif bool(declared) == divides:
            loss = loss * steps if declared else loss / steps
            self.events.once(
                "loss_scaling",
                f"{name} calls backward itself, with {'a scaled loss' if declared else 'a mean'}. That is "
                f"{'multiplied' if declared else 'divided'} by {steps} to suit this stack. If that's wrong: {_DECLARE}",
            )
        return backward(loss, **options)


def _reads_accumulation(trainer: Trainer) -> bool:
    """Whether the override names the accumulation count, or a helper of it divides by that outright."""
    methods = [inspect.unwrap(method) for method in overrides(trainer, "compute_loss")]
    names = [name for method in methods for name in getattr(getattr(method, "__code__", None), "co_names", ())]
    for helper in OwnState(trainer, methods).functions:
        for operand, operator in itertools.pairwise(dis.get_instructions(helper)):
            if "TRUE_DIVIDE" in operator.opname or operator.argrepr in ("/", "/="):
                names.append(operand.argrepr)
    return any("accumulation_steps" in name for name in names)


def _with_loss(result: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """What ``compute_loss`` returned, a loss or a loss and the outputs, with the loss changed."""
    return (change(result[0]), *result[1:]) if isinstance(result, tuple) else change(result)
