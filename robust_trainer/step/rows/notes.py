"""What a loader has learned of its rows, on its way to the training thread. The batches themselves carry nothing."""

import contextlib
import itertools
import json
import os
import tempfile
import weakref
from collections import deque
from pathlib import Path

from torch.utils.data import get_worker_info

from .bad import BadRow
from .origins import Collated, Origin

_MOST_WAITING = 100_000  # Sequences. A resume collates batches that it never trains on.
BATCHES_AT_ONCE = 32  # Code that runs once a step is several times slower than in a loop, as the caches have lost it.
_MOST_COPIES = 256 * BATCHES_AT_ONCE  # Of one sequence.


class Notes:
    """The origin of each collated sequence, by its digest, and the rows that were left out.

    Worker processes append theirs to a file, which is so complete before their batch arrives.
    """

    def __init__(self, has_workers: bool) -> None:
        self._origins: dict[int, deque[Origin]] = {}
        self._unmatched: deque[Collated] = deque()  # A thread of the user's may be adding to it.
        self._bad: list[BadRow] = []
        self._path: str | None = None
        self._read = 0
        self.has_sources = False
        if has_workers:
            with contextlib.suppress(OSError):  # Then no row is left out, and none has a number.
                handle, self._path = tempfile.mkstemp(prefix="robust-rows-")
                os.close(handle)
                weakref.finalize(self, _remove, self._path, os.getpid())

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_origins": {}, "_unmatched": deque(), "_bad": []}

    def write(self, batch: Collated, bad: list[BadRow]) -> bool:
        """Returns whether the training thread will get them."""
        if get_worker_info() is None:
            self._unmatched.append(batch)
            self._bad += bad
            self.has_sources |= batch.has_sources
            if len(self._unmatched) > BATCHES_AT_ONCE:
                self._match()
            return True
        with contextlib.suppress(OSError), open(self._path or "", "ab", buffering=0) as file:
            file.write(json.dumps([batch.origins(), bad]).encode() + b"\n")
            return True
        return False

    def _match(self) -> None:
        while self._unmatched:
            self._add(self._unmatched.popleft().origins())

    def _add(self, origins: list[tuple[int, Origin]]) -> None:
        for digest, origin in origins:
            self._origins.setdefault(digest, deque(maxlen=_MOST_COPIES)).append(origin)
            self.has_sources |= origin.source is not None
        if len(self._origins) > _MOST_WAITING:
            self._origins = dict(itertools.islice(self._origins.items(), _MOST_WAITING // 2, None))

    def collect(self) -> None:
        """Takes in what the workers have written."""
        if self._path is None:
            return
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(self._read)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                self._read += len(line)
                with contextlib.suppress(ValueError):  # A full disk may have cut it.
                    origins, bad = json.loads(line)
                    self._add([(digest, Origin(*origin)) for digest, origin in origins])
                    self._bad += [BadRow(*row) for row in bad]

    def take_origin(self, digest: int) -> Origin:
        if self._unmatched:
            self._match()
        waiting = self._origins.get(digest)
        if not waiting:
            return Origin()
        if len(waiting) == 1:
            del self._origins[digest]
        return waiting.popleft()

    def take_bad(self) -> list[BadRow]:
        bad = self._bad
        self._bad = []
        return bad


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        Path(path).unlink(missing_ok=True)
