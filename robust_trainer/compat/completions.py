"""``completion_only_loss`` for the trl releases that lack it."""

from typing import Any

from .chats import Row, chat_text

IGNORED = -100


def labelled_completion(tokenizer: Any, length: int | None, row: Row) -> Row:
    """The tokens that trl 0.17 and later make of a prompt and its completion, with labels for the completion only."""
    if "completion_mask" in row:
        ids, trained = list(row["input_ids"]), row["completion_mask"]
    else:
        prompt, whole = row["prompt"], row["prompt"] + row["completion"]
        if is_chat := not isinstance(prompt, str):
            prompt = chat_text(tokenizer, {**row, "messages": prompt}, add_generation_prompt=True)
            whole = chat_text(tokenizer, {**row, "messages": whole})
        elif not whole.endswith(tokenizer.eos_token):
            whole += tokenizer.eos_token
        prompt_ids, ids = tokenizer([prompt, whole], add_special_tokens=not is_chat)["input_ids"]
        trained = [place >= len(prompt_ids) for place in range(len(ids))]
    labels = [token if is_trained else IGNORED for token, is_trained in zip(ids, trained, strict=True)]
    return {"input_ids": ids[:length], "attention_mask": [1] * len(ids[:length]), "labels": labels[:length]}
