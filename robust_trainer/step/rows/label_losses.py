"""Reads the loss of each label off a forward pass that is made anyway, without changing it."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ...compat.adapter import Batch
from ...compat.completions import IGNORED
from .sequences import Tokens, spans_in, token_columns

_POSITIONS_AT_ONCE = 256
_MOST_NODES = 64  # Of the graph, from the loss back.


class Scored(NamedTuple):
    """One sequence, the sum of its labels' losses, and their number."""

    ids: np.ndarray
    loss: float
    labels: int


#: Gives a pass's sequences. Its copies may still be on their way, so it is called after the next wait for the device.
Reading = Callable[[], Iterable[Scored]]


def _to_host(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Starts a copy that nothing waits for. It goes by way of the device that the step will wait for."""
    return tensor if tensor.is_cpu else tensor.to(device, non_blocking=True).to("cpu", non_blocking=True)


class _Chunks(TorchFunctionMode):
    """Sees the chunks of trl's ``chunked_nll``, which has the labels in their order, and never the whole logits."""

    def __init__(self) -> None:
        super().__init__()
        self.chances: list[torch.Tensor] = []
        self._entered = contextlib.ExitStack()

    def begin(self) -> None:
        self.end()
        self._entered.enter_context(self)

    def end(self) -> None:
        self._entered.close()

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if function is torch.nn.functional.nll_loss and len(args) >= 2:
            self.chances.append(_picked(args[0].detach(), args[1]))
        return function(*args, **(kwargs or {}))


class ForwardWatch:
    """A context in which one loss is computed. It takes the losses from the model's first call that has the batch.

    ``backbone`` is given where the loss is computed in chunks after it.
    """

    def __init__(self, model: torch.nn.Module, backbone: torch.nn.Module | None, inputs: Batch) -> None:
        self._model = model
        self._backbone = backbone
        self._columns: Any = {} if "shift_labels" in inputs else token_columns(inputs)
        self._needs_gradient = torch.is_grad_enabled()
        self._output: Any = None
        self._chunks = None if backbone is None else _Chunks()

    def __enter__(self) -> "ForwardWatch":
        # The handle that register_forward_hook makes would cost as much as the rest of the watch.
        self._model._forward_hooks[id(self)] = self._note_output
        if self._backbone is not None:
            self._backbone._forward_hooks[id(self)] = self._enter_head
        return self

    def __exit__(self, *_: object) -> None:
        self._model._forward_hooks.pop(id(self), None)
        if self._backbone is not None:
            self._backbone._forward_hooks.pop(id(self), None)
        if self._chunks:
            self._chunks.end()

    def _is_wanted(self) -> bool:
        return self._output is None and (torch.is_grad_enabled() or not self._needs_gradient)

    def _enter_head(self, *_: object) -> None:
        if self._chunks and self._is_wanted():
            self._chunks.begin()

    def _note_output(self, _model: object, _inputs: object, output: object) -> None:
        if self._chunks:
            self._chunks.end()
        if self._is_wanted() and isinstance(output, Mapping):
            self._output = output

    def reading(self, loss: object, device: torch.device) -> Reading | None:
        """None if the pass shows no losses. ``loss`` is given if its graph may be looked into."""
        output = self._output
        self._output = None  # The logits must be free to go before the backward pass.
        if not self._columns or output is None or (chances := self._chances(output, loss)) is None:
            return None
        names, stacked = Tokens.of(self._columns)
        return functools.partial(_by_sequence, Tokens(names, _to_host(stacked, device)), _to_host(chances, device))

    def _chances(self, output: Any, loss: object) -> torch.Tensor | None:
        """The labels' log-probabilities: in rows that end as the batch's do, or in one line without the ignored."""
        rows, length = self._columns["labels"].shape
        width = length - 1  # Nothing predicts a row's first token.
        if _covers(chances := output.get("log_probs"), 2, rows, width):
            return chances.detach()
        if self._chunks and self._chunks.chances:
            return torch.cat(self._chunks.chances)
        if not _covers(logits := output.get("logits"), 3, rows, length):
            return None
        targets = self._columns["labels"][:, 1:].to(logits.device)
        for chances in _log_probabilities_behind(loss):
            if chances.shape in ((rows * width, logits.shape[2]), (rows * length, logits.shape[2])):
                return _picked(chances.detach().view(rows, -1, logits.shape[2])[:, :width], targets)
        predicting = logits.detach()[:, -length:-1]  # A learned prompt adds positions at the start.
        columns = max(_POSITIONS_AT_ONCE // rows, 1)
        parts = zip(predicting.split(columns, 1), targets.split(columns, 1), strict=True)
        return torch.cat([_picked(part.log_softmax(-1, dtype=torch.float32), labels) for part, labels in parts], 1)


def _covers(tensor: Any, dimensions: int, rows: int, width: int) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.ndim == dimensions
    return is_plain and tensor.shape[0] == rows and tensor.shape[1] >= width > 0


def _picked(log_probabilities: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    places = targets.clamp(0, log_probabilities.shape[-1] - 1).long()
    return log_probabilities.gather(-1, places[..., None])[..., 0]


def _log_probabilities_behind(loss: object) -> Iterator[torch.Tensor]:
    """Those that a cross-entropy has saved for its backward pass, which are there for nothing."""
    waiting = deque([getattr(loss, "grad_fn", None)])
    for _ in range(_MOST_NODES):
        node = waiting.popleft() if waiting else None
        if type(node).__name__ == "NllLossBackward0":
            with contextlib.suppress(RuntimeError):  # The user's code has run the backward pass.
                yield node._saved_self  # type: ignore[union-attr]
        elif node is not None:
            waiting.extend(parent for parent, _ in node.next_functions if parent is not None)


def _by_sequence(tokens: Tokens, chances: torch.Tensor) -> list[Scored]:
    columns = tokens.arrays()
    is_label = columns["labels"] != IGNORED
    is_label[:, 0] = False
    of_labels = chances.double().numpy()
    if of_labels.ndim == 2:
        of_labels = of_labels[:, 1 - is_label.shape[1] :][is_label[:, 1:]]
    marks = is_label.tobytes()
    if len(of_labels) < marks.count(True):
        return []
    all_ids = columns["input_ids"].ravel()
    sequences = []
    position = 0
    labels_before = 0
    for span in spans_in(columns):
        labels_before += marks.count(True, position, span.start)
        position = span.start
        labels = marks.count(True, span.start, span.stop)
        loss = -float(np.add.reduce(of_labels[labels_before : labels_before + labels]))
        sequences.append(Scored(all_ids[span], loss, labels))
    return sequences


def of_rows(rows: Sequence[Any], losses: torch.Tensor, device: torch.device) -> Reading:
    """For a pass of ``fast_steps``, which has the loss of each label of its rows, in their order."""
    on_host = _to_host(losses.detach(), device)
    sequences = [row.ids.copy() for row in rows]
    counts = [int((row.labels[1:] != IGNORED).sum()) for row in rows]

    def read() -> list[Scored]:
        parts = np.split(on_host.numpy(), list(itertools.accumulate(counts))[:-1])
        return [Scored(ids, float(part.sum()), len(part)) for ids, part in zip(sequences, parts, strict=True)]

    return read
