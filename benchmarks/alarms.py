"""Every alarm that healthy runs raise: ``python -m benchmarks.alarms [models] [templates]``.

``models`` trains 8 steps on the model-written chats in ``examples/``, with each model's own template:
SmolLM2-135M-Instruct, SmolLM2-360M-Instruct and SmolLM-135M-Instruct with LoRA, and the two small ones also whole.
The base SmolLM2-135M gets its chat model's template and LoRA, so its frozen head can't learn the end token, and the
run should be refused.

``templates`` needs no download. It gives each template that trl ships a small tokenizer that has the template's markers
as tokens, and splits words as Llama 3 and Qwen do. Each alarm is shown with its evidence, which is read from stock's
prepared rows without preflight's help. One that has none is counted as false.
"""

import collections
import functools
import logging
import os
import re
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import tokenizers
import transformers
from datasets import Dataset, disable_progress_bars

from robust_trainer import PreflightError, load_sft_dataset, preflight
from robust_trainer.record.report.run import read_run
from robust_trainer.record.report.verdict import verdict
from robust_trainer.sft.checks import check_data
from robust_trainer.sft.source import Source
from tests import faults, tiny

from .turns import REAL_MODEL, build

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = [REAL_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM-135M-Instruct"]
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Za-z_]+\]")
WORD = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TURNS = [{"role": role, "content": f"Turn {at}."} for at, role in enumerate(["user", "assistant"] * 2)]


def models():
    train, held = (load_sft_dataset(EXAMPLES / f"chat_{name}.jsonl") for name in ("train", "eval"))
    pairs = train.map(lambda row: {"prompt": row["messages"][:1], "completion": row["messages"][1:]})
    runs = [(name, name, "LoRA") for name in MODELS]
    runs += [(MODELS[0], MODELS[0], "full"), (MODELS[2], MODELS[2], "full")]
    runs += [("HuggingFaceTB/SmolLM2-135M", REAL_MODEL, "LoRA")]  # A base model, given its chat model's template.
    for name, words, method in runs:
        options = {"learning_rate": 1e-3, "peft_config": tiny.lora(target_modules="all-linear"), "train_dataset": train}
        if method == "full":
            options = {"learning_rate": 2e-5, "train_dataset": pairs.remove_columns("messages")}
        options |= {"model": transformers.AutoModelForCausalLM.from_pretrained(name).float(), "eval_dataset": held}
        options |= {"tokenizer": transformers.AutoTokenizer.from_pretrained(words), "per_device_train_batch_size": 1}
        with tempfile.TemporaryDirectory() as folder:
            try:
                build("ours", folder, "cpu", max_steps=8, warmup_steps=1, **options).train()
            except PreflightError as refusal:
                print(f"{name}, {method}: refused. {refusal}")
                continue
            rows = faults.json_lines(Path(folder, "_robust/events.jsonl"))
            print(f"{name}, {method}: {verdict(read_run(Path(folder), ()))['answer']}", flush=True)
            for row in rows:
                if row["level"] != "info" and row["kind"] != "preflight" or "unchecked" in row.get("finding", ""):
                    print(f"    {row['message']}")


def tokenizer_for(template):
    """A byte-level BPE that is trained on what the template writes."""
    specials = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    as_words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(WORD), "isolated")
    core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([as_words, as_bytes])
    core.decoder = tokenizers.decoders.ByteLevel()

    blank = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **specials)
    text = blank.apply_chat_template(TURNS, tokenize=False) + prompt_for(blank, TURNS)
    markers = sorted({*MARKER.findall(text), *specials.values()})
    options = {"special_tokens": markers, "initial_alphabet": as_bytes.alphabet(), "show_progress": False}
    core.train_from_iterator(MARKER.split(text), tokenizers.trainers.BpeTrainer(vocab_size=1000, **options))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **specials)


def prompt_for(words, turns):
    return words.apply_chat_template(turns[:-1], tokenize=False, add_generation_prompt=True)


def evidence(name, words, ids):
    """What shows the fault in stock's tokens of the first exchange, or None."""
    trained = words.decode(ids)
    prompt = prompt_for(words, TURNS[:2])
    asked = words(prompt, add_special_tokens=False)["input_ids"]
    if name == "answers_dropped" and TURNS[1]["content"] not in trained:
        return f"stock trains on {trained!r}, which lacks the answer"
    if name in ("prompt_differs", "prompt_merges") and ids[: len(asked)] != asked:
        at = len(os.path.commonprefix([ids, asked]))
        given, learned = (words.convert_ids_to_tokens(one[at - 1 : at + 3]) for one in (asked, ids))
        return f"inference gives {given}, and stock trains on {learned}"
    return None


def templates():
    """The chat templates that trl ships. Their end tokens aren't known, so eos_never_trained counts only as a stop."""
    data = Dataset.from_dict({"messages": [TURNS[:2], TURNS]})
    paths = [one for one in files("trl").joinpath("chat_templates").iterdir() if one.name.endswith(".jinja")]
    net, raised = tiny.model(vocab_size=1000), collections.Counter()
    for path in (chosen := sorted(one for one in paths if "training" not in one.name)):
        with tempfile.TemporaryDirectory() as folder:
            try:
                words = tokenizer_for(path.read_text())
                trainer = build("stock", folder, "cpu", model=net, tokenizer=words, train_dataset=data)
            except Exception:
                raised["stock refuses it"] += 1
                continue
            for note in preflight.examine(trainer, [functools.partial(check_data, Source(data))]).found:
                is_alarm = note.acts or (note.policy.value == "warn" and note.name != "eos_never_trained")
                if is_alarm or "unchecked" in note.name:
                    shown = evidence(note.name, words, min(trainer.train_dataset["input_ids"], key=len))
                    raised[f"{note.name} ({note.policy.value}, {'true' if shown else 'FALSE'})"] += 1
                    print(f"{path.stem}: {note.name}: {shown or note.message}", flush=True)
    print(f"Of {len(chosen)} templates:", *(f"{name}: {count}" for name, count in raised.items()), sep="\n  ")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    disable_progress_bars()
    for part in sys.argv[1:] or ["models", "templates"]:
        {"models": models, "templates": templates}[part]()
