"""What the guards need from an engine, as one process provides it."""

import contextlib
import filecmp
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from pathlib import Path

import torch
from accelerate.utils import release_memory
from peft import PeftModel
from transformers import PreTrainedModel

from ..compat.adapter import TrainerAdapter
from ..compat.attacher import Attachment, assigned
from ..compat.hooks import Hook, Original
from ..formats import Part, Settings
from ..ranks import Ranks
from . import paged
from .tensors import active_adapters, innermost, is_out_of_memory, local, norms, plain_name

Block = contextlib.AbstractContextManager[object]
LossNoter = Callable[[torch.Tensor], object]
_ADAPTER_FILE = "adapter_model.safetensors"


class Feature(Enum):
    """What not every engine can do. The values say why a sharded one can't."""

    PIECES = "this engine needs every device to make the same passes"
    REDO = "every pass of this engine holds collectives, which a rank that ran short has left"
    EVALUATION_PIECES = "this engine needs every rank to make the same passes"
    ROLLBACK = "max_rollbacks does not work under tensor parallelism"
    BACKGROUND_SAVE = "this engine's save needs collectives on the training thread"
    MID_STEP_SAVE = "a sharded engine can't save in mid-step"
    RESHARD = "can't reshard"
    STATE_MATCH = "this engine keeps the optimizer's state itself"


class Update(Enum):
    """What is to become of a step's gradient."""

    APPLY = auto()
    SKIP = auto()
    OVERFLOW = auto()  # A skip that the fp16 scaler has to see, to lower its scale.


class Engine:
    """Runs passes, intercepts the update, saves and loads for the guards, as one process does.

    The other engines override what differs.

    ``name`` is stored in manifests. ``plain`` is one process or DDP, whose checkpoints are interchangeable.
    """

    name = "plain"
    lacks: frozenset[Feature] = frozenset()
    is_sharded = False  # Whether a rank holds, and saves, only a part of the state.
    gradient_is_sharded = False
    updates_in_backward = False
    shows_weights = True
    keeps_master_weights = False
    configures_schedule = False  # Whether its own config, and not the arguments, sets the learning rate's schedule.

    def __init__(self, adapter: TrainerAdapter) -> None:
        self.adapter = adapter
        self.trainer = adapter.trainer

    def why_not(self, feature: Feature) -> str | None:
        is_data_parallel = feature is Feature.PIECES and self.trainer.args.n_gpu > 1
        return feature.value if feature in self.lacks or is_data_parallel else None

    # A micro-batch in several passes.

    def begin_passes(self) -> bool:
        """Returns whether other ranks wait in this rank's passes."""
        return False

    def running_pass(self, last: bool) -> Block:
        return contextlib.nullcontext()

    def forget_trial(self) -> None:
        """Drop what the engine has learned from passes that were not the run's own."""

    def finish_failed_pass(self, token_pass: Callable[[], object]) -> None:
        """Collective. Completes what the other ranks wait in, if need be with a pass over almost nothing."""

    def unsynchronised(self) -> Block:
        return contextlib.nullcontext()

    # The update.

    def backward_divides(self, options: Mapping[str, object] | None = None) -> bool:
        """Whether ``accelerator.backward`` divides by the accumulation count: with these options, or with stock's."""
        return self.trainer.accelerator.gradient_accumulation_steps > 1

    def intercept_update(self, decide: Callable[[], Update], note_loss: LossNoter) -> list[Attachment]:
        def step(original: Original, /, *args: object, **kwargs: object) -> object:
            if decide() is not Update.SKIP:
                return original(*args, **kwargs)
            self.adapter.forget_unscaling()
            return None

        return [self.adapter.attach(Hook.OPTIMIZER_STEP, step)]

    def updated_parameters(self) -> list[torch.Tensor]:
        groups = self.trainer.optimizer.param_groups
        return [parameter for group in groups for parameter in group["params"] if parameter.grad is not None]

    def gradients(self) -> list[torch.Tensor | None]:
        return [parameter.grad for parameter in self.updated_parameters()]

    def squared_grad_norm(self) -> torch.Tensor:
        """This rank's share, so that the ranks' sum is the whole."""
        args = self.trainer.args
        found = [norm.to(args.device, torch.float32) for norm in norms(self.gradients())]
        squares = torch.stack(found).square().sum() if found else torch.zeros((), device=args.device)
        return squares if self.gradient_is_sharded else squares / args.world_size

    def overflowed_scale(self, bad_parameters: Callable[[], list[str]]) -> float | None:
        """For a gradient whose norm is not finite: the loss scale, if an fp16 scaler will see that too."""
        scaler = self.trainer.accelerator.scaler
        return scaler.get_scale() if scaler is not None and bad_parameters() else None

    def non_finite_gradients(self, unclipped: Mapping[torch.Tensor, torch.Tensor] | None) -> list[str]:
        """The names of this rank's parameters whose gradient is not finite.

        It goes by the norms from before clipping, if those were kept.
        """
        names = []
        for name, parameter in self.trainer.model.named_parameters():
            if not parameter.requires_grad:
                continue
            values = unclipped.get(parameter) if unclipped else parameter.grad
            if values is not None and not local(values).isfinite().all():
                names.append(plain_name(name))
        return names

    # Another number of ranks.

    @contextlib.contextmanager
    def stepping_with(self, batch_size: int, accumulation: int) -> Iterator[None]:
        """Held around ``train()``, which then goes by these sizes instead of the config's."""
        with contextlib.ExitStack() as stack:
            if self.adapter.accelerator_accumulates:
                stack.enter_context(assigned(self.trainer.accelerator, "gradient_accumulation_steps", accumulation))
            stack.enter_context(self.adapter.batches_of(batch_size, accumulation))
            yield

    def resharding(
        self, ranks_of: Callable[[Path], int], scratch: Path, ranks: Ranks, tick: Callable[[], None]
    ) -> Block:
        """Held around ``train()``, which then loads what any number of ranks has saved. It may write to ``scratch``."""
        return contextlib.nullcontext()

    # Saving and loading.

    def why_not_load(self, saved: Settings) -> str | None:
        """Why this engine can't load a checkpoint that was saved under these settings."""
        world_size = self.trainer.args.world_size
        if saved["engine"] != self.name:
            return f"it was saved by the {saved['engine']} engine, and this run uses {self.name}"
        if saved["world_size"] != world_size and self.why_not(Feature.RESHARD):
            return f"{self.name} can't reshard from {saved['world_size']} ranks to {world_size}"
        return None

    def saving(self) -> Block:
        """Held around a save, so that every node writes its weights if it should.

        transformers 5 writes weights on global rank 0 alone, whatever ``save_on_each_node`` says.
        """
        model = self.trainer.args.save_on_each_node and self.trainer.accelerator.unwrap_model(self.trainer.model)
        if not isinstance(model, PreTrainedModel):
            return contextlib.nullcontext()
        return self.adapter.attach(Hook.SAVES_ON_THIS_RANK, lambda _, is_main_process: is_main_process, model)

    def saving_in_background(self, jobs: list[Callable[[], object]]) -> Block:
        """For a sharded engine that can: inside, its shards are written by threads, for which ``jobs`` wait."""
        raise NotImplementedError

    def writers(self) -> list[tuple[Hook, object]]:
        hooks = (Hook.MODEL_CARD, Hook.SAVE_MODEL, Hook.SAVE_OPTIMIZER, Hook.SAVE_SCALER, Hook.SAVE_RANDOM_STATE)
        return [(hook, None) for hook in (*hooks, Hook.SAVE_STATE)]

    def rejoin_save(self, error: BaseException, args: tuple[object, ...]) -> None:
        """Collective. Attends the collectives that a writer with these arguments left out when it failed."""

    def leaves_a_collective(self, error: BaseException) -> bool:
        """Whether this error of a save leaves the other ranks waiting.

        Gathering shards for a save takes memory, and a rank that runs short there can't rejoin the others.
        """
        return self.is_sharded and is_out_of_memory(error)

    @contextlib.contextmanager
    def write_errors_postponed(self, kinds: tuple[type[BaseException], ...]) -> Iterator[None]:
        """Holds back a write's error until the save has ended.

        A save has collectives between its writes, which a rank whose write failed still has to attend.
        """
        errors: list[BaseException] = []

        def postpone(write: Original, /, *args: object, **kwargs: object) -> None:
            try:
                write(*args, **kwargs)
            except kinds as error:
                if self.leaves_a_collective(error):
                    raise
                errors.append(error)
                self.rejoin_save(error, args)

        with contextlib.ExitStack() as stack:
            if self.trainer.args.world_size > 1:
                for hook, owner in self.writers():
                    stack.enter_context(self.adapter.attach(hook, postpone, owner))
            yield
        if errors:
            raise errors[0]

    def unpickling(self) -> Block:
        """Let restricted unpickling read what this engine keeps in its checkpoints."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def loading_adapter(self, checkpoint: Path) -> Iterator[None]:
        """Held around a load, so that the adapter comes back as it was trained.

        peft would replace a half-precision adapter's parameters with float32 ones. And where there are subfolders
        with adapters, stock loads those instead of the one that was trained.
        """
        model = self.trainer.model
        loaded = []
        if not isinstance(model, PeftModel):
            yield
            return
        has_option = "autocast_adapter_dtype" in inspect.signature(model.load_adapter).parameters
        own = next(checkpoint.glob(_ADAPTER_FILE), None)

        def load_adapter(load: Original, folder: str, adapter_name: str, **options: object) -> object:
            copy = Path(folder, _ADAPTER_FILE)
            is_copy = own and copy.is_file() and filecmp.cmp(own, copy, shallow=False)
            if is_copy and adapter_name not in model.peft_config:
                return None  # A callback has saved it a second time.
            loaded.append(adapter_name)
            return load(folder, adapter_name, **options, **({"autocast_adapter_dtype": False} if has_option else {}))

        with self.adapter.attach(Hook.LOAD_ADAPTER, load_adapter, model):
            yield
            if own and not self.is_sharded and "default" in model.peft_config and "default" not in loaded:
                model.load_adapter(str(checkpoint), "default", is_trainable="default" in active_adapters(model))

    def roll_back(self, checkpoint: Path, trainable_names: set[str], complete_load: Callable[[], None]) -> None:
        """Load a checkpoint's weights and optimizer state in mid-run."""
        with self.loading_adapter(checkpoint), self.loading_weights(trainable_names):
            self.adapter.load_weights(checkpoint)
        complete_load()
        with self.loading_optimizer():
            if not self.is_sharded:  # A sharded load fills the state that is there, and only that.
                innermost(self.trainer.optimizer).state.clear()  # torch would build the new state beside the old.
                release_memory()
            self.adapter.load_optimizer(checkpoint)

    def loading_weights(self, trainable_names: set[str]) -> Block:
        return contextlib.nullcontext()

    def loading_optimizer(self) -> Block:
        """Held around the optimizer's load, so that its state keeps its dtype, and stays paged if it was.

        torch casts all state to its parameter's dtype, though some optimizers keep float32 for bf16 weights.
        """
        optimizer = innermost(self.trainer.optimizer)

        def load_state_dict(load: Original, saved: Part) -> None:
            load(saved)
            numbers = [number for group in saved["param_groups"] for number in group["params"]]
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for number, parameter in zip(numbers, parameters, strict=True):
                for name, value in saved["state"].get(number, {}).items():
                    loaded = optimizer.state[parameter].get(name)
                    if (
                        torch.is_tensor(value)
                        and torch.is_tensor(loaded)
                        and loaded.dtype != value.dtype
                        and name != "step"
                    ):
                        optimizer.state[parameter][name] = value.to(loaded.device, copy=True)

        if self.is_sharded or not isinstance(optimizer, torch.optim.Optimizer):
            return contextlib.nullcontext()
        if paged.is_paged(optimizer):
            load_paged = functools.partial(paged.load, optimizer, buffers=paged.buffers_of(optimizer))
            return self.adapter.attach(Hook.LOAD_OPTIMIZER_STATE, load_paged, optimizer)
        return self.adapter.attach(Hook.LOAD_OPTIMIZER_STATE, load_state_dict, optimizer)


class ShardedEngine(Engine):
    """An engine whose ranks each hold a part of the state.

    FSDP and DeepSpeed derive from it, and by itself it stands for tensor parallelism.
    """

    name = "tensor-parallel"
    lacks = frozenset(Feature) - {Feature.STATE_MATCH}
    is_sharded = True
    gradient_is_sharded = True

    def why_not(self, feature: Feature) -> str | None:
        return feature.value if feature is Feature.PIECES and self.adapter.splits_model else super().why_not(feature)
