"""Peak memory of ``load_sft_dataset`` as a file grows tenfold. Each load has its own process and an empty cache.

python benchmarks/data_memory.py [--rows 50000]
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

FORMATS = ("jsonl", "json", "csv", "parquet")


def rows(count):
    generator = random.Random(0)
    for _ in range(count):
        yield {"instruction": generator.randbytes(100).hex(" ", 3), "output": generator.randbytes(300).hex(" ", 3)}


def write(path, count):
    """Each format in its hardest layout: the JSON array on one line, and Parquet as one row group."""
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        return pq.write_table(pa.Table.from_pylist(list(rows(count))), path, row_group_size=count)
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["instruction", "output"])
            writer.writeheader()
            writer.writerows(rows(count))
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows(count))
        else:
            file.writelines(("," if index else "[") + json.dumps(row) for index, row in enumerate(rows(count)))
            file.write("]")


def measure(path):
    import datasets  # noqa: F401  Its import is not the load's cost.

    from robust_trainer import load_sft_dataset

    process, done = psutil.Process(), threading.Event()
    samples = {"resident": 0, "own": 0}

    def sample():
        memory = process.memory_info()
        samples["resident"] = max(samples["resident"], memory.rss)
        # Pages mapped from files are the system's cache, which it takes back when it needs to.
        samples["own"] = max(samples["own"], memory.rss - getattr(memory, "shared", 0))

    def watch():
        while not done.wait(0.005):
            sample()

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    data = load_sft_dataset(path)
    seconds = time.perf_counter() - started
    done.set()
    sample()
    print(json.dumps({**samples, "rows": len(data), "seconds": seconds}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000, help="rows of the smaller file")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure)
    print("format       rows  file MB  peak own MB  with mapped files MB  seconds")
    for name in FORMATS:
        for count in (options.rows, options.rows * 10):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"data.{name}")
                write(path, count)
                command = [sys.executable, __file__, "--measure", str(path)]
                found = json.loads(subprocess.check_output(command, env={**os.environ, "HF_DATASETS_CACHE": folder}))
                print(
                    f"{name:8} {found['rows']:8,} {path.stat().st_size / 1e6:8.0f} {found['own'] / 1e6:12.0f} "
                    f"{found['resident'] / 1e6:21.0f} {found['seconds']:8.1f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
