"""Estimates of how many positions fit in a pass, with their activations kept and without."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ... import host_memory
from ...compat.attacher import assigned
from ...compat.recomputation import checkpointed
from ...engines import Engine
from ...engines.tensors import full_size, innermost, local
from ..trial import trial_mode
from .check import padded
from .regroup import Row

_SHARE = 0.7  # Of the free memory. The rest is for what the allocator and the kernels waste.
_SAVED_PER_OUTPUT = 1.5  # Autograd also keeps what happens between modules.
_COPIES_OF_LOGITS = 4  # In float32: they, their log-softmax, and a gradient of each.


@dataclass(frozen=True)
class BytesPerPosition:
    """Estimates a pass's memory, in bytes for each position. ``attention`` is in bytes for each pair of positions."""

    activations: float
    logits: float
    attention: float
    layers: int

    def positions_in(self, free: float, span: int, keeps: bool) -> int:
        """How many fit in that many bytes, if each attends over ``span`` and activations are kept or not."""
        layers = self.activations + self.attention * span
        # With recomputation, one layer is alive at a time, and the inputs of all are worth about two more.
        return int(max(free, 0) / (self.logits + (layers if keeps else layers * min(3 / self.layers + 0.05, 1))))


@dataclass
class Budget:
    """The memory that the passes of ``fast_steps`` may use, and what shortages have taught about it."""

    planned_bytes: float = math.inf  # Plans decide rounding, so a resumed run keeps the figure that it began with.
    free_bytes: float = math.inf  # What this attempt has found.
    kept_failed: float = math.inf  # The fewest positions whose activations didn't fit after all.
    recomputes_all: bool = False  # For the rest of a step that is being redone.
    checkpointed: list[torch.nn.Module] = field(default_factory=list)  # The layers that stock recomputes.

    def most_kept(self, needs: BytesPerPosition, free: float, span: int, failed_size: float) -> float:
        """The most positions whose activations are kept. Memory has run out on ``failed_size``."""
        return min(needs.positions_in(free, span, keeps=True), self.kept_failed / 2, failed_size / 4)

    def keeps(self, needs: BytesPerPosition, size: int, span: int, failed_size: float) -> bool:
        """Whether a pass keeps its activations. That changes no bit, so it may follow the memory of the moment."""
        free = min(self.planned_bytes, self.free_bytes)
        return not self.recomputes_all and size <= self.most_kept(needs, free, span, failed_size)


def measure(engine: Engine, rows: list[Row]) -> BytesPerPosition:
    """Collective under a sharded engine. Adds up what every innermost module puts out for a few real positions."""
    trainer = engine.trainer
    sizes: list[int] = []
    batch = padded(rows[-1:], trainer.args.device)

    def note(module: torch.nn.Module, _inputs: object, output: object) -> None:
        outputs = output if isinstance(output, tuple) else [output]
        if not isinstance(module, torch.nn.Identity):
            sizes.extend(part.numel() * part.element_size() for part in outputs if isinstance(part, torch.Tensor))

    with contextlib.ExitStack() as hooks, trial_mode(engine, with_gradient=False) as model:
        hooks.enter_context(keeping_activations(checkpointed(trainer.model)))  # Or aLoRA waits for a backward pass.
        for module in trainer.model.modules():
            if next(module.children(), None) is None:
                hooks.enter_context(module.register_forward_hook(note))
        logits = model(input_ids=batch["input_ids"], use_cache=False).logits
    config = engine.adapter.text_config
    layers = getattr(config, "num_hidden_layers", 32)
    heads = getattr(config, "num_attention_heads", 32)
    without_logits = max(sum(sizes) - logits.numel() * logits.element_size(), sum(sizes) / 8)
    is_fused = engine.adapter.attention != "eager" and not getattr(config, "attention_dropout", 0)
    return BytesPerPosition(
        activations=without_logits / batch["input_ids"].numel() * _SAVED_PER_OUTPUT,
        logits=4 * _COPIES_OF_LOGITS * logits.shape[-1],
        attention=4 * layers * (1 if is_fused else 3 * heads),  # Even a fused kernel keeps its mask.
        layers=layers,
    )


def free_bytes(engine: Engine) -> float:
    """What is free before a step, less what its gradient, a new optimizer's state and autocast's copies will take."""
    trainer = engine.trainer
    weights = list(trainer.model.parameters())
    if trainer.args.device.type == "cuda":
        devices = {weight.device for weight in weights if weight.is_cuda} or {trainer.args.device}
        free = min(map(_free_on, devices))
    else:
        free = host_memory.free_bytes() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    copies = 1 if innermost(trainer.optimizer).state else 3
    least = 4 if engine.is_sharded else 0  # Such an engine updates float32 copies.
    trainable = [weight for weight in weights if weight.requires_grad]
    coming = sum(max(weight.element_size(), least) * copies * local(weight).numel() for weight in trainable)
    if trainer.args.bf16 or trainer.args.fp16:
        coming += sum(2 * full_size(weight) for weight in weights if weight.dtype is torch.float32)
    return max(_SHARE * (free - coming), 0.0)


def _free_on(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


@contextlib.contextmanager
def keeping_activations(modules: list[torch.nn.Module]) -> Iterator[None]:
    """Inside, these layers recompute nothing. Their cache stays off, as with one packed rows see each other."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            if getattr(config := vars(module).get("config"), "use_cache", False):
                stack.enter_context(assigned(config, "use_cache", False))
            vars(module)["gradient_checkpointing"] = False
            stack.callback(vars(module).update, gradient_checkpointing=True)
        yield
