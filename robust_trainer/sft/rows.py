"""Checks on the raw rows: what truncation and the chat template take away before any batch exists."""

import collections
import copy
import re
import statistics
import traceback
from typing import Any

import datasets
import numpy as np
from jinja2 import TemplateError
from transformers import Trainer

from ..compat.preparation import Preparation, Row
from ..preflight.findings import CannotJudge, Findings
from .sample import Sample, draw, lengths, pick, scan, size
from .source import Source

_MOST_TOKENS = 150_000
_USUAL_ROLES = {"system", "user", "assistant", "tool"}
ANSWER_ROLES = ("assistant", "model", "gpt", "bot")
TEXT_COLUMNS = {"messages", "conversations", "prompt", "completion", "tools", "chat_template_kwargs"}


def check_truncation(found: Findings, source: Source, how: Preparation, in_child: bool) -> str | None:
    """Returns the remedy, if ``max_length`` takes whole answers away."""
    prepared = how.dataset
    total = size(source.dataset)
    limit = how.limit
    if source.dataset is None or how.skipped or prepared is source.dataset or not how.cuts:
        return None
    # Outside packing, the stored table has a row for each raw one, so only the full ones need tokenizing again.
    stored = None
    suspects = None if total is None else np.arange(total)
    if isinstance(prepared, datasets.Dataset) and not how.packs and prepared.data.num_rows == total:
        stored = prepared.data.column("input_ids")
        widths = lengths(stored)
        limit = limit or int(widths.max())
        if not how.collator_cuts and (longer := int((widths > limit).sum())):
            message = (
                f"{longer:,} of {total:,} rows are longer than max_length={limit}, which this trl applies only in its "
                "own collator. Cut them in yours, or in the dataset."
            )
            found.add("rows_uncut", "warning", message)
            return None
        suspects = np.flatnonzero(widths >= limit)
    if limit is None:
        return None
    if not in_child:
        if stored is not None:
            _report_full_rows(found, int((widths >= limit).sum()), total, how, sampled=False)
        return None
    indices = None if suspects is None else pick(suspects, how.sample_rows)
    needs = []
    read = 0
    lost = 0
    tokens = 0
    for row in draw(as_python(source.dataset), indices, how.sample_rows):
        ids, answer = how.uncut(row, source.formatting_func)
        kept = slice(-limit, None) if how.keeps_end else slice(limit)
        # The last token is spared: a tokenizer that cuts may put its EOS there.
        if indices and stored is not None and stored[indices[read]].as_py()[kept][:-1] != ids[kept][:-1]:
            _report_full_rows(found, int((widths >= limit).sum()), total, how, sampled=False)
            return None
        read = read + 1
        tokens = tokens + len(ids)
        if len(ids) > limit:
            needs.append(len(ids))
            lost += answer is not None and answer >= limit and not how.keeps_end
        if tokens > _MOST_TOKENS:
            break
    scale = 1 if suspects is None or not read else len(suspects) / read
    if suspects is not None:
        found.record("rows_truncated", round(len(needs) * scale), exact=scale == 1)
    if not needs:
        return None
    about = "" if scale == 1 else "About "
    of = f"the first {read}" if total is None else f"{total:,}"
    remedy = f"Raise max_length (the median such row needs {statistics.median_high(needs):,}) or shorten the rows."
    if cut := len(needs) - lost:
        part = "start" if how.keeps_end else "end"
        message = f"{about}{round(cut * scale):,} of {of} rows lose their {part} to max_length={limit}. {remedy}"
        found.add("answers_cut", "warning", message)
    if not lost:
        return None
    remedy = f"Their prompts fill max_length={limit}. {remedy}"
    found.add("answers_lost", "warning", f"{about}{round(lost * scale):,} of {of} rows lose the whole answer. {remedy}")
    return remedy


def check_collator_truncation(found: Findings, sample: Sample, total: int | None, how: Preparation) -> None:
    full = sum(len(ids) == how.limit for ids, _ in sample.sequences)
    if total is not None:
        found.record("rows_truncated", round(full * total / sample.rows), exact=how.limit is None)
    _report_full_rows(found, full, sample.rows, how, sampled=True)


def _report_full_rows(found: Findings, full: int, total: int | None, how: Preparation, sampled: bool) -> None:
    """For rows that can't be tokenized again. A few of them may fit exactly."""
    if how.limit and full:
        if not sampled:
            found.record("rows_truncated", full, exact=False)
        rows = f"{full:,} of {total:,} {'sampled ' * sampled}rows"
        message = f"{rows} fill max_length={how.limit}, so they were probably cut. Raise it or shorten the rows."
        found.add("answers_cut", "warning", message)


def drops_unlabelled(prepared: Any) -> bool:
    """Whether a stored row that is out of use has no label. The user may have selected rows too."""
    if not isinstance(prepared, datasets.Dataset):
        return False
    stored = datasets.Dataset(prepared.data, fingerprint="unused")
    labelled, whole = scan(stored, "labels", lambda values: values != -100)
    return whole and len(labelled) < len(stored)


def _is_plain(dataset: Any) -> bool:
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"


def as_python(dataset: Any) -> Any:
    return dataset.with_format(None) if _is_plain(dataset) else dataset


def check_conversations(found: Findings, trainer: Trainer, source: Source, how: Preparation) -> None:
    as_given = (how.skipped or how.dataset is source.dataset) and not how.in_collator
    own_collator = how.in_collator and not type(trainer.data_collator).__module__.startswith("trl.")
    if source.dataset is None or as_given or own_collator:
        return  # the user's code decides what a row means
    counts: collections.Counter[str] = collections.Counter()
    strange: set[str] = set()
    if _is_plain(dataset := source.dataset):
        wanted = sorted(TEXT_COLUMNS.intersection(dataset.column_names))
        if not wanted or "input_ids" in dataset.column_names:
            return
        dataset = dataset.with_format(None, columns=wanted if how.in_collator else None)  # decodes no image
    for row in draw(dataset, None, how.sample_rows):
        counts["rows"] += 1
        if turns := how.conversation(row, source.formatting_func):
            dropped = None if counts["answers_kept"] else _drops_answers(turns, row, how)
            counts["answers_kept"] += dropped is False
            counts["answers_dropped"] += dropped is True
            roles, drops_tools = _lost_in_template(turns, row, how, bool(dropped))
            strange |= roles
            answers = [turn for turn in turns if turn.get("role") == "assistant"]
            unanswered = not answers and all(turn.get("role") in _USUAL_ROLES for turn in turns)
            counts["unknown_roles"] += bool(roles)
            counts["tool_calls_dropped"] += drops_tools
            counts["empty_answers"] += unanswered or any(_is_empty(turn) for turn in answers)
        elif isinstance(row.get("completion"), str) and not source.formatting_func:
            counts["empty_answers"] += not row["completion"].strip()
    messages = {
        "unknown_roles": f"have roles that the chat template doesn't know: {', '.join(sorted(strange)[:5])}. "
        "Rename them to system, user or assistant, as load_sft_dataset does, or use a template that has them.",
        "tool_calls_dropped": "have tool calls or tool definitions that are missing from the rendered text. "
        "Use a chat template and a trl that support tools, or write them into the content.",
        "empty_answers": "have an empty answer or none, which teaches the model to say nothing. Filter them out.",
    }
    of = f"{counts['rows']} {'' if counts['rows'] == size(source.dataset) else 'sampled '}rows"
    if not counts["answers_kept"] and counts["answers_dropped"] > counts["rows"] / 2:
        refusal = (
            f"The chat template drops every answer: none of the {of} has one in its rendered text. Use a template that "
            f"renders the roles in the data ({', '.join(sorted(strange)[:5])}), or rename them to those that it knows."
        )
        found.add("answers_dropped", "error", refusal)
        del messages["unknown_roles"]
    for name, message in messages.items():
        if counts[name]:
            found.add(name, "warning", f"{counts[name]} of {of} {message}")


def template_failure(error: Exception) -> str | None:
    """What to tell the user, if the error is the chat template's. A template can raise any of Python's own."""
    trace = "".join(traceback.format_exception(error))  # has a worker process's frames too
    if not (isinstance(error, TemplateError) or 'File "<template>"' in trace or "chat template" in str(error).lower()):
        return None
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return f"The chat template fails on the data ({cause}). Mend the conversations, or use a template that takes them."


def _drops_answers(turns: list[Row], row: Row, how: Preparation) -> bool | None:
    """Whether the text is the same whatever the answers say, or None if the row can't tell."""
    answers = [turn for turn in turns if turn.get("role") in ANSWER_ROLES and not _is_empty(turn)]
    if not answers or isinstance(row.get(how.text_field), str):  # some versions prefer that text to the messages
        return None
    if any(turn.get("tool_calls") for turn in answers):
        return None
    changed = copy.deepcopy(turns)
    for turn in (turn for turn in changed if turn in answers):
        turn.update({name: "@answer@" for name, value in turn.items() if name != "role" and isinstance(value, str)})
        if isinstance(turn.get("content"), list):
            turn["content"] = [{"type": "text", "text": "@answer@"}]
    return changed != turns and how.render(changed, row) == how.render(turns, row)


def _is_empty(turn: Row) -> bool:
    if any(value for name, value in turn.items() if name not in ("role", "content", "name")):
        return False  # a tool call or reasoning
    content = turn.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return all(part.get("type") == "text" and not (part.get("text") or "").strip() for part in parts)


def _lost_in_template(turns: list[Row], row: Row, how: Preparation, drops_answers: bool) -> tuple[set[str], bool]:
    """Renders markers in place of the text, to see which turns and calls come through."""
    marked = copy.deepcopy(turns)
    calls: list[str] = []
    for index, turn in enumerate(marked):
        marker = f"@turn{index}@"
        in_parts = how.processor is not how.tokenizer or isinstance(turn.get("content"), list)
        turn["content"] = [{"type": "text", "text": marker}] if in_parts else marker
        for call in turn.get("tool_calls") or ():
            if isinstance(call, dict):
                calls.append(f"marked_call_{len(calls)}_")
                (call.get("function") or call)["name"] = calls[-1]
    text = how.render(marked, row)
    if "@turn" not in text and not drops_answers:
        raise CannotJudge("the chat template takes its text from somewhere other than the content.")
    template = str(how.template or how.processor.chat_template)
    roles = set()
    for index, turn in enumerate(turns):
        role = str(turn.get("role"))
        known = role in _USUAL_ROLES or re.search(rf"""['"]{re.escape(role)}\\?['"]""", template)
        if not known or (turn.get("content") and not turn.get("tool_calls") and f"@turn{index}@" not in text):
            roles.add(role)
    unused = row.get("tools") not in (None, "", "[]", []) and text == how.render(marked, {**row, "tools": None})
    return roles, unused or any(call not in text for call in calls)
