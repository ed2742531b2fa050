"""Writes our own files into a checkpoint: each rank's resume point, and a first manifest, without checksums.

With these, a copy of the folder resumes exactly. The commit later replaces both.
"""

import io
from pathlib import Path

import torch

from ..formats import FORMAT_VERSION, MANIFEST_FILE, FileEntry, Manifest, ResumePoint
from ..ranks import Ranks
from ..storage.files import replacing, size_of, sizes, write_json
from . import manifest


def gather(ranks: Ranks, point: ResumePoint) -> dict[str, bytes]:
    """Collective. Return, by name, the resume files that belong on this rank's disk."""
    torch.save({**point, "format_version": FORMAT_VERSION}, buffer := io.BytesIO())
    everyone = ranks.gather(buffer.getvalue())
    return {manifest.resume_file(rank): everyone[rank] for rank in ranks.disk_peers}


def write(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        with replacing(folder / name) as draft:
            draft.write_bytes(content)


def write_first_manifest(folder: Path, content: Manifest) -> None:
    found = sizes(folder, size_of)
    files = {name: FileEntry(size=size, xxh3_128=None) for name, size in found.items() if name != MANIFEST_FILE}
    write_json(folder / MANIFEST_FILE, manifest.with_digest({**content, "unsettled": True, "files": files}))
