"""The manifest: what a checkpoint holds, written last, so that its presence is the commit."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from ..errors import CheckpointError
from ..record.files import FORMAT_VERSION, strict_json, write_json

MANIFEST_FILE = "robust_manifest.json"
_MAX_MANIFEST_BYTES = 64 << 20
_CHUNK_BYTES = 4 << 20

Manifest = dict[str, Any]


class Damaged(Exception):
    """Says which file, and what is wrong with it."""


def resume_file(rank: int) -> str:
    return f"robust_resume_{rank}.pt"


def checksum(path: Path, progress: Callable[[], object] = int) -> str:
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(min(_CHUNK_BYTES, path.stat().st_size + 1)))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
            progress()
    return digest.hexdigest()


def sizes(folder: Path) -> dict[str, int]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in found}


def share_out(file_sizes: Mapping[str, int], workers: int) -> list[list[str]]:
    """Deal the files so that each worker gets about as many bytes. Every rank arrives at the same answer."""
    shares: list[list[str]] = [[] for _ in range(workers)]
    loads = [0] * workers
    for name in sorted(file_sizes, key=lambda name: (-file_sizes[name], name)):
        lightest = loads.index(min(loads))
        shares[lightest].append(name)
        loads[lightest] += file_sizes[name] + 1
    return shares


def _digest(content: Manifest) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def write(folder: Path, content: Manifest) -> None:
    content = json.loads(strict_json({"format_version": FORMAT_VERSION, **content}))
    write_json(folder / MANIFEST_FILE, {**content, "digest": _digest(content)}, durable=True)


def read(folder: Path) -> Manifest | None:
    """None where there is no manifest. Its own digest shows damage to any value in it."""
    path = folder / MANIFEST_FILE
    if not path.exists():
        return None
    try:
        if not path.is_file() or path.stat().st_size > _MAX_MANIFEST_BYTES:
            raise ValueError("not a file of a manifest's size")
        content = json.loads(path.read_bytes())
        if content.pop("digest") != _digest(content):
            raise ValueError("its digest doesn't match")
        if content["format_version"] > FORMAT_VERSION:
            raise CheckpointError(f"{path} has format version {content['format_version']}. Upgrade robust_trainer.")
        _validate(content)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{MANIFEST_FILE} is malformed ({error})") from None
    return content


def _validate(content: Manifest) -> None:
    shape = {"id": str, "step": int, "run": dict, "settings": dict, "files": dict}
    if not all(isinstance(content[key], kind) for key, kind in shape.items()) or not content["files"]:
        raise ValueError("a field has the wrong type")
    for name, entry in content["files"].items():
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or name[1:2] == ":" or "\0" in name:
            raise ValueError(f"it names {name!r}, outside its folder")
        if not isinstance(entry["size"], int) or not isinstance(entry["xxh3_128"], str):
            raise ValueError(f"the entry for {name!r} is incomplete")


def read_if_sound(folder: Path) -> Manifest | None:
    try:
        return read(folder)
    except Damaged:
        return None
