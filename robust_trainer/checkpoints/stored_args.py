"""Keeps secrets out of ``training_args.bin``, the pickled config that stock saves beside every model and pushes."""

import contextlib
import io
import pickle
import pickletools
import struct
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..compat.adapter import TrainerAdapter
from ..compat.hooks import Hook, Original
from ..record.secrets import replacements, without_secrets
from ..storage.files import replacing

ARGS_FILE = "training_args.bin"
_NEVER_PUSHED = ("_", "checkpoint-")  # How the names begin that stock leaves out of a push of output_dir.


def pickled_without_secrets(adapter: TrainerAdapter) -> contextlib.AbstractContextManager[object]:
    """Inside, a pickle or a copy of the config has no secrets. The config itself keeps them, as a push needs them."""
    if not replacements(vars(adapter.trainer.args), blank=None):
        return contextlib.nullcontext()
    return adapter.attach(Hook.PICKLE_ARGS, _reduce)


def _reduce(reduce: Original, protocol: int) -> tuple[Any, ...]:
    build, arguments, state, *rest = reduce(protocol)
    fields = {name: value for name, value in state.items() if name != Hook.PICKLE_ARGS.attribute}
    return (build, arguments, fields | replacements(fields, blank=None), *rest)


def blank_before_push(folder: Path) -> None:
    """Take the secrets out of the configs in a folder, which stock or an earlier release may have written."""
    for path in _pushed_configs(folder):
        if content := _without_its_secrets(path):
            with replacing(path) as draft:
                draft.write_bytes(content)


def blanked_among(checkpoint: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Those of a checkpoint's files that are configs with secrets, each as it would be without them."""
    configs = {name: _without_its_secrets(checkpoint / name) for name in names if Path(name).name == ARGS_FILE}
    return {name: content for name, content in configs.items() if content}


def _pushed_configs(folder: Path) -> Iterator[Path]:
    for entry in folder.glob("*"):
        if entry.name == ARGS_FILE:
            yield entry
        elif entry.is_dir() and not entry.name.startswith(_NEVER_PUSHED):
            yield from entry.rglob(ARGS_FILE)


def _without_its_secrets(path: Path) -> bytes | None:
    """The content that a stored config would have without its secrets, or None if it has none."""
    if not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        blanked = {name: _blanked(content) for name, content in members.items() if name.endswith("/data.pkl")}
    except (zipfile.BadZipFile, ValueError):  # It is damaged, and of no use to anyone but for its secrets.
        members = {}
        blanked = {}
    if members and all(content == members[name] for name, content in blanked.items()):
        return None
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w") as archive:
        for name, content in (members | blanked).items():
            archive.writestr(zipfile.ZipInfo(name), content)  # Without the time, so that its checksum is repeatable.
    return result.getvalue()


def _blanked(pickled: bytes) -> bytes:
    """The pickle without its secrets. It is never loaded, as that runs code, and may need classes that are gone."""
    operations = list(pickletools.genops(pickled))
    ends = [position for *_, position in operations[1:]] + [len(pickled)]
    result = io.BytesIO()
    remembered: dict[object, str] = {}
    previous_text = ""  # In a mapping, that is the name of what comes next.
    for (operation, argument, start), end in zip(operations, ends, strict=True):
        piece = pickled[start:end]
        if operation.name == "BINUNICODE":
            text = without_secrets(argument, previous_text, blank=None)
            previous_text = text if text == argument else ""
            piece = piece if text == argument else _pickled_text(text)
        elif operation.name.endswith("PUT"):
            remembered[argument] = previous_text
        else:
            previous_text = remembered.get(argument, "") if operation.name.endswith("GET") else ""
        result.write(piece)
    return result.getvalue()


def _pickled_text(text: str | None) -> bytes:
    if text is None:
        return pickle.NONE
    encoded = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded
