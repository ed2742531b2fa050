"""Checks of the batches that the model will be fed: their labels, their token ids, and what attends to what."""

import contextlib
import itertools
from typing import Any

import datasets
import numpy as np
import torch
from transformers import PreTrainedModel

from ..compat import preparation as upstream
from ..formats import ELISION
from ..preflight.result import CannotJudge, PreflightResult
from ..step.pieces import IGNORED
from . import intent
from .conversations import template_failure
from .examined import Examined
from .sample import Sample, collate, pick, scan


def check_row_count(result: PreflightResult, data: Examined) -> None:
    """trl drops the rows that have no label, and may so drop all."""
    given = data.given_rows
    kept = data.kept_rows
    packs = data.preparation.packs
    dropped = 0
    result.summary["rows_read"] = kept if data.source.dataset is None and not packs else given
    if given is not None and kept is not None and kept <= given and not packs:
        dropped = given - kept
        result.summary["rows_dropped"] = dropped
    if kept == 0 and given:
        cause = f"All {given:,} rows were dropped, so there is no label to learn from."
        result.add("no_labels", f"{cause} {data.remedy_for_no_labels}")
    elif kept == 0:
        cause = "The dataset is empty, so there is no label to learn from."
        result.add("no_labels", f"{cause} Check its path and its filters.")
    elif given and dropped and not data.truncation_remedy and (bare := _count_unlabelled(data.preparation.dataset)):
        cause = f"{dropped:,} of {given:,} rows were dropped for having no label."
        is_severe = data.may_run_user_code and _are_most_unmeant(data, min(bare, dropped), given)
        result.add("rows_dropped", f"{cause} {data.remedy_for_no_labels}", certain=is_severe)


def _count_unlabelled(prepared: Any) -> int:
    """How many stored rows have no label, in use or not. The user may have selected rows too."""
    if not isinstance(prepared, datasets.Dataset):
        return 0
    stored = datasets.Dataset(prepared.data, fingerprint="unused")
    labelled, is_whole = scan(stored, "labels", lambda values: values != IGNORED)
    return len(stored) - len(labelled) if is_whole else 0


def _are_most_unmeant(data: Examined, bare: int, total: int) -> bool:
    """Whether most rows have no label, apart from those that the user has masked."""
    return intent.is_most(bare, total) and intent.is_most(bare - intent.share_masked_by_user(data) * total, total)


def take_sample(result: PreflightResult, data: Examined) -> None:
    """Has the real collator make some batches, for the checks that follow."""
    if not data.may_run_user_code:
        return
    try:
        data.sample = collate(data.trainer, data.preparation, getattr(data.preparation.tokenizer, "pad_token_id", None))
    except Exception as error:  # Streams and some collators meet the template only now.
        if not (failure := template_failure(error)):
            raise
        result.add("template_fails", failure)


def summarise(result: PreflightResult, data: Examined, sample: Sample) -> None:
    """Fills in the summary's shares and its example."""
    tokenizer = data.preparation.tokenizer
    result.summary["rows_sampled"] = sample.rows
    if not (tokens := sum(len(ids) for ids, _ in sample.sequences)):
        return
    trained_share = sum(int(trained.sum()) for _, trained in sample.sequences) / tokens
    result.record("trained_share", trained_share, exact=sample.rows == data.kept_rows)
    if not upstream.groups_by_length(data.trainer.args):  # else the run's batches are nothing like random ones
        result.record("padding_share", 1 - tokens / sum(rows * width for rows, width in sample.shapes), exact=False)
    ids, trained = next((pair for pair in sample.sequences if pair[1].any()), sample.sequences[0])
    pieces = []
    known = len(tokenizer)
    for is_trained, run in itertools.groupby(zip(ids.tolist(), trained.tolist(), strict=True), lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run if 0 <= token < known])
        pieces.append([text if len(text) <= 300 else f"{text[:150]}{ELISION}{text[-150:]}", is_trained])
    result.summary["example"] = pieces if len(pieces) <= 12 else [*pieces[:8], [ELISION, False], *pieces[-3:]]


def check_labels(result: PreflightResult, data: Examined, sample: Sample) -> None:
    if not sample.sequences:
        raise CannotJudge("the collator returns no labels in the shape of input_ids.")
    remedy = data.remedy_for_no_labels
    bare = sum(not trained.any() for _, trained in sample.sequences)
    # One cause needs one stop, and one name to accept it.
    is_severe = not result.acts_on("answers_lost") and _are_most_unmeant(data, bare, len(sample.sequences))
    if bare == len(sample.sequences):
        _search_for_labels(result, data, sample, is_severe)
    elif bare and not data.preparation.packs:
        message = f"{bare} of {len(sample.sequences)} sampled rows have no label to learn from. {remedy}"
        result.add("rows_without_labels", message, certain=is_severe)


def _search_for_labels(result: PreflightResult, data: Examined, sample: Sample, is_severe: bool) -> None:
    """No sampled row has a label. The stored columns may show whether another does."""
    remedy = data.remedy_for_no_labels
    total = data.kept_rows
    if sample.rows == total:
        result.add("no_labels", f"All {total:,} rows have no label to learn from. {remedy}")
        return
    opening = f"All {sample.rows} sampled rows have no label to learn from"
    scans = [
        scan(data.preparation.dataset, name, lambda values, masked=masked: values != masked)
        for name, masked in upstream.MASK_COLUMNS.items()
    ]
    others = min((rows for rows, _ in scans if len(rows)), key=len, default=np.arange(0))
    if any(is_whole and not len(rows) for rows, is_whole in scans):
        result.add("no_labels", f"{opening}, and neither has any other of the {total:,}. {remedy}")
    elif len(others) and any(trained.any() for _, trained in _collated(data, others).sequences):
        message = f"{opening}; {len(others):,} of {total:,} have one. {remedy}"
        result.add("rows_without_labels", message, certain=is_severe)
    elif total is None or sample.rows < upstream.ROWS // 8:
        result.add("rows_without_labels", f"{opening}, though other rows may. {remedy}", certain=is_severe)
    else:
        caveat = "If rare rows outside the sample do have labels, keep only those."
        result.add("no_labels", f"{opening}, out of {total:,}. {remedy} {caveat}")


def _collated(data: Examined, rows: np.ndarray) -> Sample:
    return collate(data.trainer, data.preparation, None, pick(rows))


def check_token_ids(result: PreflightResult, data: Examined) -> None:
    count = _embedding_size(data.model)
    dataset = data.preparation.dataset
    # Some models swap placeholders for image or audio features before they look anything up.
    settings = vars(data.model.config).items()
    media = [value for name, value in settings if name.startswith(("image_token", "video_token", "audio_token"))]

    def beyond(ids: set[int]) -> list[int]:
        return sorted(token for token in ids if not 0 <= token < count and token not in media)

    rows, is_whole = scan(dataset, "input_ids", lambda values: (values >= count) | (values < 0))
    remedy = "Use the model's own tokenizer, or call model.resize_token_embeddings(len(tokenizer)) after adding tokens."
    where = f" ({len(rows):,} stored rows hold such ids, the first at index {rows[0]})" if len(rows) else ""
    # Only what comes out of the collator is certain: it may cut or map the stored ids.
    if data.sample is None:
        if len(rows):
            message = f"Token ids lie outside the embedding of {count:,}{where}. {remedy}"
            result.add("token_ids", message, certain=False)
        return
    bad = beyond(data.sample.ids) or (beyond(_collated(data, rows).ids) if len(rows) else [])
    if bad and (bad[-1] >= 0 or data.sample.is_text):
        result.add("token_ids", f"Token id {bad[-1]} is outside the embedding of {count:,}{where}. {remedy}")
    elif not is_whole and "input_ids" in (getattr(dataset, "column_names", None) or ()):
        raise CannotJudge("only part of the data was searched for ids beyond the embedding.")


def _embedding_size(model: PreTrainedModel) -> int:
    tables = [module for module in model.get_input_embeddings().modules() if isinstance(module, torch.nn.Embedding)]
    # num_embeddings outlasts sharding, and the weight is right where it was replaced by hand.
    sizes = {max(table.num_embeddings, len(table.weight) if table.weight.ndim == 2 else 0) for table in tables}
    if len(sizes) != 1:
        raise CannotJudge("the model has no single embedding table.")
    return sizes.pop()


def check_double_bos(result: PreflightResult, data: Examined, sample: Sample) -> None:
    bos = data.preparation.tokenizer.bos_token_id
    total = len(sample.sequences)
    start = [bos] * (_count_template_bos(data) + 1)
    if doubled := sum(ids[: len(start)].tolist() == start for ids, _ in sample.sequences):
        message = f"{doubled} of {total} sampled rows start with two BOS tokens."
        if _is_bos_added(data, sample):
            result.add("double_bos", f"{message} Their text has one, and the tokenizer adds another.")
        else:
            remedy = "Take it out of the text or the template, so that only the tokenizer adds one."
            result.add("double_bos", f"{message} {remedy}", certain=False)


def _count_template_bos(data: Examined) -> int:
    """How many BOS a prompt starts with at inference. A template may open its turns with that token too."""
    preparation = data.preparation
    tokenizer = preparation.tokenizer
    with contextlib.suppress(Exception):  # It may have no template, or one that wants other turns.
        if preparation.template or preparation.processor.chat_template:
            prompt = preparation.render([{"role": "user", "content": "?"}], {})
            if tokenizer(prompt, add_special_tokens=False)["input_ids"][:2] == [tokenizer.bos_token_id] * 2:
                return 2
    return 1


def _is_bos_added(data: Examined, sample: Sample) -> bool:
    """Whether the first BOS is the tokenizer's, in rows that trl tokenized and whose starts are known."""
    preparation = data.preparation
    tokenizer = preparation.tokenizer
    is_wrapped = preparation.packs and "position_ids" not in sample.keys
    if preparation.in_collator or is_wrapped or intent.is_tokenized_by_user(data):
        return False
    if data.training is not None and intent.is_tokenized_by_user(data.training):  # The cure would reach those too.
        return False
    return tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


def check_attention(result: PreflightResult, data: Examined) -> None:
    """Finds packing that leaves no mark of where rows start. Where there is one, the audit tries whether it holds."""
    sample = data.sample
    preparation = data.preparation
    if sample and preparation.packs and not preparation.skipped and "position_ids" not in sample.keys:
        opening = f"Packing joins rows in each of the {sample.rows} sampled sequences"
        cause = 'nothing marks where they start. Use packing_strategy="bfd" on a trl that has it'
    elif sample is None and preparation.packs and not preparation.cuts:
        opening = "Packing joins rows"
        cause = 'nothing marks where they start. Use a trl with packing_strategy="bfd"'
    else:
        return
    message = f"{opening}, and they attend to each other: {cause}, or turn off packing and padding_free."
    result.add("rows_leak", message, certain=False)  # It is what was asked for.
