"""Reads and sets the private names of upstream's trainer and of the objects that it holds, for all other code."""

import contextlib
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import torch
from transformers import Trainer

from ..formats import Part
from . import versions
from .attacher import Attacher, assigned
from .hooks import Hook, Original
from .overrides import installed_call, overrides

Batch = Any  # Whatever the collator returns; usually a mapping of tensors.

_STATE_COUNTERS = ("total_flos", "num_input_tokens_seen", "best_metric", "best_global_step")
_TRAINER_COUNTERS = ("current_flos", "_globalstep_last_logged")


class TrainerAdapter(Attacher):
    """Gives the guards one interface to a trainer of any supported version.

    Calls go through the instance, and so through the user's overrides and our hooks.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        # What trl's compute_loss adds to its metrics, once a trial has shown that.
        self.logged_names: tuple[str, ...] = ()

    def run_dir(self, trial: object) -> Path:
        return Path(self.trainer._get_output_dir(trial))

    def call(self, hook: Hook, **values: object) -> None:
        """Call an overridable method as upstream's loop would, with those of the values that it passes."""
        values = {"model": self.trainer.model_wrapped, **values}
        installed_call(self.base, hook.attribute, values).to(getattr(self.trainer, hook.attribute))

    def invalidate_zero_trace(self, coordinator: Any) -> None:
        """Have ZeRO-3 record the order of the modules anew."""
        coordinator._invalidate_trace()

    def push(self, checkpoint: Path) -> None:
        self.trainer._push_from_checkpoint(str(checkpoint))

    def background_uploads(self) -> list[object]:
        """The futures of the pushes that upstream has begun in mid-run."""
        return list(getattr(getattr(self.trainer, "push_in_progress", None), "jobs", ()))

    def load_weights(self, checkpoint: Path) -> None:
        self.trainer._load_from_checkpoint(str(checkpoint))

    def load_optimizer(self, checkpoint: Path) -> None:
        self.trainer._load_optimizer_and_scheduler(str(checkpoint))

    def loadable_device(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the device is one that ``torch.load`` can map an optimizer to, which a CPU rank's ``cpu:0`` isn't."""
        args = self.trainer.args
        if args.device.type != "cpu" or args.device.index is None:
            return contextlib.nullcontext()
        cache = Hook.OLD_DEVICE if Hook.OLD_DEVICE.attribute in vars(args) else Hook.DEVICE
        return self.assign(cache, torch.device("cpu"))

    def keep_batch_size(self) -> None:
        """Keeps the config's batch size on a resume. Old stacks silently take the checkpoint's."""
        self.trainer._train_batch_size = self.trainer.args.train_batch_size

    @contextlib.contextmanager
    def batches_of(self, batch_size: int, accumulation: int) -> Iterator[None]:
        """Inside, the trainer and its config have these sizes."""
        args = self.trainer.args
        with (
            assigned(args, "per_device_train_batch_size", batch_size),
            assigned(args, "gradient_accumulation_steps", accumulation),
            assigned(self.trainer, "_train_batch_size", batch_size),
        ):
            yield

    @property
    def accelerator_accumulates(self) -> bool:
        """Whether the accelerator has to know the accumulation. Later stacks count and divide by themselves."""
        is_told = self.trainer.accelerator.gradient_accumulation_steps > 1 or not self.require(Hook.WINDOW)
        return is_told and not versions.STEP_SCALES_BEFORE_BACKWARD

    def start_counting_steps(self) -> None:
        """Makes ``global_step`` a plain number again after a resume, once upstream has found its place."""
        state = self.trainer.state
        state.global_step = int(state.global_step)
        state.train_batch_size = self.trainer._train_batch_size
        if hasattr(self.trainer, "_initial_global_step"):
            self.trainer._initial_global_step = state.global_step

    @property
    def steps_since_log(self) -> int:
        return self.trainer.state.global_step - self.trainer._globalstep_last_logged

    def counters(self) -> tuple[Part, Part]:
        """The counters of the state, and those of the trainer."""
        state = self.trainer.state
        found = {name: getattr(state, name) for name in _STATE_COUNTERS if hasattr(state, name)}
        return found, {name: getattr(self.trainer, name) for name in _TRAINER_COUNTERS}

    def restore_counters(self, of_state: Part, of_trainer: Part) -> None:
        for owner, values in ((self.trainer.state, of_state), (self.trainer, of_trainer)):
            for name, value in values.items():
                if hasattr(owner, name):
                    setattr(owner, name, value)

    def running_metrics(self, mode: str = "train") -> Part:
        """What trl has collected since it last logged."""
        lists = self._metric_lists(mode)
        tokens = getattr(self.trainer, "_total_train_tokens", 0)
        return {"lists": {name: list(values) for name, values in lists.items()}, "tokens": tokens}

    def restore_running_metrics(self, saved: Part, mode: str = "train") -> None:
        if hasattr(self.trainer, "_total_train_tokens"):
            self.trainer._total_train_tokens = saved["tokens"]
        self._metric_lists(mode).clear()
        self._metric_lists(mode).update({name: list(values) for name, values in saved["lists"].items()})

    def _metric_lists(self, mode: str) -> dict[str, list[float]]:
        """trl's lists of metrics, by name. A team's attribute of the same name may hold anything else."""
        stored = getattr(self.trainer, "_stored_metrics", None)  # That of DPO and KTO before trl 1.
        if isinstance(stored, defaultdict) and stored.default_factory and isinstance(stored.default_factory(), dict):
            lists = stored[mode]
        else:
            metrics = getattr(self.trainer, "_metrics", None)
            # trl 0.15 keeps training's and evaluation's together.
            lists = metrics.get(mode, metrics) if isinstance(metrics, dict) else None
        is_lists = isinstance(lists, dict) and all(isinstance(values, list) for values in lists.values())
        return lists if is_lists else {}

    def forget_unscaling(self) -> None:
        """Makes the fp16 scaler forget having unscaled a gradient, which is now thrown away."""
        if self.trainer.accelerator.scaler is not None:
            self.trainer.accelerator.scaler._per_optimizer_states.clear()
            self.trainer.optimizer._is_overflow = False

    def evaluation_workers(self) -> list[str]:
        """The keys of the evaluation loaders whose persistent workers are running."""
        loaders = getattr(self.trainer, "_eval_dataloaders", {}).items()
        return [
            key
            for key, loader in loaders
            if getattr(getattr(loader, "base_dataloader", loader), "_iterator", None) is not None
        ]

    def start_evaluation_workers(self, keys: list[str]) -> None:
        sets = self.trainer.eval_dataset
        if not self.trainer.args.dataloader_persistent_workers or sets is None:
            return
        known_keys = sets if isinstance(sets, dict) else ("eval",)
        for key in keys:
            if key in known_keys:
                loader = self.trainer.get_eval_dataloader(key if isinstance(sets, dict) else None)
                iter(getattr(loader, "base_dataloader", loader))

    def callbacks_not_reached(self, error: BaseException) -> list[object]:
        """The callbacks after the one that raised, as the frame of upstream's dispatch shows it; or else all."""
        callbacks = self.trainer.callback_handler.callbacks
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name == "call_event"]
        raiser = frames[0].f_locals.get("callback") if frames else None
        return callbacks[next((place + 1 for place, callback in enumerate(callbacks) if callback is raiser), 0) :]

    @property
    def batch_size(self) -> int:
        """The training batch size, as ``auto_find_batch_size`` has left it."""
        return self.trainer._train_batch_size

    def end_workers(self, loader: Any) -> None:
        """Ends a loader's persistent workers. Left to the cycle collector, each would hold it up for five seconds."""
        loader = getattr(loader, "base_dataloader", loader)
        if getattr(loader, "_iterator", None) is not None:
            loader._iterator._shutdown_workers()
            loader._iterator = None

    @property
    def makes_schedule(self) -> bool:
        return self.trainer.lr_scheduler is None or bool(getattr(self.trainer, "_created_lr_scheduler", False))

    def without_unused_columns(self, dataset: Any = None) -> tuple[Any, Original]:
        """A dataset, by default the training set, and the collator, as the loader would get them."""
        dataset = self.trainer.train_dataset if dataset is None else dataset
        collator = self.trainer.data_collator
        if isinstance(dataset, datasets.Dataset):
            return self.trainer._remove_unused_columns(dataset, description="training"), collator
        return dataset, self.trainer._get_collator_with_removed_columns(collator, description="training")

    def columns_in_use(self, names: list[str]) -> list[str]:
        """Those of the training set's columns that reach the collator, as far as can be told."""
        trainer = self.trainer
        makes_own_loader = overrides(trainer, "get_train_dataloader", "_get_dataloader", "_remove_unused_columns")
        if not trainer.args.remove_unused_columns or trainer.model is None or makes_own_loader:
            return names
        with assigned(trainer, "_signature_columns", trainer._signature_columns):
            trainer._set_signature_columns_if_needed()
            return [name for name in names if name in trainer._signature_columns] or names

    def keep_columns(self, names: Iterable[str]) -> list[str]:
        """Has upstream take these columns for used ones. Returns those that it would have removed."""
        self.trainer._set_signature_columns_if_needed()
        added = [name for name in names if name not in self.trainer._signature_columns]
        self.trainer._signature_columns = [*self.trainer._signature_columns, *added]
        return added

    @property
    def splits_model(self) -> bool:
        """Whether several ranks work on the same rows, as under tensor or context parallelism."""
        config = getattr(self.trainer.accelerator, "parallelism_config", None)
        is_split = getattr(config, "non_data_parallel_size", 1) > 1
        return is_split or getattr(self.trainer, "is_distributed_loading_by_transformers", False)

    @property
    def micro_batches(self) -> int:
        """In the present step. An epoch's last may have fewer."""
        current = getattr(self.trainer, "current_gradient_accumulation_steps", None)
        return current or self.trainer.args.gradient_accumulation_steps

    @property
    def counts_short_steps(self) -> bool:
        """Whether upstream divides a mean by the micro-batches that its step has, and not by a full step's."""
        return hasattr(self.trainer, "current_gradient_accumulation_steps")

    @property
    def shifts_labels(self) -> bool:
        """Whether the model's loss leaves out each row's first label. Old stacks don't say, so its class must."""
        names = [type(module).__name__ for module in self.trainer.model.modules()]
        is_causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
        return getattr(self.trainer, "_loss_shifts_labels", is_causal)

    @property
    def counted_ranks(self) -> int:
        """How many ranks' labels ``num_items_in_batch`` counts."""
        args = self.trainer.args
        return args.world_size if getattr(args, "average_tokens_across_devices", False) else 1

    def prepared(self, inputs: Batch) -> Batch:
        """A batch as ``training_step`` would hand it to the loss."""
        return self.trainer._prepare_inputs(inputs)

    @contextlib.contextmanager
    def as_a_lone_step(self) -> Iterator[None]:
        """Inside, upstream's loss takes its batch for the only one of a step, on the only rank."""
        settings = [
            (self.trainer, "current_gradient_accumulation_steps", 1),
            (self.trainer.args, "average_tokens_across_devices", False),
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, value in settings:
                if hasattr(owner, name):
                    stack.enter_context(assigned(owner, name, value))
            yield

    @property
    def splits_sequences(self) -> bool:
        config = getattr(self.trainer.accelerator, "parallelism_config", None)
        return getattr(config, "sp_backend", None) == "deepspeed" and getattr(config, "sp_enabled", False)

    def forget_offloaded(self) -> None:
        """Drops the activations that trl's offloader keeps of a failed pass.

        A new offloader would add its hooks to the model again.
        """
        offloader = getattr(self.trainer, "maybe_activation_offload_context", None)
        if hasattr(offloader, "tracker"):
            for name in ("tracker", "fwd_stash", "bwd_tensor_stash", "bwd_ev_stash"):
                getattr(offloader, name, {}).clear()
            vars(offloader).update(is_first_forward_call=True, is_first_backward_call=True)

    @property
    def collects_metrics(self) -> bool:
        return hasattr(self.trainer, "_metrics")

    @property
    def prepares_in_collator(self) -> bool:
        return bool(getattr(self.trainer, "_is_vision_dataset", False))

    @property
    def evaluates_by_epoch(self) -> bool:
        args = self.trainer.args
        return (getattr(args, "eval_strategy", None) or args.evaluation_strategy) == "epoch"

    @property
    def ranks_without_saving(self) -> bool:
        return hasattr(self.base, "_determine_best_metric")

    @property
    def attention(self) -> str:
        return getattr(getattr(self.trainer.model, "config", None), "_attn_implementation", "unknown")

    @property
    def text_config(self) -> Any:
        config = getattr(getattr(self.trainer.model, "module", self.trainer.model), "config", None)
        return getattr(config, "text_config", None) or config

    @property
    def attention_reach(self) -> float:
        """The longest row on which a sliding or chunked attention is the same as a full one."""
        config = self.text_config
        limits = [getattr(config, name, None) for name in ("attention_chunk_size", "window_size")]
        if getattr(config, "use_sliding_window", True):
            limits.append(getattr(config, "sliding_window", None))
        return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=float("inf"))

    @property
    def compute_dtype(self) -> torch.dtype:
        args = self.trainer.args
        precision = self.trainer.accelerator.mixed_precision
        if args.bf16 or args.fp16 or precision != "no":
            return torch.float16 if args.fp16 or precision == "fp16" else torch.bfloat16
        dtypes = {parameter.dtype for parameter in self.trainer.model.parameters() if parameter.is_floating_point()}
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    def add_metrics(self, batches: list[dict[str, float]], tokens: int) -> None:
        """Adds to trl's running metrics, as its ``compute_loss`` does for each micro-batch."""
        lists = self._metric_lists("train")
        for metrics in batches:
            for name in metrics.keys() & self.logged_names:
                lists[name].append(metrics[name])
        if hasattr(self.trainer, "_total_train_tokens"):
            self.trainer._total_train_tokens += tokens
            lists["num_tokens"] = [self.trainer._total_train_tokens]

    def opening_words(self, inputs: Batch) -> str:
        """The start of a batch, for a person to find it by."""
        if not isinstance(inputs, Mapping) or inputs.get("input_ids") is None:
            return ""
        return self.decoded(inputs["input_ids"].reshape(-1, inputs["input_ids"].shape[-1])[0, :32].tolist())

    def decoded(self, ids: list[int]) -> str:
        try:
            return self.trainer.processing_class.decode(ids)
        except Exception:  # Ids that can't be decoded may be the very fault that is being reported.
            return str(ids)


def row_order(dataset: datasets.Dataset) -> Any:
    """The indices of a filtered or shuffled ``Dataset``'s rows in the table that it came from."""
    return slice(None) if dataset._indices is None else dataset._indices.column(0).to_numpy()
