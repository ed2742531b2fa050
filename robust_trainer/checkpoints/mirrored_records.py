"""Moves a run's log, events and status between ``output_dir`` and the mirror. Imports no torch."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..formats import EVENTS_FILE, LOG_FILE, OWN_FOLDER, STATUS_FILE
from ..record import outgoing
from ..storage.files import replacing
from ..storage.remote import Remote

# The status comes last, since it tells the next launch that the others need not be copied again.
RECORDS = (f"{OWN_FOLDER}/earlier/{LOG_FILE}", LOG_FILE, EVENTS_FILE, STATUS_FILE)
RECORDS_EVERY_SECONDS = 15.0
_READS = 3


def read(remote: Remote, name: str) -> bytes | None:
    """A record's content. pyarrow cuts short a file that grows while it is read, so broken JSON is read again."""
    for _ in range(_READS):
        content = remote.read(name)
        if content is None or not name.endswith(".json") or _parsed(content):
            break
    return content


def put(remote: Remote, run_dir: Path, name: str) -> None:
    """Upload one record, without what must stay on this machine."""
    content = (run_dir / name).read_bytes()
    if name == EVENTS_FILE:
        content = b"".join(map(outgoing.event_line, content.splitlines()))
    elif name == STATUS_FILE:
        content = outgoing.status_file(content)
    remote.replace(name, content)


def get(remote: Remote, run_dir: Path, names: Sequence[str] = RECORDS) -> None:
    """Download the records. Events that are in ``run_dir`` stay, as they say more, or never reached the mirror."""
    for name in names:
        path = run_dir / name
        if not (content := read(remote, name)):  # An earlier release emptied the file that a kill caught it writing.
            continue
        if name == EVENTS_FILE and path.is_file():
            content = _joined(path.read_bytes(), content)
        with replacing(path) as draft:
            draft.write_bytes(content)


def set_aside(remote: Remote, run: object) -> None:
    """Copy the mirror's records to where another run won't write over them."""
    for name in RECORDS:
        if content := remote.read(name):
            remote.replace(f"{OWN_FOLDER}/earlier/run-{run}/{name}", content)


def last_attempt(remote: Remote) -> int:
    """The number of the last attempt that the mirror's events know of."""
    attempts = [_parsed(line).get("attempt") for line in (remote.read(EVENTS_FILE) or b"").splitlines()]
    return max((attempt for attempt in attempts if isinstance(attempt, int)), default=0)


def _parsed(line: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict):
            return row
    return {}


def _identity(line: bytes) -> str:
    event = _parsed(line)
    return f"{event.get('time')} {event.get('kind')}"


def _joined(own: bytes, mirrored: bytes) -> bytes:
    """The events of both, such that the mirror's latest run is the last."""
    own_lines = own.splitlines()
    known = set(map(_identity, own_lines))
    new_lines = [line for line in mirrored.splitlines() if _identity(line) not in known]
    return b"".join(line + b"\n" for line in [*own_lines, *new_lines])
