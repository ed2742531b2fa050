"""Seconds and page size for the report of a long, eventful, synthetic run: ``python benchmarks/report_size.py``."""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from robust_trainer.formats import EVENTS_FILE, FORMAT_VERSION, LOG_FILE
from robust_trainer.record.report.plots import draw
from robust_trainer.record.report.run import read_run
from robust_trainer.record.status import StatusFile

TARGET_SECONDS, TARGET_BYTES = 10, 2_000_000
SPIKE = 500.0
KINDS = ("step_skipped", "spike", "out_of_memory", "saved", "tracker_error", "resumed", "rollback", "stall")
# A process of its own, so that starting Python and the imports count.
REPORT = "import sys, pathlib, robust_trainer.record.report as r; r.write_report(pathlib.Path(sys.argv[1]), [])"


def write_run(folder: Path, rows: int, events: int, spike_at: int, nan_at: int) -> None:
    generator = random.Random(0)
    StatusFile(folder, writes=True).write(state="finished", step=rows, max_steps=rows)
    with (folder / LOG_FILE).open("w") as file:
        for step in range(1, rows + 1):
            loss = round(1 + 2 * math.exp(-5 * step / rows) + generator.gauss(0, 0.1), 4)
            row = {
                "current_steps": step,
                "total_steps": rows,
                "loss": {spike_at: SPIKE, nan_at: None}.get(step, loss),
                "learning_rate": 2e-5 * (1 - step / rows),
                "epoch": 3 * step / rows,
                "percentage": round(100 * step / rows, 2),
                "elapsed_time": "11:22:33",
                "remaining_time": "1:02:03",
                "grad_norm": generator.lognormvariate(0, 0.3),
                "num_tokens": 4096.0 * step,
                "mean_token_accuracy": generator.random(),
            }
            print(json.dumps(row), file=file)
            if step % 1000 == 0:
                print(json.dumps({"current_steps": step, "total_steps": rows, "eval_loss": 1 + 1000 / step}), file=file)
    with (folder / EVENTS_FILE).open("w") as file:
        for step in sorted(generator.choices(range(1, rows), k=events)):
            event = {"format_version": FORMAT_VERSION, "time": time.time(), "attempt": 1, "step": step, "seconds": 1}
            words = {"kind": generator.choice(KINDS), "level": "warning", "message": "What happened. " * 20}
            print(json.dumps(event | words), file=file)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--events", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    spike_at, nan_at = args.rows // 3 + 1, args.rows // 2 + 1
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_run(folder, args.rows, args.events, spike_at, nan_at)
        seconds, before = [], os.times()
        for _ in range(args.repeats):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", REPORT, scratch], check=True)
            seconds.append(time.perf_counter() - start)
        busy = (sum(os.times()[2:4]) - sum(before[2:4])) / args.repeats
        log_size, size = (folder / LOG_FILE).stat().st_size, (folder / "report.html").stat().st_size
        run = read_run(folder, [])
    lines = {line.get_label(): line for line in draw(run, {"loss": run.curve("loss")}).axes[0].lines}
    spike = [spike_at, SPIKE] in lines["loss"].get_xydata().tolist()
    nan = nan_at in lines["NaN or infinite"].get_xdata()
    print(f"{args.rows:,} log rows ({log_size / 1e6:.0f} MB) and {args.events:,} events")
    print(f"seconds: {', '.join(f'{one:.1f}' for one in seconds)} (target: under {TARGET_SECONDS})")
    print(f"of which on a processor: {busy:.1f} on average")
    print(f"page: {size / 1e6:.2f} MB (target: under {TARGET_BYTES / 1e6:.0f})")
    print(f"the one spike is drawn: {spike}; the one NaN is drawn: {nan}")
    return 0 if max(seconds) < TARGET_SECONDS and size < TARGET_BYTES and spike and nan else 1


if __name__ == "__main__":
    sys.exit(main())
