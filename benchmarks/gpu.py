"""The tests and benchmarks that need a GPU, with one file of results: ``python -m benchmarks.gpu [PART ...]``.

It installs and downloads nothing. Each part ends within ten minutes, and can be run alone, when it adds to the file.
The file holds no secret, and no name of a folder, a user or a host.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "gpu-results.json"
_FAST = ["benchmarks.fast", "--device", "cuda", "--rounds", "10"]
PARTS = {
    "tests": ["pytest", "-v", "-p", "no:cacheprovider", "--tb=line", "tests/test_gpu.py"],
    "fast": [*_FAST, "alpaca", "alpaca-own", "equal"],
    "prompts": [*_FAST, "prompt", "prompt-own", "chats"],
    "guards": ["benchmarks.speed", "guards", "--device", "cuda", "--rounds", "1"],
}
NEEDED = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "pytest")
_ALSO_NOTED = ("triton", "kernels", "bitsandbytes", "flash_attn", "liger_kernel", "numpy")
LIMIT_SECONDS = 540
_GRACE_SECONDS = 20
_LAST_LINES = 40
_FIGURE = re.compile(r" *(alpaca|prompt|chats|equal|guards)(-own)?, ")
_FOLDERS = re.compile(r"(?<![\w.:/-])(?:\.\.)?/(?:[^/\n\"':]+/)+")


def _version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _commit():
    with contextlib.suppress(OSError):  # There may be no git.
        return subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout.strip()
    return ""


def describe_machine():
    machine = {"commit": _commit(), "python": platform.python_version(), "cores": os.cpu_count()}
    machine["packages"] = {package: _version(package) for package in (*NEEDED, *_ALSO_NOTED)}
    machine["devices"] = []
    if importlib.util.find_spec("torch"):
        import torch

        machine["cuda"] = torch.version.cuda
        for card in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
            machine["devices"].append(f"{card.name}, {card.total_memory / 2**30:.0f} GiB, {card.major}.{card.minor}")
    return machine


def obstacle(machine):
    if missing := [package for package in NEEDED if not importlib.util.find_spec(package)]:
        return f"This Python lacks {', '.join(missing)}. Install that, or name another with PYTHON=."
    if not machine["devices"]:
        return f"This Python's torch {machine['packages']['torch']} sees no GPU. Name another with PYTHON=."
    return None


def last_lines(text):
    return [line[:400] for line in anonymous(text).splitlines() if line.strip()][-_LAST_LINES:]


def anonymous(text):
    from robust_trainer.record.secrets import masked

    for home in (f"{ROOT}/", *(f"{folder}/" for folder in sys.path if folder.endswith("-packages"))):
        text = text.replace(home, "")
    text = text.replace(str(Path.home()), "/home")
    text = _FOLDERS.sub(".../", masked(text))
    return re.sub(rf"\b{re.escape(platform.node() or 'localhost')}\b", "HOST", text)


def _environment(part):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "PYTHONUNBUFFERED": "1"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    if part != "tests":  # A lone process would take every GPU, for DataParallel.
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return os.environ | environment


def _run(command, environment, output):
    """Returns how it ended. At the limit it is first interrupted, so that pytest still writes its report."""
    options = {"cwd": ROOT, "env": environment, "stdout": output, "stderr": output, "start_new_session": True}
    job = subprocess.Popen(command, **options)
    try:
        return "failed" if job.wait(LIMIT_SECONDS) else "passed"
    except subprocess.TimeoutExpired:
        job.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(_GRACE_SECONDS)
        return "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):  # What it leaves behind would keep the GPU's memory.
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()


def _outcome_of(test):
    if (skip := test.find("skipped")) is not None:
        return f"skipped: {anonymous(skip.get('message', ''))}"
    problems = [problem.get("message", "") for problem in (*test.findall("failure"), *test.findall("error"))]
    return ["failed", *last_lines("\n".join([test.findtext("system-err", ""), *problems]))] if problems else "passed"


def run_part(part):
    command = [sys.executable, "-m", *PARTS[part]]
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        report = Path(folder, "tests.xml")
        if part == "tests":
            command += [f"--junitxml={report}", "-o", "junit_logging=system-err"]
        with log.open("w") as output:
            result = {"outcome": _run(command, _environment(part), output)}
        result["seconds"] = round(time.monotonic() - began)
        text = log.read_text(errors="replace")
        if report.is_file():
            tests = [test for test in ElementTree.parse(report).iter("testcase") if test.get("name")]
            result["tests"] = {test.get("name"): _outcome_of(test) for test in tests}
    if figures := [anonymous(line.strip()) for line in text.splitlines() if _FIGURE.match(line)]:
        result["figures"] = figures
    if result["outcome"] != "passed":
        result["output"] = last_lines(text)
    return result


def _earlier_parts(machine):
    """Those that the file has from the same machine and code."""
    with contextlib.suppress(OSError, ValueError):
        earlier = json.loads(RESULTS.read_text())
        if earlier["machine"] == machine:
            return earlier["parts"]
    return {}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    chosen = parser.parse_args(arguments).parts or list(PARTS)
    if unknown := [part for part in chosen if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from {', '.join(PARTS)}.")
    machine = describe_machine()
    if why := obstacle(machine):
        print(f"Nothing was run. {why}", file=sys.stderr)
        return 2
    parts = _earlier_parts(machine)
    for part in chosen:
        print(f"{part}: running for up to {LIMIT_SECONDS // 60} minutes.", flush=True)
        parts[part] = run_part(part)
        RESULTS.write_text(json.dumps({"machine": machine, "parts": parts}, indent=1) + "\n")
        print(f"{part}: {parts[part]['outcome']}.", *parts[part].get("figures", ()), sep="\n  ", flush=True)
    print(f"The results are in {RESULTS.name}. Please send us that file.")
    return int(any(parts[part]["outcome"] != "passed" for part in chosen))


if __name__ == "__main__":
    sys.exit(main())
