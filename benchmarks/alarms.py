"""Every alarm that healthy runs raise: ``python -m benchmarks.alarms [models] [templates]``.

``models`` trains 8 steps on the model-written chats in ``examples/``, with each model's own template:
SmolLM2-135M-Instruct, SmolLM2-360M-Instruct and SmolLM-135M-Instruct with LoRA, and the two small ones also whole.
The base SmolLM2-135M gets its chat model's template and LoRA, so its frozen head can't learn the end token, and it
doesn't stop there.

``templates`` puts the templates that trl ships on SmolLM2's tokenizer, to which their special tokens are plain text,
so it overstates. Their own tokenizers are not tried. One cause of ``prompt_differs`` is a template that opens
``<think>`` at inference only.
"""

import collections
import functools
import logging
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import transformers
from datasets import Dataset, disable_progress_bars

from robust_trainer import load_sft_dataset, preflight
from robust_trainer.record.report.run import read_run
from robust_trainer.record.report.verdict import verdict
from robust_trainer.sft.checks import check_data
from robust_trainer.sft.source import Source
from tests import faults, tiny

from .turns import REAL_MODEL, build

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = [REAL_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM-135M-Instruct"]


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
            build("ours", folder, "cpu", max_steps=8, warmup_steps=1, **options).train()
            rows = faults.json_lines(Path(folder, "_robust/events.jsonl"))
            print(f"{name}, {method}: {verdict(read_run(Path(folder), ()))['answer']}", flush=True)
            for row in rows:
                if row["level"] != "info" and row["kind"] != "preflight" or "unchecked" in row.get("finding", ""):
                    print(f"    {row['message']}")


def templates():
    """The chat templates that trl ships, on a real tokenizer. Their own special tokens are plain text to it."""
    turns = [{"role": role, "content": f"Turn {at}."} for at, role in enumerate(["user", "assistant"] * 2)]
    data, words = (
        Dataset.from_dict({"messages": [turns, turns[:2]]}),
        transformers.AutoTokenizer.from_pretrained(REAL_MODEL),
    )
    paths = [one for one in files("trl").joinpath("chat_templates").iterdir() if one.name.endswith(".jinja")]
    net, raised = tiny.model(vocab_size=len(words)), collections.defaultdict(list)
    for path in (chosen := sorted(one for one in paths if "training" not in one.name)):
        words.chat_template = path.read_text()
        with tempfile.TemporaryDirectory() as folder:
            try:
                trainer = build("stock", folder, "cpu", model=net, tokenizer=words, train_dataset=data)
            except Exception:
                raised["stock refuses it"].append(path.stem)
                continue
            for note in preflight.examine(trainer, [functools.partial(check_data, Source(data))]).found:
                if note.policy.value != "note" and note.name != "eos_never_trained" or "unchecked" in note.name:
                    raised[note.name].append(path.stem)
                    print(f"{path.stem}: {note.message}")
    print(f"Of {len(chosen)} templates:", *(f"{name}: {len(some)}" for name, some in raised.items()), sep="\n  ")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    disable_progress_bars()
    for part in sys.argv[1:] or ["models", "templates"]:
        {"models": models, "templates": templates}[part]()
