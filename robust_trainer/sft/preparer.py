"""Stands in front of trl's preparation of a dataset, and does what trl would get wrong."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
from transformers import Trainer

from .. import randomness
from ..compat import answers_only, mends, versions
from ..compat.chats import Row, chat_text
from ..compat.constructor import ConstructorArgs
from ..compat.fields import STOCK_FIELDS, read
from ..compat.mixed_tokens import joined, labelled_by_us, tokenized_by_trl
from ..compat.mixtures import is_mixed, parts_of
from ..compat.peeking import columns_of
from ..compat.tool_calls import CallCare, may_need_care, with_care
from ..errors import DataError
from ..findings import is_accepted
from ..options import names_in
from ..step.rows.bad import BadRow
from .refused_rows import refused_rows, rows_without_text
from .served.marks import intent_of
from .served.rows import ServedRows
from .served.sequences import Sequencer

SERVED = "not_as_served"
MENDED = "calls_garbled"
_MOST_CHARACTERS_A_TOKEN = 100  # On average over a prompt, with room to spare.


@dataclass(frozen=True)
class Request:
    """One call of ``_prepare_dataset``. Every trl takes the dataset first, and the tokenizer second."""

    arguments: dict[str, Any]

    @property
    def dataset(self) -> Any:
        return next(iter(self.arguments.values()))

    @property
    def processor(self) -> Any:
        return list(self.arguments.values())[1]

    def of(self, dataset: Any) -> "Request":
        """The same call for another dataset."""
        return Request({**self.arguments, next(iter(self.arguments)): dataset})

    def to(self, stock: Callable[..., Any], dataset: Any, processor: Any, **changes: object) -> Any:
        _, _, *rest = {**self.arguments, **changes}.items()
        return stock(dataset, processor, **dict(rest))


@dataclass
class Prepared:
    """A dataset as it was prepared, and how."""

    request: Request
    rows: Any  # Those of the request that could be tokenized.
    refused: list[BadRow]
    care: CallCare | None
    sequencer: Sequencer | None  # If it was served.

    @property
    def numbers(self) -> np.ndarray:
        """The place of each of ``rows`` in the dataset that was given."""
        return np.delete(np.arange(len(self.request.dataset)), np.array([bad.number for bad in self.refused], int))


class Preparer:
    """Prepares conversations as they are served, mends their tool calls, and leaves out those that can't be rendered.

    ``cures`` names which of the first two it does.
    """

    def __init__(self, given: ConstructorArgs) -> None:
        accepted = names_in(getattr(given.config, "accept_findings", None))
        wanted = [SERVED, MENDED] if given.answers_only else [MENDED]
        self.cures = [name for name in wanted if not is_accepted(name, accepted)]
        self._settings = given.settings
        self._limit = given.limit
        self._has_own_format = given.has_own_format
        self._labels_every_set = given.labels_mixture
        self.splits_for_several_ranks = False  # Whether a conversation is one row only as long as there is one rank.

    def prepare(
        self, trainer: Trainer, stock: Callable[..., Any], request: Request, is_trained: bool
    ) -> tuple[Any, Prepared | None]:
        """Returns the prepared rows, and for conversations, or if rows are left out, a record of how they were made."""
        is_mixture = is_mixed(request.dataset) and not self._has_own_format
        if is_mixture or self._labels_every_set:
            return self._prepare_mixture(trainer, stock, request, is_trained)
        return self._prepare_one_shape(trainer, stock, request, is_trained)

    def _prepare_mixture(
        self, trainer: Trainer, stock: Callable[..., Any], request: Request, is_trained: bool
    ) -> tuple[Any, Prepared]:
        """Each shape is tokenized as it would be alone. Then trl cuts and packs the whole."""
        tokenize = functools.partial(tokenized_by_trl, stock)
        if not answers_only.TRL_TAKES_MASKS:
            tokenize = functools.partial(labelled_by_us, self._settings, self._limit)
        whole = Prepared(request, request.dataset, [], None, None)
        parts = []
        kept_places = []
        for places, part in parts_of(request.dataset):
            rows, record = self._prepare_one_shape(trainer, tokenize, request.of(part), is_trained)
            parts.append(rows)
            kept_places.append(places[record.numbers] if record else places)
            if record:
                whole.refused += [bad._replace(number=int(places[bad.number])) for bad in record.refused]
                whole.care = whole.care or record.care
                whole.sequencer = whole.sequencer or record.sequencer
        if whole.refused:
            whole.rows = request.dataset.select(whole.numbers)
        rows = joined(parts, kept_places)
        return request.to(stock, rows, request.processor) if answers_only.TRL_TAKES_MASKS else rows, whole

    def _prepare_one_shape(
        self, trainer: Trainer, stock: Callable[..., Any], request: Request, is_trained: bool
    ) -> tuple[Any, Prepared | None]:
        dataset = request.dataset
        is_tokenized = SERVED in self.cures and _is_tokenized_stream(dataset)
        if is_tokenized or not answers_only.may_hold_conversations(dataset):
            return self._prepare_texts(stock, request)
        care = CallCare.of(dataset, request.processor) if MENDED in self.cures and may_need_care(dataset) else None
        sequencer = self.sequencer(request.processor, care)
        make = functools.partial(self._made, trainer, stock, request, care, sequencer, is_trained)
        refused = []
        # trl's ranks take turns, and would lose step with each other if one of them failed and began again.
        looks_first = self._settings.world_size > 1 and sequencer is None
        failure = None
        if not looks_first:
            try:
                return make(dataset), Prepared(request, dataset, [], care, sequencer)
            except Exception as error:
                failure = error
        if isinstance(dataset, datasets.Dataset) and (sequencer or not self._has_own_format):
            refused = _refused(dataset, sequencer.chat if sequencer else _renderer(request.processor, care), failure)
        if failure and not refused:
            raise failure
        prepared = Prepared(request, dataset, refused, care, sequencer)
        prepared.rows = dataset.select(prepared.numbers) if refused else dataset
        return make(prepared.rows), prepared

    def _prepare_texts(self, stock: Callable[..., Any], request: Request) -> tuple[Any, Prepared | None]:
        dataset = request.dataset
        text_field = read(self._settings, "dataset_text_field") or "text"
        if self._has_own_format or not (refused := rows_without_text(dataset, text_field)):
            return request.to(stock, dataset, request.processor), None
        prepared = Prepared(request, dataset, refused, None, None)
        prepared.rows = dataset.select(prepared.numbers)
        return request.to(stock, prepared.rows, request.processor), prepared

    def sequencer(self, processor: Any, care: CallCare | None) -> Sequencer | None:
        if SERVED not in self.cures or (intent := intent_of(processor)).leaves_answers_out:
            return None
        trains_prompts = read(self._settings, "completion_only_loss") is False
        return Sequencer(processor, care or CallCare(), trains_prompts, intent.trains_last_space)

    def _made(
        self,
        trainer: Trainer,
        stock: Callable[..., Any],
        request: Request,
        care: CallCare | None,
        sequencer: Sequencer | None,
        is_trained: bool,
        dataset: Any,
    ) -> Any:
        if sequencer is None:
            if read(self._settings, "assistant_only_loss") and hasattr(trainer, "chat_template"):
                trainer.chat_template = trainer.chat_template or answers_only.trls_template(request.processor)
            return request.to(stock, dataset, with_care(request.processor, care) if care else request.processor)
        keeps_end = "truncation_mode" in STOCK_FIELDS and self._settings.truncation_mode == "keep_end"
        if self._limit and not (keeps_end or request.arguments.get("packing")):
            sequencer.longest_prompt = self._limit * _MOST_CHARACTERS_A_TOKEN
        release = versions.stack_versions().get("robust_trainer", "")
        served = ServedRows(sequencer, mends.kept_part(self._limit, keeps_end), release)
        # For Liger, some releases of trl remove every column that they don't know.
        keeps_rows = is_trained and not (request.arguments.get("packing") or read(self._settings, "use_liger_kernel"))
        if keeps_rows and self._is_dispatched(dataset):
            self.splits_for_several_ranks = True
            keeps_rows = self._settings.world_size == 1
        rows = served.of(dataset, keeps_rows, read(self._settings, "dataset_num_proc"))
        if not answers_only.TRL_TAKES_MASKS:
            return rows
        return request.to(stock, rows, request.processor, formatting_func=None)

    def _is_dispatched(self, dataset: Any) -> bool:
        """Whether rank 0 cuts batches up for the others, so that none may have more sequences than rows."""
        dispatches = getattr(getattr(self._settings, "accelerator_config", None), "dispatch_batches", None)
        return isinstance(dataset, datasets.IterableDataset) if dispatches is None else dispatches


def request_of(stock: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]) -> Request:
    return Request(dict(inspect.signature(stock).bind(*args, **kwargs).arguments))


def _is_tokenized_stream(dataset: Any) -> bool:
    return isinstance(dataset, datasets.IterableDataset) and "input_ids" in columns_of(dataset)


def _renderer(processor: Any, care: CallCare | None) -> Callable[[Row], object]:
    return functools.partial(chat_text, with_care(processor, care) if care else processor)


def _refused(dataset: datasets.Dataset, render: Callable[[Row], object], failure: Exception | None) -> list[BadRow]:
    """Without a ``failure``, too many such rows are left for trl to judge, which may read them in another way."""
    with contextlib.nullcontext() if failure else contextlib.suppress(DataError), randomness.preserved():
        return refused_rows(dataset, render)
    return []
