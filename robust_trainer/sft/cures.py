"""The cures for what preflight finds in the data. Each works in the collator, so the stored rows stay as they are."""

import itertools

import datasets
from transformers import Trainer

from .. import randomness
from ..compat.answers_only import TURN_COLUMNS
from ..compat.masks import mending_of, pass_columns
from ..compat.preparation import Preparation, evaluation_sets
from .conversations import TEXT_COLUMNS
from .sample import as_python
from .source import Source
from .stop_tokens import stop_tokens_of
from .weights import TurnMask


def cut_rows(source: Source, trainer: Trainer) -> bool:
    preparation = Preparation(trainer, source.settings)
    mending_of(trainer, preparation).cut_to = preparation.limit
    return True


def drop_second_bos(source: Source, trainer: Trainer) -> bool:
    preparation = Preparation(trainer, source.settings)
    mending_of(trainer, preparation).single_bos = preparation.tokenizer.bos_token_id
    return True


def lay_masks(source: Source, trainer: Trainer) -> bool:
    preparation = Preparation(trainer, source.settings)
    mending = mending_of(trainer, preparation)
    pass_columns(trainer, mending, mending.own_masks)
    mending.lays_masks = True
    return True


def label_eos(source: Source, trainer: Trainer) -> bool:
    preparation = Preparation(trainer, source.settings)
    pad = preparation.tokenizer.pad_token_id
    if pad not in stop_tokens_of(trainer.model, preparation):
        return False
    mending_of(trainer, preparation).padding_eos = pad
    return True


def mask_turns(source: Source, trainer: Trainer) -> bool:
    preparation = Preparation(trainer, source.settings)
    mask = TurnMask(preparation, source.formatting_func)
    columns = getattr(preparation.dataset, "column_names", None)  # A stream may not know them.
    holds_turns = not preparation.packs and (columns is None or any(name in columns for name in TURN_COLUMNS))
    if holds_turns:
        pass_columns(trainer, mending_of(trainer, preparation), sorted(TEXT_COLUMNS))
    elif not _index(mask, source):
        return False
    mending_of(trainer, preparation).turn_mask = mask
    return True


def _index(mask: TurnMask, source: Source) -> bool:
    if not isinstance(source.dataset, datasets.Dataset):
        return False
    given = [source.dataset, *evaluation_sets(source.evaluation).values()]
    tables = [as_python(rows) for rows in given if isinstance(rows, datasets.Dataset)]
    with randomness.preserved():
        return mask.index(itertools.chain.from_iterable(tables))


CURES = {
    "rows_uncut": cut_rows,
    "double_bos": drop_second_bos,
    "masks_lost": lay_masks,
    "eos_never_trained": label_eos,
    "weight_ignored": mask_turns,
}
