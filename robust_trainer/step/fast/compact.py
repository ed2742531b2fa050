"""Compaction: position-wise modules compute each distinct prefix once and no padding, and all else sees stock's shapes.

It serves any loss. Each pass leaves evidence on whether that was sound, and a step for which it wasn't is taken back.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import PreTrainedModel

from ...compat.adapter import TrainerAdapter
from ...compat.attacher import assigned
from ...compat.hooks import Hook, Original, ignore
from ...compat.overrides import parameters
from ...compat.recomputation import checkpointed
from ..trial import LAYOUT_KEYS, rounding_unit
from .compact_call import CompactCall, Doubt, Evidence
from .distinct import Distinct, find_distinct
from .position_wise import has_hooks_within, outermost_within
from .regroup import AROUND_COMPACTED

# With any other tensor or object, such as images or a cache, equal tokens may not be computed alike.
_PLAIN_ARGUMENTS = {"input_ids", "labels", "shift_labels", "num_items_in_batch", *LAYOUT_KEYS}
_LEAST_TOLERANCE = 1e-4
_ROUNDINGS = 4  # By which the activations of equal prefixes may differ.


class Compactor:
    """Compacts the model's calls during a pass. ``refuted`` holds the doubts that have proved true in this run."""

    def __init__(self, adapter: TrainerAdapter, notice: Callable[[str, str], None]) -> None:
        self._adapter = adapter
        self._notice = notice
        self._evidence: Evidence = {doubt: [] for doubt in Doubt}
        self._call: CompactCall | None = None
        self._is_in_model = False
        self._attached = contextlib.ExitStack()
        self._modules: set[torch.nn.Module] = set()  # Those that this pass is attached to.
        self._unspreadable: set[type] = set()  # The modules with a result that has no row for each position.
        self.allowed: set[Doubt] = set()  # The doubts that the trial has dispelled.
        self.refuted: set[Doubt] = set()
        self._is_on_trial = False
        self._distorts_padding = False
        # The shape of each call, and if it was compacted, how many positions it computed.
        self.calls: list[tuple[tuple[int, ...], int | None]] = []
        self.padded_calls = 0  # How many have left padding out.

    @property
    def skips_padding(self) -> bool:
        return Doubt.READS_PADDING in self.allowed - self.refuted

    @property
    def shares_prefixes(self) -> bool:
        return Doubt.PREFIXES_DIFFER in self.allowed - self.refuted

    def for_a_trial_of(self, doubt: Doubt, distorts_padding: bool = True) -> "Compactor":
        """One that risks only this. If the padding is distorted, a loss that reads it can't come out right."""
        other = Compactor(self._adapter, ignore)
        other.allowed = {doubt}
        other._is_on_trial = True
        other._distorts_padding = distorts_padding
        other._unspreadable = self._unspreadable
        return other

    def is_in_doubt(self, *doubts: Doubt) -> torch.Tensor:
        """Whether the passes so far have shown one of these. Asking makes the host wait for nothing."""
        device = self._adapter.trainer.args.device
        found = [value.to(device, non_blocking=True) for doubt in doubts for value in self._evidence[doubt]]
        return torch.stack(found).any() if found else torch.zeros((), dtype=torch.bool, device=device)

    def forget_passes(self) -> None:
        self.calls.clear()
        for found in self._evidence.values():
            found.clear()

    @contextlib.contextmanager
    def compacting(self, known: Distinct | None = None) -> Iterator[None]:
        """Held over both directions of a pass. Unless they are ``known``, each call's positions are read from it."""
        model = self._adapter.trainer.model
        with self._attached as stack:
            stack.callback(self._modules.clear)
            for module in model.modules():
                if isinstance(module, PreTrainedModel):
                    handler = functools.partial(self._call_model, module, known)
                    stack.enter_context(self._adapter.attach(Hook.MODULE_FORWARD, handler, module))
            self._attach_within(model)
            yield

    def _attach_within(self, outer: torch.nn.Module) -> None:
        for module in outermost_within(outer):
            if module not in self._modules:
                self._modules.add(module)
                handler = functools.partial(self._call_module, module)
                self._attached.enter_context(self._adapter.attach(Hook.MODULE_FORWARD, handler, module))

    def _call_model(
        self, model: torch.nn.Module, known: Distinct | None, forward: Original, /, *args: object, **kwargs: object
    ) -> object:
        if self._is_in_model:  # The body of a model is a model too.
            return forward(*args, **kwargs)
        names = [parameter.name for parameter in parameters(type(model).forward)[1:]] if args else []
        distinct = known or self._distinct_in(dict(zip(names, args, strict=False)) | kwargs)
        call = None
        if distinct is not None:
            tolerance = max(_LEAST_TOLERANCE, _ROUNDINGS * rounding_unit(self._adapter))
            call = CompactCall(distinct, tolerance, self._evidence, self._distorts_padding)
            self.padded_calls += distinct.padding is not None
        with assigned(self, "_is_in_model", True), self._within(call), contextlib.ExitStack() as stack:
            for layer in checkpointed(model):  # Only now, since a loss that generates turns checkpointing off and on.
                stack.enter_context(self._adapter.attach(Hook.RECOMPUTED, self._checkpoint, layer))
            return forward(*args, **kwargs)

    def _distinct_in(self, arguments: Mapping[str, Any]) -> Distinct | None:
        """None for a call that is left as it is."""
        given = {name: value for name, value in arguments.items() if not isinstance(value, int | float | str | None)}
        ids = given.get("input_ids")
        columns = {name: given[name] for name in ("input_ids", "attention_mask", "position_ids") if name in given}
        odd = [name for name, column in columns.items() if getattr(column, "shape", 0) != getattr(ids, "shape", 1)]
        if others := [*sorted(given.keys() - _PLAIN_ARGUMENTS), *odd]:
            self._notice("compacts only calls of the model on plain tokens", f"one is given its own {others[0]}")
            return None
        if ids is None or ids.dim() != 2:
            return None
        stacked = torch.stack([column.to(ids.device, torch.float64) for column in columns.values()])
        on_host = dict(zip(columns, stacked.cpu().numpy(), strict=True))  # One wait for the device.
        mask = on_host.get("attention_mask", np.ones(ids.shape))
        position_ids = on_host.get("position_ids", np.indices(ids.shape)[1])
        distinct = find_distinct(on_host["input_ids"], mask, position_ids, self.skips_padding, self.shares_prefixes)
        computed = len(distinct.computed)
        if computed > (1 - AROUND_COMPACTED / 2) * ids.numel() and not self._is_on_trial:
            self.calls.append((tuple(ids.shape), None))
            return None  # Gathering and spreading would cost more than they save.
        self.calls.append((tuple(ids.shape), computed))
        return distinct

    @contextlib.contextmanager
    def _within(self, call: CompactCall | None) -> Iterator[None]:
        """A recomputation must gather just what the first pass did, so nothing gathered crosses these bounds."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(assigned(self, "_call", call))
            if call:
                call.forget_latest()
                stack.callback(call.forget_latest)
            yield

    def _checkpoint(self, checkpoint: Original, layer: Original, /, *args: object, **kwargs: object) -> object:
        """By the time that a layer is recomputed, the model may have been called on other tokens."""
        call = self._call

        def with_its_positions(*inputs: object, **named: object) -> object:
            if call:
                call.is_recomputing = not self._is_in_model
            is_after_pass = call and not self._modules  # A training_step may run a backward pass of its own.
            with self.compacting() if is_after_pass else contextlib.nullcontext(), self._within(call):
                return layer(*inputs, **named)

        return checkpoint(with_its_positions, *args, **kwargs)

    def _call_module(self, module: torch.nn.Module, forward: Original, /, *args: object, **kwargs: object) -> object:
        call = self._call
        if call is None:
            return forward(*args, **kwargs)
        if module not in call.is_opened:
            call.is_opened[module] = type(module) in self._unspreadable or has_hooks_within(module)
        if call.is_opened[module]:
            self._attach_within(module)
            return forward(*args, **kwargs)
        arguments, layout = tree_flatten((args, kwargs))
        tensors = list(filter(torch.is_tensor, arguments))
        if not tensors or not all(map(call.has_positions, tensors)):
            return forward(*args, **kwargs)
        few_args, few_kwargs = cast(Any, tree_unflatten(_with_tensors(call.gather, arguments), layout))
        with assigned(self, "_call", None):  # Its parts may be attached for another call's sake.
            results, layout = tree_flatten(forward(*few_args, **few_kwargs))
        if all(map(call.has_computed, filter(torch.is_tensor, results))):
            return tree_unflatten(_with_tensors(call.spread, results), layout)
        self._unspreadable.add(type(module))
        del call.is_opened[module]
        return self._call_module(module, forward, *args, **kwargs)


def _with_tensors(change: Callable[[torch.Tensor], torch.Tensor], values: list[Any]) -> list[Any]:
    return [change(value) if torch.is_tensor(value) else value for value in values]
