"""How many positions fit in a pass, with their activations kept and without."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from .. import host_memory
from ..compat.attacher import assigned
from ..engines.tensors import full_size, innermost, local
from .proof import padded, unnoticed
from .regroup import Row

if TYPE_CHECKING:
    from ..session import Session

_SHARE = 0.7  # Of the free memory. The rest is for what the allocator and the kernels waste.
_SAVED_PER_OUTPUT = 1.5  # Autograd also keeps what happens between modules.
_COPIES_OF_LOGITS = 4  # In float32: they, their log-softmax, and a gradient of each.


@dataclass(frozen=True)
class Appetite:
    """Bytes for each position. ``attention`` is for each pair of them, where the kernel stores its weights."""

    activations: float
    logits: float
    attention: float
    layers: int

    def positions_in(self, room: float, span: int, keeps: bool) -> int:
        layers = self.activations + self.attention * span
        # With recomputation, one layer is alive at a time, and the inputs of all are worth about two more.
        return int(max(room, 0) / (self.logits + (layers if keeps else layers * min(3 / self.layers + 0.05, 1))))


def measure(session: "Session", rows: list[Row]) -> Appetite:
    """Adds up what every innermost module puts out for a few real positions. Under a sharded engine, a collective."""
    trainer = session.trainer
    sizes = []
    batch = padded(rows[-1:], trainer.args.device)

    def note(module: torch.nn.Module, _inputs: object, output: object) -> None:
        for one in output if isinstance(output, tuple) else [output]:
            if isinstance(one, torch.Tensor) and not isinstance(module, torch.nn.Identity):
                sizes.append(one.numel() * one.element_size())

    with contextlib.ExitStack() as hooks, unnoticed(session, with_gradient=False) as model:
        for module in trainer.model.modules():
            if next(module.children(), None) is None:
                hooks.enter_context(module.register_forward_hook(note))
        logits = model(input_ids=batch["input_ids"], use_cache=False).logits
    positions = batch["input_ids"].numel()
    config = session.adapter.text_config
    layers, heads = (getattr(config, name, 32) for name in ("num_hidden_layers", "num_attention_heads"))
    activations = max(sum(sizes) - logits.numel() * logits.element_size(), sum(sizes) / 8) / positions
    is_fused = session.adapter.attention != "eager" and not getattr(config, "attention_dropout", 0)
    attention = 4 * layers * (1 if is_fused else 3 * heads)  # Even a fused kernel keeps its mask.
    return Appetite(activations * _SAVED_PER_OUTPUT, 4 * _COPIES_OF_LOGITS * logits.shape[-1], attention, layers)


def free_room(session: "Session") -> float:
    """Before a step, less what its gradient, a new optimizer's state and autocast's copies of the weights will take."""
    trainer = session.trainer
    device = session.trainer.args.device
    if device.type == "cuda":
        devices = {one.device for one in trainer.model.parameters() if one.is_cuda} or {device}
        free = min(map(_free_on, devices))
    else:
        free = host_memory.free_bytes() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    weights = list(trainer.model.parameters())
    copies = 1 if innermost(trainer.optimizer).state else 3
    least = 4 if session.engine.is_sharded else 0  # Such an engine updates float32 copies.
    coming = sum(max(one.element_size(), least) * copies * local(one).numel() for one in weights if one.requires_grad)
    if trainer.args.bf16 or trainer.args.fp16:
        coming += sum(2 * full_size(one) for one in weights if one.dtype is torch.float32)
    return max(_SHARE * (free - coming), 0.0)


def _free_on(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def checkpointed(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if vars(module).get("gradient_checkpointing") is True]


@contextlib.contextmanager
def keeping_activations(modules: list[torch.nn.Module]) -> Iterator[None]:
    """Checkpointing turns the cache off, which stays so: with a cache, packed rows see each other."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            if getattr(config := vars(module).get("config"), "use_cache", False):
                stack.enter_context(assigned(config, "use_cache", False))
            vars(module)["gradient_checkpointing"] = False
            stack.callback(vars(module).update, gradient_checkpointing=True)
        yield
