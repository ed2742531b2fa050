"""What the audit and the rehearsal cost, and how near ``check``'s plan is to the real run, on the demo's model.

The cost is the time of both guards, in steps of the same run. The plan and the real run are each a process of their
own. The real run's time is from its first step to its end, with evaluations and saves, and its memory is the
process's peak. Exits with 1 if the cost is over three steps, or a figure of the plan is off by over 25%.

Run it with ``python -m benchmarks.first_step [FLAGS OF sft]``.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import TrainerCallback

CONFIG = ["--config", "examples/sft.yaml", "--disable_tqdm", "true"]


def real_run(flags, folder):
    from robust_trainer.cli import sft
    from robust_trainer.guards.audit import Audit
    from robust_trainer.guards.rehearsal import Rehearsal

    guards, steps = [], []

    def timed(examine):
        def timed_examine(*args):
            began = time.perf_counter()
            examine(*args)
            guards.append(time.perf_counter() - began)

        return timed_examine

    class Clock(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            steps.append([time.perf_counter()])

        def on_step_end(self, args, state, control, **_):
            steps[-1].append(time.perf_counter())

    for guard in (Audit, Rehearsal):
        guard.examine = timed(guard.examine)
    trainer = sft.build_trainer([*flags, "--output_dir", folder])
    trainer.add_callback(Clock())
    trainer.train()
    seconds = time.perf_counter() - steps[0][0] - sum(guards)
    trainer.save_model()
    a_step = sum(end - began for began, end in steps[1:]) / (len(steps) - 1)
    return {
        "steps": trainer.state.global_step,
        "memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "seconds": seconds,
        "disk_bytes": sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()),
        "cost": sum(guards) / a_step,
    }


def main():
    flags = [*CONFIG, *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "robust_trainer", "check", *flags, "--output_dir", folder, "--json"]
        plan = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["plan"]
        real = real_run(flags, folder)
    ratios = {name: plan[name] / real[name] for name in ("steps", "memory_bytes", "seconds", "disk_bytes")}
    for name, ratio in ratios.items():
        print(f"{name:14}planned {plan[name]:>16,.1f}   real {real[name]:>16,.1f}   {ratio:.2f}x")
    print(f"The audit and the rehearsal took {real['cost']:.1f} steps' time.")
    return int(real["cost"] > 3 or any(abs(ratios[name] - 1) > 0.25 for name in ("memory_bytes", "seconds")))


if __name__ == "__main__":
    sys.exit(main())
