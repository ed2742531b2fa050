"""What training on served answers, and noting each row's loss, cost.

``preparation`` times the constructor on chats of one to four answers with reasoning, under Qwen3's template and
SmolLM2's tokenizer, with ``assistant_only_loss``. Each contender has a process of its own, in turn. The rows
are memory-mapped, so memory is the peak of what the process holds beside mapped files, over what it held before.

``rows`` adds up the CPU time of our code for bad rows, sources and the worst rows, as a share of the steps' own.
"""

import argparse
import contextlib
import functools
import json
import logging
import random
import tempfile
import threading
import time
from pathlib import Path

import datasets
import psutil
import transformers
import trl

from benchmarks import turns
from tests import processes, tiny

WORDS = "the order ships on monday if stock is left and we refund you in full within ten days of a return".split()  # noqa: SIM905


def chats(count):
    draw = random.Random(0)

    def text(most):
        return " ".join(draw.choices(WORDS, k=draw.randint(4, most)))

    for _ in range(count):
        messages = []
        for _ in range(draw.randint(1, 4)):
            messages.append({"role": "user", "content": text(30), "reasoning_content": ""})
            messages.append({"role": "assistant", "content": text(50), "reasoning_content": text(40)})
        yield {"messages": messages}


def _own_memory():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _prepare(kind, folder, count):
    logging.disable(logging.WARNING)
    words = transformers.AutoTokenizer.from_pretrained(turns.REAL_MODEL)
    words.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    rows = datasets.Dataset.from_generator(chats, gen_kwargs={"count": count}, cache_dir=str(folder / kind))
    options = {"model": tiny.model(vocab_size=len(words)), "tokenizer": words, "train_dataset": rows}
    sizes = [_own_memory()]
    done = threading.Event()

    def watch():
        while not done.wait(0.1):
            sizes.append(_own_memory())

    threading.Thread(target=watch, daemon=True).start()
    started = time.process_time()
    turns.KINDS[kind](folder / "run", assistant_only_loss=True, max_length=1024, **options)
    done.set()
    (folder / f"{kind}.json").write_text(json.dumps([time.process_time() - started, max(sizes) - sizes[0]]))


def preparation(rows, rounds):
    for count, repeats in ((rows // 10, rounds), (rows, 1)):
        ratios = []
        for _ in range(repeats):
            with tempfile.TemporaryDirectory() as temporary:
                found = {}
                for kind in turns.KINDS:
                    processes.finish(processes.start(_prepare, kind, Path(temporary), count), timeout=3600)
                    found[kind] = json.loads((Path(temporary) / f"{kind}.json").read_text())
            ratios.append(found["ours"][0] / found["stock"][0])
        shown = ", ".join(f"{kind} {seconds:.0f} s and {size / 1e6:.0f} MB" for kind, (seconds, size) in found.items())
        print(f"{count:,} chats: {turns.spread(ratios)} of stock's CPU time; {shown}")


def rows_cost():
    from robust_trainer.guards.row_losses import RowLosses
    from robust_trainer.step.rows import label_losses, origins

    spent = []

    def timed(function):
        @functools.wraps(function)
        def run(*args, **kwargs):
            started = time.process_time()
            with contextlib.ExitStack() as stack:
                stack.callback(lambda: spent.append(time.process_time() - started))
                return function(*args, **kwargs)

        return run

    parts = [(RowLosses, name) for name in ("before_update", "on_log", "state_dict")]
    for owner, name in [*parts, (label_losses.ForwardWatch, "reading"), (origins.Collated, "__init__")]:
        setattr(owner, name, timed(getattr(owner, name)))
    words = transformers.AutoTokenizer.from_pretrained(turns.REAL_MODEL)
    rows = datasets.Dataset.from_list(list(chats(64))).add_column("source", ["a", "b"] * 32)
    options = {"model": transformers.AutoModelForCausalLM.from_pretrained(turns.REAL_MODEL, dtype="float32")}
    options |= {"tokenizer": words, "train_dataset": rows, "peft_config": tiny.lora(), "max_steps": 6}
    marks = []

    class Marks(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            marks.append((time.process_time(), sum(spent)))

    with tempfile.TemporaryDirectory() as folder:
        turns.build("ours", folder, "cpu", callbacks=[Marks()], logging_steps=1, **options).train()
    step, ours = ((last - first) / (len(marks) - 2) for first, last in zip(marks[1], marks[-1], strict=True))
    print(f"Rows' losses: {ours * 1e3:.2f} ms of a step of {step:.2f} s, or {ours / step:.3%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("preparation", "rows"))
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    preparation(given.rows, given.rounds) if given.part == "preparation" else rows_cost()
