"""Fine-tunes a real model through two faults, which this script injects: a NaN batch, and a kill during a save.

The job is ``robust-trainer sft --config examples/sft.yaml``, launched twice, as a scheduler would. Its result
is then exported.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from robust_trainer.cli import main, sft

OUTPUT = Path("runs/demo")
MODEL = OUTPUT / "export"
OPTIONS = ["--config", str(Path(__file__).with_name("sft.yaml")), "--eval_on_start", "--plot_loss"]
NAN_STEP, KILL_STEP = 7, 20


def say(text):
    print(f"\n=== {text}\n", flush=True)


def job_with_faults():
    trainer = sft.build_trainer(OPTIONS)
    compute_loss, save_optimizer = trainer.compute_loss, trainer._save_optimizer_and_scheduler

    def with_a_nan(*args, **kwargs):
        loss = compute_loss(*args, **kwargs)
        if trainer.model.training and trainer.state.global_step + 1 == NAN_STEP:
            say(f"Injecting a NaN loss into step {NAN_STEP}.")
            return loss * float("nan")
        return loss

    def with_a_kill(folder):
        if trainer.state.global_step == KILL_STEP:
            say(f"Killing the job halfway through the save of step {KILL_STEP}.")
            os.kill(os.getpid(), signal.SIGKILL)
        save_optimizer(folder)

    trainer.compute_loss, trainer._save_optimizer_and_scheduler = with_a_nan, with_a_kill
    sft.run(trainer)


def held_out_losses():
    rows = map(json.loads, (OUTPUT / "trainer_log.jsonl").read_text().splitlines())
    return [row["eval_loss"] for row in rows if "eval_loss" in row]


def demo():
    shutil.rmtree(OUTPUT, ignore_errors=True)
    say("First launch, with two injected faults.")
    if subprocess.run([sys.executable, __file__, "--with-faults"]).returncode != -signal.SIGKILL:
        sys.exit("The first launch ended before the injected kill.")
    main(["status", str(OUTPUT)])

    say("Second launch: the same command, and nothing else.")
    subprocess.run([sys.executable, "-m", "robust_trainer", "sft", *OPTIONS], check=True)

    say("Export: one standalone model, checked against its checkpoint.")
    if code := main(["export", str(OUTPUT), "--to", str(MODEL)]):
        sys.exit(code)

    base, *_, tuned = held_out_losses()
    print(f"Held-out loss: {base:.2f} for the base model, {tuned:.2f} with the adapter")
    print(f"Report, with both models' answers: {OUTPUT / 'report.html'}")
    sys.exit(0 if tuned < base else "The adapter is no better than the base model.")


if __name__ == "__main__":
    job_with_faults() if "--with-faults" in sys.argv else demo()
