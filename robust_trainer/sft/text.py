"""Checks that the text which is trained on is the text that was meant: answers, their prompts, and masks."""

import collections
import re
from collections.abc import Iterator
from typing import Any

import datasets
import numpy as np

from ..compat.answers_only import ANSWER_ROLES
from ..compat.masks import as_collated
from ..compat.overrides import overrides
from ..compat.preparation import Preparation, Row, trained_tokens
from ..preflight.result import PreflightResult
from .examined import Examined
from .sample import Sample, as_python, draw, pick
from .served.checks import check_reasoning
from .source import Source, origins

_MOST_TOKENS = 50_000
_ANSWER_FIELDS = ("reasoning_content", "reasoning", "thinking", "content")
_TAG = re.compile(r"</?(?:think|thinking|reasoning)>")  # Templates split an answer at these, and write them anew.


def _given_rows(source: Source, preparation: Preparation) -> Iterator[Row]:
    """Those that the sampled batches were made of, where that can be told."""
    places = origins(source.dataset, preparation)
    indices = None if places is None else places[pick(range(len(places)), preparation.sample_rows)].tolist()
    return draw(as_python(source.dataset), indices, preparation.sample_rows)


def check_answers(result: PreflightResult, data: Examined, sample: Sample) -> None:
    source = data.source
    preparation = data.preparation
    if result.has("answers_dropped"):  # That is the cause of whatever would be found here.
        return
    if (
        source.dataset is None
        or preparation.skipped
        or preparation.in_collator
        or preparation.dataset is source.dataset
    ):
        return
    if source.sequencer:  # Then each answer is labelled after its own prompt.
        check_reasoning(result, source.sequencer, _given_rows(source, preparation))
        return
    collated = {tuple(ids.tolist()): ids[trained].tolist() for ids, trained in sample.sequences if trained.any()}
    counts: collections.Counter[str] = collections.Counter()
    examples: dict[str, str] = {}
    for row in _given_rows(source, preparation):
        turns = None if "input_ids" in row else preparation.conversation(row, source.formatting_func)
        is_pair = isinstance(row.get("completion"), str) and isinstance(row.get("prompt"), str)
        if not turns and (not is_pair or source.formatting_func or "input_ids" in row or preparation.text_field in row):
            continue
        ids, _ = preparation.uncut(row, source.formatting_func)
        seen = as_collated(data.trainer.data_collator, {"input_ids": ids})["input_ids"]
        is_cut = len(ids) > (preparation.limit or len(ids))
        labels = None if is_cut else collated.get(tuple(seen))
        faults = _faults(row, turns, ids, labels, preparation)
        if turns:
            counts.update(_last_answer(row, turns, "answer_not_rendered" in faults, preparation))
        counts.update(["rows", *faults])
        counts["tokens"] += len(ids)
        examples = faults | examples
        if counts["tokens"] > _MOST_TOKENS:
            break
    if counts["prompt_merges"] <= counts["rows"] / 2:  # An odd answer may well merge with the end of its prompt.
        examples.pop("prompt_merges", None)
    messages = {
        "answer_not_rendered": "have an answer or reasoning that the chat template leaves out, such as {}. Set "
        "assistant_only_loss=True, which trains each answer after its own prompt, or use a template that keeps it.",
        "answer_not_labelled": "have an answer that is in the batch but not wholly among the labels, such as {}. Check "
        "the collator's templates, the chat template's generation block, and that the prompt ends between two tokens.",
        "weight_ignored": "train on an answer that has weight 0, such as {}. trl ignores weights, so set "
        "assistant_only_loss=True.",
        "prompt_differs": "train their answer after another prompt than inference will give: {}. Make the chat "
        "template's generation prompt, and the start of the answers, agree.",
        "prompt_merges": "train their answer after other tokens than inference will give: {}. End the prompt between "
        "two tokens, with no trailing space, and let only the template add special tokens.",
    }
    loses_most = counts["last_lost"] > counts["rows"] / 2 or counts["reasoning_lost"] > counts["reasoning"] / 2
    for name, example in examples.items():
        message = f"{counts[name]} of {counts['rows']} sampled rows {messages[name].format(example)}"
        is_certain = {"answer_not_rendered": loses_most, "weight_ignored": not sample.has_other_labels}.get(name, False)
        if is_certain or not result.has("unknown_roles"):  # That would be the cause, and has been said.
            result.add(name, message, certain=is_certain)


def _last_answer(row: Row, turns: list[Row], may_be_lost: bool, preparation: Preparation) -> list[str]:
    """What to count of the final turn's content: whether it has reasoning, and whether the template ignores a part.

    Templates strip the reasoning of earlier turns by design, and one that rewords a text has not lost it.
    """
    last = turns[-1]
    if last.get("role") != "assistant" or isinstance(row.get(preparation.text_field), str):
        return []
    pieces = list(_texts({"content": last.get("content")}))
    has_reasoning = len(pieces) > 1 and bool(_TAG.search(str(last["content"])))

    def is_ignored(piece: str) -> bool:
        changed = {**last, "content": _with_mark(last["content"], piece)}
        return preparation.render([*turns[:-1], changed], row) == preparation.render(turns, row)

    is_lost = may_be_lost and any(map(is_ignored, pieces))
    facts = {"reasoning": has_reasoning, "last_lost": is_lost, "reasoning_lost": has_reasoning and is_lost}
    return [name for name, holds in facts.items() if holds]


def _with_mark(content: Any, piece: str) -> Any:
    if isinstance(content, str):
        return content.replace(piece, f"{piece}@mark@")
    return [{**part, "text": _with_mark(part["text"], piece)} if part.get("text") else part for part in content]


def _faults(
    row: Row, turns: list[Row] | None, ids: list[int], labels: list[int] | None, preparation: Preparation
) -> dict[str, str]:
    """An example of each fault that the row has, by name.

    ``labels`` is None for a row that was cut or packed, or has none, which other checks report.
    """
    tokenizer = preparation.tokenizer
    faults = {}

    def decoded(tokens: list[int]) -> str:
        return _squeezed(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def is_labelled(text: str) -> bool:
        # A tokenizer may lower the case, or lack a word.
        return _squeezed(text) in learned or decoded(_ids(tokenizer, text)) in learned

    learned = decoded(labels or [])
    if turns:
        first = len(row["prompt"]) if isinstance(row.get("prompt"), list) else 0
        answers = [at for at, turn in enumerate(turns) if at >= first and turn.get("role") in ANSWER_ROLES]
        whole = preparation.render(turns, row)
        rendered = _squeezed(whole)
        wanted = [text for at in answers if turns[at].get("weight") != 0 for text in _texts(turns[at])]
        unwanted = [text for at in answers if turns[at].get("weight") == 0 for text in _texts(turns[at])]
        for text in wanted:
            if _squeezed(text) not in rendered:
                faults["answer_not_rendered"] = _shown(text)
        wanted = [text for text in wanted if _squeezed(text) in rendered]
        for text in unwanted:
            if labels and is_labelled(text) and rendered.count(_squeezed(text)) == 1:
                faults["weight_ignored"] = _shown(text)
        asks = answers and answers[-1] and turns[answers[-1] - 1].get("role") not in ANSWER_ROLES
        prompt = preparation.render(turns[: answers[-1]], row, add_generation_prompt=True) if asks else ""
        prompt_ids = _ids(tokenizer, prompt)
    else:
        wanted = [row["completion"]]
        prompt = row["prompt"]
        whole = row["prompt"] + row["completion"]
        prompt_ids = tokenizer(prompt, add_special_tokens=preparation.special_tokens, verbose=False)["input_ids"]
        prompt_ids = prompt_ids[:-1] if prompt_ids[-1:] == [tokenizer.eos_token_id] else prompt_ids
    for text in wanted:
        if labels and prompt and not is_labelled(text):
            faults["answer_not_labelled"] = _shown(text)
    if not whole.startswith(prompt):
        faults["prompt_differs"] = _divergence(prompt, whole)
    elif ids[: len(prompt_ids)] != prompt_ids and ids[:2] != [tokenizer.bos_token_id] * 2:  # That is double_bos.
        spelled = (" ".join(map(str, tokenizer.convert_ids_to_tokens(one))) + " " for one in (prompt_ids, ids))
        faults["prompt_merges"] = _divergence(*spelled)
    return faults


def _ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _texts(turn: Row) -> Iterator[str]:
    for value in map(turn.get, _ANSWER_FIELDS):
        parts = [part.get("text") for part in value if isinstance(part, dict)] if isinstance(value, list) else [value]
        yield from (piece for part in parts if isinstance(part, str) for piece in _TAG.split(part) if piece.strip())


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _shown(text: str) -> str:
    return repr(text.strip()[:60])


def _divergence(prompt: str, whole: str) -> str:
    at = next((at for at, pair in enumerate(zip(prompt, whole, strict=False)) if pair[0] != pair[1]), len(whole))
    shown = slice(max(at - 25, 0), at + 25)
    return f"it has {prompt[shown]!r} where training has {whole[shown]!r}"


def check_masks(result: PreflightResult, data: Examined, sample: Sample) -> None:
    """Whether the collator keeps the user's own masks, or else those that trl has made of prompts and turns."""
    source = data.source
    preparation = data.preparation
    is_users = isinstance(source.dataset, datasets.Dataset) and "input_ids" in source.dataset.column_names
    rows = (
        _given_rows(source, preparation)
        if is_users
        else draw(as_python(preparation.dataset), None, preparation.sample_rows)
    )
    collated = collections.defaultdict(list)
    for ids, trained in sample.sequences:
        collated[tuple(ids.tolist())].append(trained)
    lost = 0
    columns = set[str]()
    for row in rows:
        names = [name for name in preparation.own_masks if name in row]
        if not names or "input_ids" not in row:
            return
        plain = {name: np.asarray(row[name]).tolist() for name in ("input_ids", *names)}
        if any(np.shape(plain[name]) != np.shape(plain["input_ids"]) for name in names):
            continue
        plain = as_collated(data.trainer.data_collator, plain)
        allowed = np.array(trained_tokens(plain), dtype=bool)
        seen = collated.get(tuple(plain["input_ids"])) or collated.get(tuple(plain["input_ids"][: preparation.limit]))
        if seen and all((trained & ~allowed[: len(trained)]).any() for trained in seen):
            lost = lost + 1
            columns = {*columns, *names}
    if lost:
        message = (
            f"{lost} of {sample.rows} {'' if sample.rows == data.kept_rows else 'sampled '}rows are trained on "
            f"tokens that their {' or '.join(sorted(columns))} masks: the collator doesn't keep that, or "
            "completion_only_loss is unset."
        )
        # A loss of the user's may weigh the tokens by what else the batch holds.
        may_be_weighed = not sample.is_text and bool(overrides(data.trainer, "compute_loss"))
        is_passed_on = may_be_weighed and not sample.keys <= {"input_ids", "labels", "position_ids"}
        result.add("masks_lost", message, certain=not (sample.has_other_labels or is_passed_on))
