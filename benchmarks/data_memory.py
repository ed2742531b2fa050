"""Time and peak memory of ``load_sft_dataset`` beside ``datasets.load_dataset``, as a file grows tenfold.

Each load has its own process and an empty cache, and the two loaders take turns.

python benchmarks/data_memory.py [--rows 1000000] [--repeats 3] [FILE ...]

Our time includes the digests of the file and the cache, and a figure is the median of the repeats. The peak is our
process's own memory, on a tenth of the rows and on all. A million rows are 290 to 370 MB unpacked. On a busy machine,
as for the manual's figures, CPU time is the steadier one.
"""

import argparse
import csv
import gzip
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

SHAPES = {
    "text": lambda question, answer: {"text": f"{question} {answer}"},
    "pairs": lambda question, answer: {"prompt": question, "completion": answer},
    "alpaca": lambda question, answer: {
        "instruction": question,
        "input": answer[: len(answer) % 2 * 20],
        "output": answer,
    },
    "messages": lambda question, answer: {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    },
    "sharegpt": lambda question, answer: {
        "id": len(answer),
        "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}],
    },
    "tools": lambda question, answer: {**SHAPES["messages"](question, answer), "tools": [{"name": "search"}]},
}
FILES = [*(f"{shape}.jsonl" for shape in SHAPES), "messages.jsonl.gz", "messages.parquet", "alpaca.json", "alpaca.csv"]


def rows(shape, count):
    generator = random.Random(0)
    for _ in range(count):
        yield SHAPES[shape](*(generator.randbytes(generator.randint(size, 3 * size)).hex(" ", 3) for size in (15, 45)))


def write(path, count):
    """Each format in its hardest layout: the JSON array on one line, and Parquet as one row group."""
    content = rows(path.name.partition(".")[0], count)
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        return pq.write_table(pa.Table.from_pylist(list(content)), path, row_group_size=count)
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, first := next(content))
            writer.writeheader()
            writer.writerow(first)
            writer.writerows(content)
        elif path.suffix == ".json":
            file.writelines(("," if index else "[") + json.dumps(row) for index, row in enumerate(content))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in content)


def measure(loader, path):
    import datasets  # Its import is not the load's cost.

    from robust_trainer import load_sft_dataset

    process, done, peak = psutil.Process(), threading.Event(), 0

    def watch():
        nonlocal peak
        while not done.wait(0.02):
            memory = process.memory_info()
            # Pages mapped from files are the system's cache, which it takes back when it needs to.
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))

    datasets.disable_progress_bars()
    threading.Thread(target=watch, daemon=True).start()
    wall, cpu = time.perf_counter(), time.process_time()
    if loader == "ours":
        data = load_sft_dataset(path)
    else:
        builder = path.split(".")[1].replace("jsonl", "json")
        data = datasets.load_dataset(builder, data_files=path, split="train")
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    done.set()
    print(json.dumps({"rows": len(data), "wall": wall, "cpu": cpu, "MB": peak / 1e6}))


def load(loader, path, count):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, os.path.abspath(__file__), "--measure", loader, path.name]
        environment = {**os.environ, "HF_DATASETS_CACHE": cache, "HF_HUB_OFFLINE": "1"}
        found = json.loads(subprocess.check_output(command, env=environment, cwd=path.parent))
    assert found["rows"] == count, found
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=FILES, metavar="FILE", help="a shape and a format, as text.jsonl")
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows of the larger file")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options.files[0])
    print(
        "file                  MB   wall s: ours  datasets  ratio   CPU s: ours  datasets  ratio   peak MB: tenth  all"
    )
    for name in options.files:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, name)
            write(path, options.rows // 10)
            small = load("ours", path, options.rows // 10)
            write(path, options.rows)
            turns = [
                [load(loader, path, options.rows) for loader in ("ours", "datasets")] for _ in range(options.repeats)
            ]
            line = f"{name:18} {path.stat().st_size / 1e6:5.0f}"
        for clock in ("wall", "cpu"):
            ours, theirs = (statistics.median(turn[side][clock] for turn in turns) for side in (0, 1))
            line += f" {ours:13.2f} {theirs:9.2f} {ours / theirs:6.2f}"
        print(f"{line} {small['MB']:16.0f} {max(turn[0]['MB'] for turn in turns):4.0f}", flush=True)


if __name__ == "__main__":
    main()
