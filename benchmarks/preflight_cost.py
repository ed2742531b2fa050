"""Time preflight beside stock's data preparation. The target is under 2 s plus 5% of the preparation.

    python benchmarks/preflight_cost.py --rows 100000 1000000

The rows are generated conversations of log-normal length, some of them over ``max_length``. The model is tiny,
as preflight never runs it. Exits with 1 if a size misses the target.
"""

import argparse
import dataclasses
import functools
import inspect
import statistics
import sys
import tempfile
import time

import datasets
import numpy as np
import transformers
import trl

from robust_trainer.preflight import examine
from robust_trainer.sft.checks import check_data
from robust_trainer.sft.source import Source

SENTENCE = "the model reads each row of data and learns to answer a question about it in plain words"


def conversations(count):
    generator = np.random.default_rng(0)
    for length in generator.lognormal(4.8, 0.72, count).astype(int) + 3:
        words = generator.choice(SENTENCE.split(), length).tolist()
        question, answer = " ".join(words[: length // 3]), " ".join(words[length // 3 :])
        yield {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def stock_trainer(data, options, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **shape))
    config = getattr(trl, "SFTConfig", transformers.TrainingArguments)
    fields = {field.name for field in dataclasses.fields(config)}
    takes = inspect.signature(trl.SFTTrainer.__init__).parameters
    given = {"processing_class" if "processing_class" in takes else "tokenizer": tokenizer}
    settings = {"use_cpu": options.device == "cpu", "bf16": False, "report_to": []}
    limit = "max_length" if "max_length" in fields else "max_seq_length"
    (settings if limit in fields else given)[limit] = options.max_length
    args = config(folder, **settings)
    start = time.perf_counter()
    trainer = trl.SFTTrainer(model, args=args, train_dataset=data, **given)
    return trainer, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    datasets.disable_progress_bars()

    print(f"transformers {transformers.__version__}, trl {trl.__version__}")
    print(f"{'rows':>10} {'preparation':>12} {'preflight':>10} {'slowest':>8} {'target':>8}")
    missed = False
    for count in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            data = datasets.Dataset.from_generator(conversations, gen_kwargs={"count": count}, cache_dir=folder)
            trainer, preparation = stock_trainer(data, options, folder)
            seconds = []
            for _ in range(options.repeats):
                start = time.perf_counter()
                found = examine(trainer, [functools.partial(check_data, Source(data))])
                seconds.append(time.perf_counter() - start)
        target = 2 + 0.05 * preparation
        missed |= max(seconds) > target
        median = statistics.median(seconds)
        print(f"{count:>10,} {preparation:>11.1f}s {median:>9.2f}s {max(seconds):>7.2f}s {target:>7.1f}s")
        print(
            found.text, *(f"  {note.policy.value}: {note.message}" for note in found.found), sep="\n", file=sys.stderr
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
