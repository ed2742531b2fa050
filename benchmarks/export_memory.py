"""Peak memory of ``robust-trainer export``, above its imports, as a ratio to the exported weights. Linux only.

python benchmarks/export_memory.py [--model NAME] [CASE ...]

The second ratio leaves out pages mapped from files, which the system takes back when it needs them. The manual's
figures are with bitsandbytes installed, and its float32 LoRA has a bfloat16 base file.
"""

import argparse
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

CASES = ("whole", "sharded", "lora", "lora_float32", "dora", "qlora")


def write_run(case, name, folder):
    """One step of real training, as ``robust-trainer sft`` does it. The shards are written as FSDP writes them."""
    import torch.distributed.checkpoint as dcp

    from robust_trainer.cli import sft

    data = Path(__file__).parents[1] / "examples/chat_train.jsonl"
    options = "--max_steps 1 --save_steps 1 --per_device_train_batch_size 1 --use_cpu --bf16 false --report_to none"
    options += " --save_only_model --gradient_checkpointing false --optim sgd"
    options += " --dtype float32" if case == "lora_float32" else " --dtype bfloat16"
    options += " --use_peft --lora_target_modules all-linear --learning_rate 1" * ("ora" in case)
    options += {"dora": " --use_dora", "qlora": " --load_in_4bit"}.get(case, "")
    places = ["--model_name_or_path", name, "--dataset_name", str(data), "--output_dir", str(folder)]
    trainer = sft.build_trainer([*options.split(), *places])
    trainer.train()
    if case == "sharded":
        checkpoint = folder / "checkpoint-1"
        for path in [*checkpoint.glob("model*.safetensors*"), *checkpoint.glob("robust_*")]:
            path.unlink()
        dcp.save({"model": trainer.model.state_dict()}, checkpoint_id=checkpoint / "pytorch_model_fsdp_0")


def memory():
    sizes = re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text())
    return {name: int(size) * 1024 for name, size in sizes}


def measure(case, name, folder):
    import transformers

    import robust_trainer.export  # noqa: F401
    from robust_trainer.cli import main

    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(name))]  # Imports its code.
    if importlib.util.find_spec("bitsandbytes"):  # peft imports it whenever it is there.
        import bitsandbytes  # noqa: F401
    Path("/proc/self/clear_refs").write_text("5")  # Resets the kernel's record of the peak.
    before, own, done = memory(), [0], threading.Event()

    def watch():
        while not done.wait(0.01):
            own[0] = max(own[0], memory()["RssAnon"])

    threading.Thread(target=watch, daemon=True).start()
    if code := main(["export", str(folder), "--to", str(folder / "export")]):
        sys.exit(code)
    done.set()
    size = sum(path.stat().st_size for path in folder.glob("export/*.safetensors"))
    print(json.dumps({"size": size, "peak": memory()["VmHWM"] - before["VmRSS"], "own": own[0] - before["RssAnon"]}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; qlora needs bitsandbytes")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stage:
        stage, folder = options.stage
        return {"write": write_run, "measure": measure}[stage](options.cases[0], options.model, Path(folder))
    print("case          model MB  peak resident  without mapped files  difference in logits")
    for case in options.cases or [one for one in CASES if one != "qlora" or importlib.util.find_spec("bitsandbytes")]:
        with tempfile.TemporaryDirectory() as folder:
            for stage in ("write", "measure"):
                command = [sys.executable, __file__, case, "--model", options.model, "--stage", stage, folder]
                ended = subprocess.run(command, capture_output=True, text=True)
                if ended.returncode:
                    sys.exit(ended.stderr)
        found = json.loads(ended.stdout.splitlines()[-1])
        distance = re.search(r"checkpoint's by (\S+)", ended.stdout)[1]
        size, peak, own = found["size"] / 1e6, found["peak"] / found["size"], found["own"] / found["size"]
        print(f"{case:13} {size:8.0f} {peak:13.2f}x {own:20.2f}x {distance:>21}", flush=True)


if __name__ == "__main__":
    main()
