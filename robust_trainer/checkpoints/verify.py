"""Judges whether a checkpoint can be trusted: by its manifest, or as far as stock's files allow. Imports no torch."""

import contextlib
import json
import math
import re
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from safetensors import safe_open

from ..formats import MANIFEST_FILE, Checkpoint, FileEntry, Manifest
from ..storage import storage_at
from ..storage.base import step_of
from ..storage.files import checksum, size_of, sizes
from . import manifest
from .manifest import Damaged
from .problem import Problem

STATE_FILE = "trainer_state.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", *ADAPTER_FILES, *(f"*/{name}" for name in ADAPTER_FILES))
_ENGINE_FILES = ("pytorch_model_fsdp*", "global_step*")
_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin", "optimizer_0", "global_step*")
_DESCRIPTIONS = re.compile(
    r".*\.(md|jinja)|(\w+_)?config\.json|(tokenizer|special_tokens_map|added_tokens|chat_template)\.json|training_args\.bin"
)
_READ_BY_A_RESUME = ("config.json", "adapter_config.json")
_READERS = 4  # Reading and hashing release the GIL.


@dataclass
class Verdict:
    """The outcome of examining a checkpoint. ``plausible`` means that it has no checksums, but a sound structure."""

    verdict: Literal["verified", "plausible", "damaged", "unfinished"]
    problems: list[Problem] = field(default_factory=list)
    manifest: Manifest | None = None


def has_any(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def has_shards(folder: Path) -> bool:
    return has_any(folder, _ENGINE_FILES)


def has_weights(folder: Path) -> bool:
    return has_any(folder, WEIGHT_FILES + _ENGINE_FILES)


def has_optimizer(folder: Path) -> bool:
    return has_any(folder, _OPTIMIZER_FILES)


def ranks_that_wrote(folder: Path) -> int:
    """By the manifest, or for stock's checkpoints by the files of random state."""
    content = manifest.read_if_sound(folder)
    return content["settings"]["world_size"] if content else max(len(list(folder.glob("rng_state_*.pth"))), 1)


def _no_progress() -> None:
    """Stands in where nobody watches a read."""


def examine(folder: Path, share: tuple[int, int] = (0, 1), progress: Callable[[], object] = _no_progress) -> Verdict:
    """Judge a checkpoint. ``share`` is (i, n): read only the i-th of n parts, as the other ranks read the rest."""
    if not folder.is_dir():
        return Verdict("damaged", [Problem(None, "the folder is missing")])
    try:
        content = manifest.read(folder)
    except Damaged as damage:
        return Verdict("damaged", [damage.problem])
    if content is None:
        if storage_at(folder.parent).is_pending(folder.name):
            return Verdict("unfinished", [Problem(None, "its save was cut off")])
        if has_any(folder, (manifest.resume_file("*"),)):
            return Verdict("damaged", [Problem(MANIFEST_FILE, "is missing")])
        return _examine_stock(folder, share)
    files = content["files"]
    if not manifest.has_checksums(content):
        return _examine_uncommitted(folder, content, share)
    mine = set(manifest.share_out({name: entry["size"] for name, entry in files.items()}, share[1])[share[0]])
    with ThreadPoolExecutor(_READERS) as pool:
        found = pool.map(lambda name: _difference(folder / name, files[name], name in mine, progress), files)
        problems = [Problem(name, text) for name, text in zip(files, found, strict=True) if text]
    return Verdict("damaged" if problems else "verified", problems, content)


def _difference(path: Path, entry: FileEntry, read_it: bool, progress: Callable[[], object]) -> str | None:
    try:
        if not path.is_file():
            return "is missing" if entry["size"] else None  # An empty file is some program's marker.
        if (size := size_of(path)) != entry["size"]:
            return f"has {size} bytes instead of {entry['size']}"
        if read_it and checksum(path, progress) != entry:
            return "doesn't match its checksum"
    except OSError as error:
        return f"can't be read ({error})"
    return None


def _examine_uncommitted(folder: Path, content: Manifest, share: tuple[int, int]) -> Verdict:
    """Judge a checkpoint by its first manifest. A power cut or a copy in progress may have left less than that."""
    problems = []
    for name, entry in content["files"].items():
        is_replaced = name.startswith("robust_resume_") and (folder / name).is_file()  # The commit may have begun.
        if not is_replaced and (text := _difference(folder / name, entry, False, _no_progress)):
            problems.append(Problem(name, text))
    problems = problems or _malformed(folder, {name: entry["size"] for name, entry in content["files"].items()}, share)
    if not problems:
        return Verdict("plausible", problems, content)
    return Verdict("unfinished" if storage_at(folder.parent).is_pending(folder.name) else "damaged", problems, content)


def is_harmless(folder: Path, file: str | None) -> bool:
    """Whether this is a file that people edit and that stock's resume takes nothing from. JSON has to stay JSON."""
    if file is None:
        return False
    path = folder / file
    is_description = bool(_DESCRIPTIONS.fullmatch(path.name))
    is_users = path.suffix == ".json" and not (is_description or path.name.endswith((STATE_FILE, ".index.json")))
    try:
        if is_users or path.name in _READ_BY_A_RESUME:
            json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return is_description or is_users


def _examine_stock(folder: Path, share: tuple[int, int]) -> Verdict:
    if not (folder / STATE_FILE).is_file():  # Stock writes it last.
        return Verdict("unfinished", [Problem(STATE_FILE, "is missing")])
    problems = []
    if not has_weights(folder):
        problems.append(Problem(None, "the weights are missing"))
    present = {"optimizer.pt": has_optimizer(folder), "rng_state.pth": has_any(folder, ("rng_state*.pth",))}
    if not has_any(folder, ("global_step*",)):  # DeepSpeed may keep the scheduler itself.
        present["scheduler.pt"] = (folder / "scheduler.pt").is_file()
    if any(present.values()):  # With none of them, it was saved with save_only_model.
        problems += [Problem(name, "is missing") for name, there in present.items() if not there]
    ranks = len(list(folder.glob("rng_state_*.pth")))
    expected = (
        f"rng_state_{rank}.pth" for rank in range(max(ranks, 2) if (folder / "rng_state_0.pth").exists() else 0)
    )
    problems += [Problem(name, "is missing") for name in expected if not (folder / name).is_file()]
    problems += _malformed(folder, sizes(folder), share)
    return Verdict("damaged" if problems else "plausible", problems)


def _malformed(folder: Path, files: dict[str, int], share: tuple[int, int]) -> list[Problem]:
    problems = []
    for name in manifest.share_out(files, share[1])[share[0]]:
        try:
            _check_structure(folder / name)
        except Exception as error:  # Each format's parser has errors of its own.
            problems.append(Problem(name, f"is cut short or corrupt ({error})"))
    return problems


def _check_structure(path: Path) -> None:
    if path.suffix == ".safetensors":
        tensor_sizes(path)
    elif path.name == STATE_FILE:
        int(json.loads(path.read_bytes())["global_step"])
    elif path.name.endswith(".index.json"):
        for shard in set(json.loads(path.read_bytes())["weight_map"].values()):
            if not (path.parent / shard).is_file():
                raise ValueError(f"{shard} is missing")
    elif path.suffix in (".pt", ".pth", ".bin"):
        with zipfile.ZipFile(path) as archive:
            if broken := archive.testzip():
                raise ValueError(f"{broken} fails its CRC")


def tensor_sizes(path: Path) -> dict[str, int]:
    """The element count of each tensor in a safetensors file. Opening refuses one that is short or overlong."""
    with safe_open(path, "np") as file:
        return {name: math.prod(file.get_slice(name).get_shape()) for name in list(file.keys())}


def _bytes_in(folder: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return sum(sizes(folder).values())
    return 0


def survey(folder: Path) -> list[Checkpoint]:
    """A verdict on every checkpoint in a run's folder, or on the one checkpoint that ``folder`` is."""
    is_checkpoint = step_of(folder.name) is not None or (folder / MANIFEST_FILE).exists()
    rows: list[Checkpoint] = []
    paths = [folder] if is_checkpoint else [folder / name for name in storage_at(folder).names()]
    for path in paths:
        found = examine(path)
        content = found.manifest or {}
        if not path.is_dir():  # A running job has rotated it away meanwhile.
            continue
        rows.append(
            {
                "name": path.name,
                "step": content.get("step", step_of(path.name) or 0),
                "verdict": found.verdict,
                "problems": [str(problem) for problem in found.problems],
                "bytes": _bytes_in(path),
                "weights_finite": content.get("weights_finite") if found.verdict == "verified" else None,
            }
        )
    return rows
