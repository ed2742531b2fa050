"""Checks of what ``max_length`` takes away from the rows."""

import statistics
from dataclasses import dataclass, field

import datasets
import numpy as np
import pyarrow as pa

from ..compat.adapter import row_order
from ..compat.mends import EARLIER_LENGTHS
from ..preflight.result import PreflightResult
from .examined import Examined
from .intent import is_most
from .sample import Sample, as_python, collate, draw, lengths, pick, scan

_MOST_TOKENS = 150_000


@dataclass
class _Reread:
    """What tokenizing some rows again, without a limit, has shown."""

    rows: int = 0
    lengths_needed: list[int] = field(default_factory=list)  # Of those that are too long.
    answers_lost: int = 0


def check_rows(result: PreflightResult, data: Examined) -> None:
    """For rows that trl has cut while it prepared them."""
    preparation = data.preparation
    dataset = preparation.dataset
    total = data.given_rows
    limit = preparation.limit
    is_as_given = data.source.dataset is None or preparation.skipped or dataset is data.source.dataset
    if is_as_given or preparation.in_collator or not preparation.cuts:
        return
    stored = None
    suspects = None if total is None else np.arange(total)
    # Outside packing, the stored table has a row for each raw one, so only the full ones need tokenizing again.
    if isinstance(dataset, datasets.Dataset) and not preparation.packs and dataset.data.num_rows == total:
        stored = dataset.data.column("input_ids")
        widths = lengths(stored)
        limit = limit or int(widths.max())
        if not preparation.collator_cuts and (longer := int((widths > limit).sum())):
            message = (
                f"{longer:,} of {total:,} rows are longer than max_length={limit}, which this trl applies only in its "
                "own collator."
            )
            result.add("rows_uncut", message, certain=data.may_run_user_code and _passes_long_rows(data, limit))
            return
        suspects = np.union1d(np.flatnonzero(widths >= limit), _with_cut_sequences(dataset, limit))
    if limit is None:
        return
    compared = None if data.source.sequencer else stored  # A row may store another sequence than its longest.
    reread = _reread(data, limit, suspects, compared) if data.may_run_user_code else None
    if reread is not None:
        _report_cut_rows(result, data, limit, suspects, reread)
    elif stored is not None and suspects is not None and len(suspects) and preparation.limit:
        result.record("rows_truncated", len(suspects), exact=False)
        _report_full_rows(result, f"{len(suspects):,} of {total:,} rows", limit)


def _with_cut_sequences(dataset: datasets.Dataset, limit: int) -> np.ndarray:
    """The stored conversations of which an earlier sequence is full, or was left without a label."""
    stored = datasets.Dataset(dataset.data, fingerprint="unused")
    rows, _ = scan(stored, EARLIER_LENGTHS, lambda widths: (widths == 0) | (widths >= limit))
    return rows


def _passes_long_rows(data: Examined, limit: int) -> bool:
    """Whether the longest row comes out of the collator too long. It may cut rows in its own way."""
    dataset = data.preparation.dataset
    longest = int(lengths(dataset.data.column("input_ids"))[row_order(dataset)].argmax())
    return any(len(ids) > limit for ids, _ in collate(data.trainer, data.preparation, None, [longest]).sequences)


def _reread(data: Examined, limit: int, suspects: np.ndarray | None, stored: pa.ChunkedArray | None) -> _Reread | None:
    """None if that doesn't give the tokens that are stored, so that nothing can be concluded."""
    preparation = data.preparation
    indices = None if suspects is None else pick(suspects, preparation.sample_rows)
    kept = slice(-limit, None) if preparation.keeps_end else slice(limit)
    reread = _Reread()
    tokens = 0
    for row in draw(as_python(data.source.dataset), indices, preparation.sample_rows):
        ids, answer_start = preparation.uncut(row, data.source.formatting_func)
        # The last token is not compared: a tokenizer that cuts may put its EOS there.
        if indices and stored is not None and stored[indices[reread.rows]].as_py()[kept][:-1] != ids[kept][:-1]:
            return None
        reread.rows += 1
        if len(ids) > limit:
            reread.lengths_needed.append(len(ids))
            reread.answers_lost += answer_start is not None and answer_start >= limit and not preparation.keeps_end
        tokens += len(ids)
        if tokens > _MOST_TOKENS:
            break
    return reread


def _report_cut_rows(
    result: PreflightResult, data: Examined, limit: int, suspects: np.ndarray | None, reread: _Reread
) -> None:
    scale = 1 if suspects is None or not reread.rows else len(suspects) / reread.rows
    too_long = len(reread.lengths_needed)
    if suspects is not None:
        result.record("rows_truncated", round(too_long * scale), exact=scale == 1)
    if not too_long:
        return

    def share(count: int) -> str:
        about = "" if scale == 1 else "About "
        whole = f"the first {reread.rows}" if data.given_rows is None else f"{data.given_rows:,}"
        return f"{about}{round(count * scale):,} of {whole} rows"

    median = statistics.median_high(reread.lengths_needed)
    remedy = f"Raise max_length (the median such row needs {median:,}) or shorten the rows."
    if cut := too_long - reread.answers_lost:
        part = "start" if data.preparation.keeps_end else "end"
        result.add("answers_cut", f"{share(cut)} lose their {part} to max_length={limit}. {remedy}")
    if reread.answers_lost:
        data.truncation_remedy = f"Their prompts fill max_length={limit}. {remedy}"
        message = f"{share(reread.answers_lost)} lose the whole answer. {data.truncation_remedy}"
        is_severe = is_most(reread.answers_lost * scale, data.given_rows or reread.rows)
        result.add("answers_lost", message, certain=is_severe)


def check_sample(result: PreflightResult, data: Examined, sample: Sample) -> None:
    """For rows that only the collator tokenizes, as those with images."""
    limit = data.preparation.limit
    if not data.preparation.in_collator:
        return
    full = sum(len(ids) == limit for ids, _ in sample.sequences)
    if data.kept_rows is not None:
        result.record("rows_truncated", round(full * data.kept_rows / sample.rows), exact=limit is None)
    if limit and full:
        _report_full_rows(result, f"{full:,} of {sample.rows:,} sampled rows", limit)


def _report_full_rows(result: PreflightResult, rows: str, limit: int) -> None:
    """For rows that can't be tokenized again. A few of them may fit exactly."""
    message = f"{rows} fill max_length={limit}, so they were probably cut. Raise it or shorten the rows."
    result.add("answers_cut", message)
