"""Loads a ZeRO checkpoint that another number of ranks wrote, through DeepSpeed's universal checkpoints.

Its converter and its loader have known faults, which differ by release. So what they get wrong is put right where that
is simple, and the weights and the optimizer's state are compared with the saved ones afterwards.
"""

import argparse
import contextlib
import inspect
import math
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ..compat import versions
from ..compat.adapter import TrainerAdapter
from ..compat.hooks import Hook, Original
from ..errors import CheckpointError, agreed
from ..formats import Part
from ..ranks import Ranks
from .tensors import innermost

_MOMENTS = ("exp_avg", "exp_avg_sq")
_SUMMED_AT_ONCE = 2**24  # Values. They are copied to float64.
_POLL_SECONDS = 0.05


class UniversalLoad:
    """One load of ``checkpoint``, which ``saved_ranks`` wrote, into DeepSpeed's engine.

    The converted copy is made in ``scratch``, and deleted again. ``tick`` is called while that takes.
    """

    def __init__(
        self,
        adapter: TrainerAdapter,
        checkpoint: Path,
        saved_ranks: int,
        scratch: Path,
        ranks: Ranks,
        tick: Callable[[], None],
    ) -> None:
        self._adapter = adapter
        self._engine: Any = adapter.trainer.model_wrapped
        self._checkpoint = checkpoint
        self._shards = checkpoint / (checkpoint / "latest").read_text().strip()
        self._saved_ranks = saved_ranks
        self._scratch = scratch
        self._ranks = ranks
        self._tick = tick

    def run(self, load_checkpoint: Original, **options: object) -> object:
        """Collective. Returns what DeepSpeed's ``load_checkpoint`` does."""
        try:
            saved_sums = self._convert_on_owners()
            with self._failure_shared():
                self._load_untrained(is_strict=bool(options.get("load_module_strict", True)))
                with self._adapter.attach(Hook.ZERO_IS_UNIVERSAL, lambda _: True, self._engine), self._links_kept():
                    result = load_checkpoint(str(self._scratch), tag=self._shards.name, **options)
                self._mend_groups()
        finally:
            if self._ranks.is_owner:
                shutil.rmtree(self._scratch, ignore_errors=True)
        shard = self._engine.optimizer.state_dict()
        weights = shard.get("single_partition_of_fp32_groups") or shard["fp32_flat_groups"]
        own_sums = self._ranks.gather([_magnitude(weights), *_moment_sums(shard)])
        sums = map(math.fsum, zip(*own_sums, strict=True))
        if not all(math.isclose(one, other, rel_tol=1e-9) for one, other in zip(sums, saved_sums, strict=True)):
            raise self._refusal("after the load, the weights or the optimizer's state differ from the saved ones")
        return result

    def _refusal(self, why: str) -> CheckpointError:
        message = (
            f"{self._checkpoint.name} can't be taken from {self._saved_ranks} ranks to {self._ranks.size} through the "
            f"universal checkpoints of DeepSpeed {versions.installed('deepspeed')}: {why}. Resume on "
            f"{self._saved_ranks} ranks, or try a later DeepSpeed."
        )
        return agreed(CheckpointError(message))

    @contextlib.contextmanager
    def _failure_shared(self) -> Iterator[None]:
        """Collective. An error on any rank is raised on all."""
        failure = None
        try:
            yield
        except Exception as error:  # DeepSpeed fails with whatever its tensors and files raise.
            failure = error
        if why := self._ranks.first(failure and f"{type(failure).__name__}: {str(failure)[:300].rstrip('.')}"):
            raise self._refusal(why) from failure

    def _convert_on_owners(self) -> list[float]:
        """Collective. Returns the magnitudes of the saved weights and moments. It may outlast a collective's wait."""
        ranks = self._ranks
        key = f"universal/{ranks.first(uuid.uuid4().hex)}"
        sums = None
        with self._failure_shared(), ThreadPoolExecutor(1) as pool:
            work = pool.submit(self._convert if ranks.is_owner else lambda: None)
            work.add_done_callback(lambda _: ranks.store.add(key, 1))
            while ranks.store.add(key, 0) < ranks.size and not ranks.store.is_lost:
                self._tick()
                time.sleep(_POLL_SECONDS)
            sums = work.result()
        return ranks.first(sums) or []

    def _convert(self) -> list[float]:
        from deepspeed.checkpoint import ds_to_universal

        files = list(self._shards.glob("*_optim_states.pt"))
        if len(files) != self._saved_ranks:
            raise FileNotFoundError(f"this disk has {len(files)} of the shards. Copy the other nodes' here")
        sums = [_moment_sums(_read(file)["optimizer_state_dict"]) for file in files]
        shutil.rmtree(self._scratch, ignore_errors=True)
        arguments = argparse.Namespace(
            input_folder=str(self._shards),
            output_folder=str(self._scratch / self._shards.name),
            num_extract_workers=1,  # More would fork this process, which holds a device.
            num_merge_workers=1,
            keep_temp_folder=False,
            strict=True,
            inject_missing_state=True,
        )
        ds_to_universal.main(arguments)
        # The shards' weights may have any values as padding, and the converted ones have none.
        trained = (self._scratch / self._shards.name).glob("zero/*/exp_avg.pt")
        stored = (_read(file.with_name("fp32.pt")) for file in trained)
        weights = (one["param"] if isinstance(one, dict) else one for one in stored)
        return [_magnitude(weights), *(math.fsum(column) for column in zip(*sums, strict=True))]

    @contextlib.contextmanager
    def _links_kept(self) -> Iterator[None]:
        """0.15.4 links each parameter to a moment instead of its master weight, which a second load then misses."""
        mappings = [vars(parameter).get("_hp_mapping") for parameter in self._engine.module.parameters()]
        links = [(mapping, mapping.hp_fragment) for mapping in mappings if mapping is not None]
        yield
        for mapping, fragment in links:
            mapping.hp_fragment = fragment

    def _load_untrained(self, is_strict: bool) -> None:
        """Load frozen weights and buffers. The universal format has only what the optimizer holds."""
        engine = self._engine
        if not engine.zero_optimization_partition_weights():
            engine.load_module_state_dict(_read(self._shards / "mp_rank_00_model_states.pt"), strict=is_strict)
            return
        names = [f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(self._saved_ranks)]
        states = [_read(self._shards / name) for name in names]
        for name, buffer in engine.module.named_buffers():
            if name in states[0]["module"]:
                buffer.copy_(states[0]["module"][name])
        for name, parameter in engine.module.named_parameters():
            if name in (states[0].get("frozen_param_fragments") or ()):
                whole = torch.cat([state["frozen_param_fragments"][name] for state in states])[: parameter.ds_numel]
                size = parameter.ds_tensor.numel()
                own = whole[self._ranks.rank * size :][:size]
                parameter.ds_tensor.data[: len(own)] = own

    def _mend_groups(self) -> None:
        """ZeRO-3 gives every group the first one's rate and decay, and one tensor to count their steps in."""
        optimizer = innermost(self._engine.optimizer)
        saved = _read(self._scratch / self._shards.name / "zero/optimizer_state.pt")["param_groups"]
        for group, values in zip(optimizer.param_groups, saved, strict=True):
            group.update({name: value for name, value in values.items() if name != "params"})
        for state in optimizer.state.values():
            if torch.is_tensor(state.get("step")):
                state["step"] = state["step"].clone()


def _read(file: Path) -> Any:
    """DeepSpeed's own loader unpickles the same files."""
    mapped: dict[str, Any] = {"mmap": True} if "mmap" in inspect.signature(torch.load).parameters else {}
    return torch.load(file, "cpu", weights_only=False, **mapped)


def _moment_sums(shard: Part) -> list[float]:
    """The magnitude of each of Adam's moments in one rank's state."""
    inner = shard.get("base_optimizer_state") or shard["optimizer_state_dict"]
    states = list(inner["state"].values())
    if not states or any(state.keys() - {"step"} != set(_MOMENTS) for state in states):
        raise ValueError("only Adam's state can be converted")
    return [_magnitude(state[name] for state in states) for name in _MOMENTS]


def _magnitude(tensors: Iterable[torch.Tensor]) -> float:
    """The sum of the values' magnitudes, which is the same however they are split."""
    parts = (part for tensor in tensors for part in tensor.detach().flatten().split(_SUMMED_AT_ONCE))
    return math.fsum(float(part.double().abs().sum()) for part in parts)
