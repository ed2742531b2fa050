"""Checks of what the chat template makes of the conversations: turns, answers and tool calls that it leaves out."""

import collections
import contextlib
import copy
import re
import traceback

from jinja2 import TemplateError

from ..compat.answers_only import ANSWER_ROLES
from ..compat.preparation import Preparation, Row
from ..preflight.result import CannotJudge, PreflightResult
from .examined import Examined
from .sample import draw, is_stored_table

_USUAL_ROLES = {"system", "user", "assistant", "tool"}
TEXT_COLUMNS = {"messages", "conversations", "prompt", "completion", "tools", "chat_template_kwargs"}


def check_templates(result: PreflightResult, data: Examined) -> None:
    source = data.source
    preparation = data.preparation
    as_given = (preparation.skipped or preparation.dataset is source.dataset) and not preparation.in_collator
    own_collator = preparation.in_collator and not type(data.trainer.data_collator).__module__.startswith("trl.")
    if source.dataset is None or as_given or own_collator or not data.may_run_user_code:
        return  # the user's code decides what a row means
    counts: collections.Counter[str] = collections.Counter()
    strange: set[str] = set()
    if is_stored_table(dataset := source.dataset):
        wanted = sorted(TEXT_COLUMNS.intersection(dataset.column_names))
        if not wanted or "input_ids" in dataset.column_names:
            return
        dataset = dataset.with_format(None, columns=wanted if preparation.in_collator else None)  # decodes no image
    for row in draw(dataset, None, preparation.sample_rows):
        counts["rows"] += 1
        if turns := preparation.conversation(row, source.formatting_func):
            dropped = None if counts["answers_kept"] else _drops_answers(turns, row, preparation)
            counts["answers_kept"] += dropped is False
            counts["answers_dropped"] += dropped is True
            roles, drops_tools = _lost_in_template(turns, row, preparation, bool(dropped))
            strange |= roles
            answers = [turn for turn in turns if turn.get("role") == "assistant"]
            unanswered = not answers and all(turn.get("role") in _USUAL_ROLES for turn in turns)
            counts["unknown_roles"] += bool(roles)
            counts["tool_calls_dropped"] += drops_tools
            counts["with_calls"] += any(turn.get("tool_calls") for turn in turns)
            counts["last_calls_lost"] += drops_tools and _loses_last_calls(turns, row, preparation)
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
    of = f"{counts['rows']} {'' if counts['rows'] == data.given_rows else 'sampled '}rows"
    if not counts["answers_kept"] and counts["answers_dropped"] > counts["rows"] / 2:
        refusal = (
            f"The chat template drops every answer: none of the {of} has one in its rendered text. Use a template that "
            f"renders the roles in the data ({', '.join(sorted(strange)[:5])}), or rename them to those that it knows."
        )
        result.add("answers_dropped", refusal)
        del messages["unknown_roles"]
    loses_most_calls = counts["last_calls_lost"] > counts["with_calls"] / 2
    for name, message in messages.items():
        if counts[name]:
            result.add(name, f"{counts[name]} of {of} {message}", certain=loses_most_calls)


def _loses_last_calls(turns: list[Row], row: Row, preparation: Preparation) -> bool:
    """Whether the last calls leave no trace even in a final turn. A template may drop earlier ones by design."""
    calling = [at for at, turn in enumerate(turns) if turn.get("tool_calls")]
    if not calling or isinstance(row.get(preparation.text_field), str):  # some versions prefer that text
        return False
    *earlier, last = turns[: calling[-1] + 1]
    calls = [call.get("function") or call for call in last["tool_calls"] if isinstance(call, dict)]
    if all(str(call.get("name")) in str(last.get("content")) for call in calls):  # They are written out there too.
        return False
    without = {name: value for name, value in last.items() if name != "tool_calls"}
    with contextlib.suppress(TemplateError, TypeError):  # A template that can't do without them does read them.
        return preparation.render([*earlier, last], row) == preparation.render([*earlier, without], row)
    return False


def template_failure(error: Exception) -> str | None:
    """What to tell the user, if the error is the chat template's. A template can raise any of Python's own."""
    trace = "".join(traceback.format_exception(error))  # has a worker process's frames too
    if not (isinstance(error, TemplateError) or 'File "<template>"' in trace or "chat template" in str(error).lower()):
        return None
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return f"The chat template fails on the data ({cause}). Mend the conversations, or use a template that takes them."


def _drops_answers(turns: list[Row], row: Row, preparation: Preparation) -> bool | None:
    """Whether the text is the same whatever the answers say, or None if the row can't tell."""
    answers = [turn for turn in turns if turn.get("role") in ANSWER_ROLES and not _is_empty(turn)]
    if not answers or isinstance(row.get(preparation.text_field), str):  # some versions prefer that text
        return None
    if any(turn.get("tool_calls") for turn in answers):
        return None
    changed = copy.deepcopy(turns)
    for turn in (turn for turn in changed if turn in answers):
        turn.update({name: "@answer@" for name, value in turn.items() if name != "role" and isinstance(value, str)})
        if isinstance(turn.get("content"), list):
            turn["content"] = [{"type": "text", "text": "@answer@"}]
    return changed != turns and preparation.render(changed, row) == preparation.render(turns, row)


def _is_empty(turn: Row) -> bool:
    if any(value for name, value in turn.items() if name not in ("role", "content", "name")):
        return False  # a tool call or reasoning
    content = turn.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return all(part.get("type") == "text" and not (part.get("text") or "").strip() for part in parts)


def _lost_in_template(
    turns: list[Row], row: Row, preparation: Preparation, drops_answers: bool
) -> tuple[set[str], bool]:
    """Renders markers in place of the text, to see which turns and calls come through."""
    marked = copy.deepcopy(turns)
    calls: list[str] = []
    for index, turn in enumerate(marked):
        marker = f"@turn{index}@"
        in_parts = preparation.processor is not preparation.tokenizer or isinstance(turn.get("content"), list)
        turn["content"] = [{"type": "text", "text": marker}] if in_parts else marker
        for call in turn.get("tool_calls") or ():
            if isinstance(call, dict):
                calls.append(f"marked_call_{len(calls)}_")
                (call.get("function") or call)["name"] = calls[-1]
    text = preparation.render(marked, row)
    if "@turn" not in text and not drops_answers:
        raise CannotJudge("the chat template takes its text from somewhere other than the content.")
    template = str(preparation.template or preparation.processor.chat_template)
    roles = set()
    for index, turn in enumerate(turns):
        role = str(turn.get("role"))
        known = role in _USUAL_ROLES or re.search(rf"""['"]{re.escape(role)}\\?['"]""", template)
        if not known or (turn.get("content") and not turn.get("tool_calls") and f"@turn{index}@" not in text):
            roles.add(role)
    unused = row.get("tools") not in (None, "", "[]", []) and text == preparation.render(marked, {**row, "tools": None})
    return roles, unused or any(call not in text for call in calls)
