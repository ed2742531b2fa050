"""Seeded combinations of options and faults, beside stock: ``python -m benchmarks.differential --draws 500``.

Each seed draws options, overrides and callbacks; our features, which are ``fast_steps``, the mirror, a rollback,
registered state, a cure, a mounted bucket and the stand-in device; and up to three faults: kills, also inside a save,
SIGTERM, exceptions, shortages of memory and a full disk. With a mirror, the disk is then mostly lost.

Without the faults, weights, metrics, callback events and stock's files must be stock's. With them, relaunching must end
at the unbroken run's weights. Its export must give the live model's logits. ``tests/differential/unbroken.py`` lists
the differences that are allowed, and CI runs a few seeds.
"""

import argparse
import gc
import importlib
import sys
import time
from collections import Counter


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--draws", type=int, default=100, help="how many seeds; 1 shows that seed's full output")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds instead")
    options = parser.parse_args()
    importlib.import_module("tests.conftest")  # Its environment must be in place before torch is imported.
    from tests.differential.check import check

    verdicts, fired, started = Counter(), Counter(), time.monotonic()
    seeds = options.seeds or range(options.first, options.first + options.draws)
    for seed in seeds:
        gc.freeze()  # Every train() collects garbage, and would walk all that was imported each time.
        result = check(seed, is_quiet=len(seeds) > 1)
        verdicts[result.verdict] += 1
        fired.update(result.fired)
        if result.verdict == "failed" or len(seeds) == 1:
            print(result, flush=True)
        elif result.verdict == "skipped":
            print(f"seed {seed} skipped: {result.reason}", flush=True)
    totals = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in ("passed", "failed", "skipped"))
    print(f"{totals}; {(time.monotonic() - started) / len(seeds):.1f} s a draw")
    print("Took place:", "; ".join(f"{count} {kind}" for kind, count in sorted(fired.items())))
    return int(verdicts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
