"""The engine for DeepSpeed, which steps inside the last backward call and keeps gradients apart from parameters."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from peft import PeftModel
from transformers.integrations.deepspeed import deepspeed_load_checkpoint

from ..compat import versions
from ..compat.adapter import TrainerAdapter
from ..compat.attacher import Attachment, assigned
from ..compat.hooks import Hook, Original, ignore
from ..ranks import Ranks
from .base import Block, Feature, LossNoter, ShardedEngine, Update
from .tensors import innermost
from .universal import UniversalLoad

_ON_DEVICE = (None, "none")


class DeepSpeed(ShardedEngine):
    """The engine for any ZeRO stage. DeepSpeed's own engine object is the trainer's ``model_wrapped``."""

    lacks = frozenset(Feature) - {Feature.PIECES, Feature.ROLLBACK, Feature.RESHARD}
    updates_in_backward = True
    keeps_master_weights = True
    shows_weights = False

    def __init__(self, adapter: TrainerAdapter) -> None:
        super().__init__(adapter)
        stage = self.trainer.accelerator.state.deepspeed_plugin.zero_stage
        self.name = f"zero{stage}"
        self.gradient_is_sharded = stage != 0
        self.configures_schedule = "scheduler" in self.trainer.accelerator.state.deepspeed_plugin.deepspeed_config

    def why_not(self, feature: Feature) -> str | None:
        plugin = self.trainer.accelerator.state.deepspeed_plugin
        if feature is Feature.PIECES and (plugin.zero_stage < 2 or plugin.offload_optimizer_device not in _ON_DEVICE):
            return "DeepSpeed adds up further passes only under ZeRO-2 and ZeRO-3, without optimizer offload"
        has_other_layout = plugin.zero_stage == 0 or plugin.offload_optimizer_device == "nvme"
        if feature is Feature.RESHARD and (has_other_layout or self.adapter.splits_model):
            return feature.value
        return super().why_not(feature)

    @contextlib.contextmanager
    def stepping_with(self, batch_size: int, accumulation: int) -> Iterator[None]:
        """DeepSpeed's config has had the sizes since the trainer was built."""
        plugin = self.trainer.accelerator.state.deepspeed_plugin
        config = plugin.deepspeed_config
        sizes = {
            "train_micro_batch_size_per_gpu": batch_size,
            "gradient_accumulation_steps": accumulation,
            "train_batch_size": batch_size * accumulation * self.trainer.args.world_size,
        }
        before = {name: config[name] for name in sizes if name in config}
        # A train_batch_size in the user's file fits the step, but not the command's sizes on these ranks.
        mismatches = [line for line in plugin.hf_ds_config.mismatches if "ds train_batch_size=" not in line]
        config.update(sizes)
        try:
            with (
                super().stepping_with(batch_size, accumulation),
                assigned(plugin.hf_ds_config, "mismatches", mismatches),
            ):
                yield
        finally:
            config.update(before)

    def resharding(
        self, ranks_of: Callable[[Path], int], scratch: Path, ranks: Ranks, tick: Callable[[], None]
    ) -> Block:
        """A resume, a rollback and the best model all load through DeepSpeed's engine, which ``prepare`` builds."""
        attached = contextlib.ExitStack()

        def load(original: Original, folder: str, /, *args: object, **options: object) -> object:
            if args or (saved_ranks := ranks_of(Path(folder))) == ranks.size:
                return original(folder, *args, **options)
            return UniversalLoad(self.adapter, Path(folder), saved_ranks, scratch, ranks, tick).run(original, **options)

        def prepare(original: Original, /, *args: object, **kwargs: object) -> object:
            prepared = original(*args, **kwargs)
            engine = prepared[0] if isinstance(prepared, tuple) else prepared
            if hasattr(type(engine), Hook.ZERO_LOAD.attribute):
                attached.enter_context(self.adapter.attach(Hook.ZERO_LOAD, load, engine))
            return prepared

        attached.enter_context(self.adapter.attach(Hook.PREPARE, prepare))
        return attached

    def running_pass(self, last: bool) -> Block:
        """To DeepSpeed, the earlier passes are micro-batches in the middle of a step, which it doesn't count."""
        if last:
            return contextlib.nullcontext()
        engine = self.trainer.model_wrapped
        attached = contextlib.ExitStack()
        attached.enter_context(self.adapter.attach(Hook.ZERO_ENGINE_STEP, ignore, engine))
        attached.enter_context(self.adapter.attach(Hook.ZERO_ENDS_STEP, lambda _: False, engine))
        attached.enter_context(self.adapter.attach(Hook.ZERO_SET_ENDS_STEP, lambda call, **_: call(False), engine))
        return attached

    def forget_trial(self) -> None:
        """ZeRO-3 prefetches by the order of the last pass.

        It would then miss a weight that the run's loss reads directly, as trl's does the head, and free it too soon.
        """
        offload = getattr(self.trainer.model_wrapped.optimizer, "parameter_offload", None)
        coordinator = getattr(offload, "param_coordinator", None)  # Older ones keep eval mode's order apart.
        if coordinator is not None and not coordinator.is_invalid_trace():
            self.adapter.invalidate_zero_trace(coordinator)
            self.trainer.model_wrapped.optimizer.empty_partition_cache()

    def roll_back(self, checkpoint: Path, trainable_names: set[str], complete_load: Callable[[], None]) -> None:
        is_whole = not isinstance(self.trainer.model, PeftModel)  # An adapter's checkpoint leaves the base out.
        deepspeed_load_checkpoint(self.trainer.model_wrapped, str(checkpoint), load_module_strict=is_whole)

    @property
    def _offloads(self) -> bool:
        zero = self.trainer.model_wrapped.optimizer
        return bool(getattr(zero, "cpu_offload", False) or getattr(zero, "offload_optimizer", False))

    def backward_divides(self, options: Mapping[str, object] | None = None) -> bool:
        return bool(versions.DEEPSPEED_DIVIDES_LOSS if options is None else options.get("scale_wrt_gas", True))

    def intercept_update(self, decide: Callable[[], Update], note_loss: LossNoter) -> list[Attachment]:
        def backward(original: Original, loss: torch.Tensor, **options: object) -> object:
            steps = self.trainer.args.gradient_accumulation_steps
            note_loss(loss.detach() / (steps if self.backward_divides(options) else 1))
            return original(loss, **options)

        def step(original: Original, /, *args: object, **kwargs: object) -> object:
            if decide() is Update.APPLY:
                return original(*args, **kwargs)
            self._skip(lambda: original(*args, **kwargs))
            return None

        optimizer = self.trainer.model_wrapped.optimizer
        return [self.adapter.attach(Hook.ZERO_STEP, step, optimizer), self.adapter.attach(Hook.BACKWARD, backward)]

    def _skip(self, step: Callable[[], object]) -> None:
        """Let it clear its buffers and update its loss scale, with the optimizers inside it idle."""
        zero = self.trainer.model_wrapped.optimizer
        attach = self.adapter.attach
        if hasattr(zero, "clear_hp_grads"):  # The bf16 optimizer's step asserts that the gradient is sound.
            zero.clear_hp_grads()
            zero.clear_lp_grads()
        elif innermost(zero) is not zero:
            with attach(Hook.ZERO_INNER_STEP, ignore, innermost(zero)), contextlib.ExitStack() as stack:
                if on_device := getattr(zero, "backup_optimizer", None):  # With partial offload.
                    stack.enter_context(attach(Hook.ZERO_INNER_STEP, ignore, on_device))
                if self._offloads:  # DeepSpeed 0.15 marks a bad norm with the integer -1, then fails on its dtype.
                    stack.enter_context(attach(Hook.ZERO_OFFLOADED_NORM, lambda norm, *args: norm(*args) * 1.0, zero))
                step()

    def gradients(self) -> list[torch.Tensor | None]:
        engine = self.trainer.model_wrapped
        zero = engine.optimizer
        if self._offloads:  # The values are on their way to the host or the disk, but their norms stay.
            return [torch.as_tensor(norm).reshape(1).float() for norm in zero.norm_for_param_grads.values()]
        held = [part for parts in getattr(zero, "averaged_gradients", {}).values() for part in parts or ()]
        held = held or list(getattr(zero, "fp32_groups_gradients_flat", ()))
        return [part for part in held or [parameter.grad for parameter in engine.parameters()] if part is not None]

    def squared_grad_norm(self) -> torch.Tensor:
        return super().squared_grad_norm() / (self._loss_scale() or 1) ** 2

    def overflowed_scale(self, bad_parameters: Callable[[], list[str]]) -> float | None:
        return self._loss_scale()

    def _loss_scale(self) -> float | None:
        engine = self.trainer.model_wrapped
        if not engine.fp16_enabled():
            return None
        return float(getattr(engine.optimizer, "loss_scale", None) or engine.optimizer.cur_scale)

    def non_finite_gradients(self, unclipped: Mapping[torch.Tensor, torch.Tensor] | None) -> list[str]:
        return []

    def writers(self) -> list[tuple[Hook, object]]:
        engine = self.trainer.model_wrapped
        return [*super().writers(), (Hook.ZERO_SAVE_SHARD, engine.checkpoint_engine), (Hook.ZERO_SAVE_SCRIPT, engine)]

    @staticmethod
    def unpickling() -> Block:
        if not versions.TORCH_RESTRICTS_UNPICKLING:
            return contextlib.nullcontext()
        from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
        from deepspeed.runtime.zero.config import ZeroStageEnum
        from deepspeed.utils.tensor_fragment import fragment_address

        return torch.serialization.safe_globals([DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address])
