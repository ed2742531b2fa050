"""trl's running metrics: the counts that it gathers inside ``compute_loss``, and where it keeps them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from trl import SFTTrainer

from . import seams, versions

# Later releases gather the entropy's sum. Earlier ones gather each rank's mean over its real tokens.
_FLOATS_ARE_SUMS = "entropy_sum" in SFTTrainer.compute_loss.__code__.co_varnames


@contextlib.contextmanager
def counted_on_device(model: torch.nn.Module, inputs: Any, device: torch.device) -> Iterator[None]:
    """Steer trl 0.16 to its padded path, which counts on the device, with a mask that the model never sees."""
    if not versions.COUNT_WITHOUT_DEVICE or "attention_mask" in inputs or "position_ids" not in inputs:
        yield
        return

    def add_mask(*_: Any) -> None:
        inputs["attention_mask"] = torch.ones(inputs["position_ids"].size(1), dtype=torch.long, device=device)

    with model.register_forward_hook(add_mask):
        try:
            yield
        finally:
            inputs.pop("attention_mask", None)


def running_metrics(trainer: Any, mode: str = "train") -> dict[str, Any]:
    lists = getattr(trainer, "_metrics", {}).get(mode, {})
    tokens = getattr(trainer, "_total_train_tokens", 0)
    return {"lists": {name: list(values) for name, values in lists.items()}, "tokens": tokens}


def restore_running_metrics(trainer: Any, saved: dict[str, Any], mode: str = "train") -> None:
    if hasattr(trainer, "_total_train_tokens"):
        trainer._total_train_tokens = saved["tokens"]
        trainer._metrics[mode].clear()
        trainer._metrics[mode].update({name: list(values) for name, values in saved["lists"].items()})


class Gathers:
    """Makes all the passes over one micro-batch gather like a single pass over the whole of it.

    The other ranks see the same collectives however this rank cuts or retries its batch, so ranks need not agree
    on their pieces, and the logged metrics are those of the whole batch.
    """

    def __init__(self, trainer: Any, mode: str = "train") -> None:
        self._trainer = trainer
        self._mode = mode
        self._answers: list[Any] = []
        self._counted: list[Any] = []
        self._passing = False
        self._totals: dict[int, torch.Tensor] = {}

    @contextlib.contextmanager
    def label_count_shared(self, whole: Any, share: float) -> Iterator[None]:
        """transformers 4.57 counts and gathers an evaluation batch's labels. A piece gets its share of that count."""

        def count(call: Callable[..., Any], _piece: Any, device: Any) -> Any:
            if not self._counted:
                with seams.assigned(self, "_passing", True):
                    self._counted.append(call([whole], device))
            return self._counted[0] if self._counted[0] is None or share in (0, 1) else self._counted[0] * share

        with seams.around(self._trainer, "_get_num_items_in_batch", count):
            yield

    def restart(self) -> None:
        """Forget the pieces so far. What the other ranks already answered is not asked again."""
        self._totals.clear()

    @contextlib.contextmanager
    def piece(self, token_share: float, last: bool) -> Iterator[None]:
        position = -1
        before = running_metrics(self._trainer, self._mode) if not last or self._mode != "train" else None

        def gather(call: Callable[[Any], Any], value: Any) -> Any:
            nonlocal position
            if self._passing:
                return call(value)
            position += 1
            if position < len(self._answers):
                return self._answers[position]
            if torch.is_tensor(value) and value.dim() == 0 and (not last or position in self._totals):
                is_mean = value.is_floating_point() and not _FLOATS_ARE_SUMS
                value = (value.detach() * token_share if is_mean else value.detach()) + self._totals.get(position, 0)
                self._totals[position] = value
            if not last:
                return torch.atleast_1d(value) if torch.is_tensor(value) else value
            self._answers.append(call(value))
            return self._answers[-1]

        counts = False
        try:
            with seams.around(self._trainer.accelerator, "gather", gather):
                yield
            counts = last
        finally:
            if before is not None and not counts:
                restore_running_metrics(self._trainer, before, self._mode)
