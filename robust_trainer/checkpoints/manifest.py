"""Reads and checks a manifest, which lists a checkpoint's files and, once it is committed, their checksums."""

import json
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import xxhash

from ..errors import CheckpointError
from ..formats import FORMAT_VERSION, MANIFEST_FILE, Manifest
from ..storage.files import strict_json
from .problem import Problem

MAX_BYTES = 64 << 20


class Damaged(Exception):
    """Raised for a manifest that is there and can't be trusted."""

    def __init__(self, cause: object) -> None:
        self.problem = Problem(MANIFEST_FILE, f"is malformed ({cause})")
        super().__init__(str(self.problem))


def resume_file(rank: int | str) -> str:
    return f"robust_resume_{rank}.pt"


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


def with_digest(content: Manifest) -> dict[str, object]:
    """Return the manifest as it is written: plain JSON, with the format's version and a digest of itself."""
    plain = json.loads(strict_json({"format_version": FORMAT_VERSION, **content}))
    return {**plain, "digest": _digest(plain)}


def read(folder: Path) -> Manifest | None:
    """Read a folder's manifest, if it has one. Its own digest shows damage to any value in it."""
    path = folder / MANIFEST_FILE
    if not path.exists():
        return None
    try:
        if not path.is_file():
            raise OSError("not a file")
        with path.open("rb") as file:
            return parse(file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES) + 1), str(folder))
    except OSError as error:
        raise Damaged(error) from None


def parse(text: bytes, folder: str) -> Manifest:
    try:
        if len(text) > MAX_BYTES:
            raise ValueError("too large for a manifest")
        content = json.loads(text)
        if content.pop("digest") != _digest(content):
            raise ValueError("its digest doesn't match")
        if content["format_version"] > FORMAT_VERSION:
            raise CheckpointError(f"{folder} has format version {content['format_version']}. Upgrade robust_trainer.")
        _validate(content)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(error) from None
    return content


def _validate(content: Manifest) -> None:
    shape = {"id": str, "step": int, "run": dict, "settings": dict, "files": dict}
    if not all(isinstance(content.get(key), kind) for key, kind in shape.items()) or not content["files"]:
        raise ValueError("a field has the wrong type")
    for name, entry in content["files"].items():
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or name[1:2] == ":" or "\0" in name:
            raise ValueError(f"it names {name!r}, outside its folder")
        if not isinstance(entry["size"], int) or not isinstance(entry["xxh3_128"], str | None):
            raise ValueError(f"the entry for {name!r} is incomplete")


def is_only_to_resume(content: Manifest | None) -> bool:
    return bool(content and content.get("only_to_resume"))


def has_checksums(content: Manifest) -> bool:
    return all(entry["xxh3_128"] for entry in content["files"].values())


def read_if_sound(folder: Path) -> Manifest | None:
    try:
        return read(folder)
    except Damaged:
        return None
