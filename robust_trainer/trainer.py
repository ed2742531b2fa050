"""``RobustSFTTrainer``: the overrides, and the wiring of the guards around them."""

import contextlib
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from trl import SFTTrainer

from . import preflight
from .checkpoints.export import export
from .checkpoints.folder import RunFolder
from .checkpoints.weights import Inventory
from .compat import constructor, engines, overrides, seams, token_counts, versions
from .compat.loss_scaling import LossScaling
from .guards.evaluation import Evaluation
from .guards.trackers import Trackers
from .guards.values import Values
from .options import Options
from .preflight.verdict import announce
from .ranks import Ranks
from .record.events import Events
from .record.log_file import LogFile
from .run import Run


class RobustSFTTrainer(SFTTrainer):
    """trl's ``SFTTrainer``, guarded. It takes the same arguments, in any supported version's spelling.

    A healthy run gives stock's weights bit for bit. Subclasses may override with any supported version's signatures.
    """

    #: Whether your ``compute_loss`` is already scaled for gradient accumulation. ``None`` finds out.
    loss_is_scaled_for_ga: bool | None = None
    #: Set to ``True`` if your own loss is a mean over label tokens, so that batches may be cut into pieces.
    loss_is_token_mean: bool = False

    callback_handler: Any = seams.Watched("_handler_replaced")
    state: Any = seams.Watched("_state_replaced")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        call = constructor.translate(args, kwargs)
        options = self._options = Options.of(call.config)
        self._events = Events()
        self._events.speaks = call.config.should_save
        writes_log = call.config.should_save and options.enabled("log_file")
        self._log_file = LogFile(Path(call.config.output_dir), self._events, writes_log)
        self._trackers = Trackers(self._events, options.run_metadata)
        self._values = Values(self, self._events) if options.enabled("values") else None
        self._overrides = overrides.Overrides(self)
        self._scaling = LossScaling(self, self._events, options.enabled("loss_scaling"))
        self._source = preflight.Source(*call.source, call.settings)
        self._inventory: Inventory | None = None
        Evaluation(self, options, self._events)
        with contextlib.ExitStack() as stack:
            stack.enter_context(constructor.adapted(self, call))
            if options.enabled("signals") and getattr(call.config, "enable_jit_checkpoint", False):
                stack.enter_context(seams.assigned(call.config, "enable_jit_checkpoint", False))  # We take over.
            super().__init__(**call.kwargs)
        if newer := versions.newer_than_tested():
            message = f"{', '.join(newer)} is newer than this release was tested with. Report anything amiss."
            self._events.once("untested_stack", message)
        for name in overrides.never_called(self):
            message = f"{type(self).__name__}.{name} is never called by this transformers and trl. Move its work."
            self._events.once("unused_override", message)

    @property
    def processing_class(self) -> Any:
        """The tokenizer or processor, under today's name."""
        return vars(self).get("_processing_class")

    @processing_class.setter
    def processing_class(self, value: Any) -> None:
        self._processing_class = value

    #: The same object, under 2024's name.
    tokenizer = processing_class

    def train(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Train. ``resume_from_checkpoint=True`` is always right: it starts afresh when there is nothing to resume.

        SIGTERM and SIGUSR1 raise ``SystemExit``, and Ctrl-C ``KeyboardInterrupt``, once the step is saved.
        """
        upstream = functools.partial(super().train, trial=trial, ignore_keys_for_eval=ignore_keys_for_eval, **kwargs)
        return Run(self, trial, ignore_keys_for_eval).train(upstream, resume_from_checkpoint)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Stock's loss. Without ``num_items_in_batch`` it has the scale of a mean over this batch."""
        upstream = functools.partial(self._overrides.upstream, "compute_loss", super().compute_loss)

        def compute(count: Any) -> Any:
            with token_counts.counted_on_device(model, inputs, self.accelerator.device):
                return upstream(model=model, inputs=inputs, return_outputs=return_outputs, num_items_in_batch=count)

        return self._scaling.upstream_loss(compute, inputs, num_items_in_batch)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """The forward and backward pass over one micro-batch."""
        count = self._overrides.given("training_step", "num_items_in_batch", num_items_in_batch)
        return self._train_on(model, inputs, count.to(self.accelerator.device) if torch.is_tensor(count) else count)

    def _train_on(self, model: Any, inputs: Any, count: Any) -> torch.Tensor:
        upstream = functools.partial(self._overrides.upstream, "training_step", super().training_step)
        return self._scaling.step(lambda: upstream(model=model, inputs=inputs, num_items_in_batch=count), count)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any = None) -> Any:
        """The micro-batches of one step, and their number of labels."""
        upstream = getattr(super(), "get_batch_samples", None)
        if upstream is None:
            return [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)], None
        values = {"epoch_iterator": epoch_iterator, "num_batches": num_batches, "device": device or self.args.device}
        return self._overrides.upstream("get_batch_samples", upstream, **values)

    def create_optimizer(self, model: Any = None) -> Any:
        """Stock's optimizer. Its state is kept matched to the parameters at every step."""
        return self._overrides.upstream("create_optimizer", super().create_optimizer, model=model)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Log any values. They become plain JSON, and a row of ``trainer_log.jsonl``."""
        self._overrides.upstream("log", super().log, logs=logs, start_time=start_time)

    def _maybe_log_save_evaluate(
        self,
        tr_loss: torch.Tensor,
        grad_norm: Any,
        model: Any,
        trial: Any,
        epoch: Any,
        ignore_keys_for_eval: Any,
        start_time: float | None = None,
        learning_rate: float | None = None,
    ) -> None:
        self._overrides.upstream(
            "_maybe_log_save_evaluate",
            super()._maybe_log_save_evaluate,
            tr_loss=tr_loss,
            grad_norm=grad_norm,
            model=model,
            trial=trial,
            epoch=epoch,
            ignore_keys_for_eval=ignore_keys_for_eval,
            start_time=start_time,
            learning_rate=learning_rate,
        )

    def _save_checkpoint(self, model: Any, trial: Any, metrics: Any = None) -> None:
        if self._values:
            self._values.clean_state()
        self._write_checkpoint(model, trial, metrics)

    def _write_checkpoint(self, model: Any, trial: Any, metrics: Any) -> None:
        self._overrides.upstream(
            "_save_checkpoint", super()._save_checkpoint, model=model, trial=trial, metrics=metrics
        )

    def _save(self, output_dir: Any = None, state_dict: Any = None) -> None:
        save = functools.partial(super()._save, state_dict=state_dict)
        target = Path(self.args.output_dir if output_dir is None else output_dir)
        if not self._options.enabled("checkpoints") or target.parent == RunFolder(self._log_file.run_dir).staging:
            return save(output_dir)
        self._take_inventory()
        export(self, save, target, state_dict, self._inventory)

    def end(self) -> None:
        """Release the trackers and the process group, as transformers 5's ``Trainer.end`` does."""
        getattr(super(), "end", self.accelerator.end_training)()

    def _take_inventory(self) -> None:
        if not engines.is_flattened(self.model):
            self._inventory = Inventory(engines.uncompiled(self.model))

    def _preflight(self, ranks: Ranks | None = None, quiet: bool = False) -> None:
        findings = preflight.examine(self, self._source)
        announce(findings, ranks or Ranks(self.args), self._events, logging.DEBUG if quiet else logging.INFO)

    def _state_replaced(self, state: Any) -> None:
        """A seam: upstream replaces its state just before it works out where to resume."""

    def _handler_replaced(self, handler: Any) -> None:
        seams.wrap(handler, "on_log", self._on_log)
        seams.wrap(handler, "on_evaluate", self._on_evaluate)
        if self._options.enabled("trackers"):
            seams.wrap(handler, "call_event", functools.partial(self._trackers.dispatch, handler))

    def _on_log(self, on_log: Callable[..., Any], args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> Any:
        if self._values:
            self._values.clean(logs)
            self._values.clean_state()
        self._log_file.write(state.global_step, state.max_steps, logs)
        return on_log(args, state, control, logs, **kwargs)

    def _on_evaluate(
        self, call: Callable[..., Any], args: Any, state: Any, control: Any, metrics: Any, **kw: Any
    ) -> Any:
        self._overrides.stand_ins["metrics"] = metrics
        return call(args, state, control, metrics, **kw)
