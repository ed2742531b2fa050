"""Held-out loss of the real model after clean and poisoned runs, and false alarms: ``python -m benchmarks.poison``.

It LoRA-tunes SmolLM2-135M for 40 steps on the model-written chats in ``examples/``, with four batches of random
tokens and one NaN loss, on one seed. False alarms are counted in three healthy runs.
"""

import argparse
import logging
import tempfile

import torch
import transformers

from robust_trainer import load_sft_dataset
from tests import faults, tiny

from .turns import REAL_MODEL, build

STEPS, GARBAGE_AT, NAN_AT = 40, (30, 31, 32, 33), 36


def run(kind, device, garbage=False, nan=False, **options):
    data = {
        "train_dataset": load_sft_dataset("examples/chat_train.jsonl"),
        "eval_dataset": load_sft_dataset("examples/chat_eval.jsonl"),
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL).float()
    tuning = {
        "peft_config": tiny.lora(r=8, lora_alpha=32),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(REAL_MODEL),
    }
    options = {"learning_rate": 2e-3, "lr_scheduler_type": "constant", "max_steps": STEPS, **options}
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(kind, folder, device, model=model, **data, **tuning, **options)
        step, noise = trainer.training_step, torch.Generator().manual_seed(0)

        def training_step(model, inputs, *rest):
            if garbage and faults.in_steps(trainer, GARBAGE_AT):
                inputs["input_ids"] = torch.randint(100, 40_000, inputs["input_ids"].shape, generator=noise)
                inputs["labels"] = inputs["input_ids"].where(inputs["labels"].cpu() != -100, -100)
            return step(model, inputs, *rest)

        trainer.training_step = training_step
        faults.poison_loss(trainer, [NAN_AT] * nan).train()
        alarms = faults.events(folder, "spike") + faults.events(folder, "step_skipped") if kind == "ours" else []
        return trainer.evaluate()["eval_loss"], len({event["step"] for event in alarms})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    logging.disable(logging.WARNING)
    print(f"clean, stock: {run('stock', device)[0]:.3f}", flush=True)
    print(f"garbage, stock: {run('stock', device, garbage=True)[0]:.3f}", flush=True)
    print(f"garbage and a NaN, stock: {run('stock', device, garbage=True, nan=True)[0]:.3f}", flush=True)
    loss, alarms = run("ours", device, garbage=True, nan=True, skip_spikes=True)
    print(f"garbage and a NaN, ours with skip_spikes: {loss:.3f}, {alarms} of 5 bad steps skipped", flush=True)
    for batch, rate, steps in ((1, 2e-3, 100), (1, 2e-4, 60), (2, 1e-3, 40)):
        alarms = run("ours", device, per_device_train_batch_size=batch, learning_rate=rate, max_steps=steps)[1]
        print(f"healthy, batch {batch}, learning rate {rate}: {alarms} false alarms in {steps} steps", flush=True)


if __name__ == "__main__":
    main()
