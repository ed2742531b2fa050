"""A remote folder, under drivers that hang, fail half-way, or meet a file that is being replaced."""

import errno
import threading

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile

from robust_trainer.storage.patience import Unanswered
from robust_trainer.storage.remote import Remote
from tests import drivers, faults


@pytest.mark.parametrize(
    "call",
    [lambda remote: remote.listing(""), lambda remote: remote.read("a"), lambda remote: remote.replace("a", b"new")],
    ids=["listing", "read", "replace"],
)
def test_a_call_that_hangs_is_given_up_and_not_repeated(tmp_path, call):
    (tmp_path / "a").write_bytes(b"old")
    calls = []
    ended = threading.Event()
    remote = Remote(drivers.faulty(tmp_path, lambda *what: (calls.append(what), ended.wait(60))))
    remote.patience = 0.3
    with pytest.raises(Unanswered):
        call(remote)
    ended.set()
    assert (len(calls), (tmp_path / "a").read_bytes()) == (1, b"old")


@pytest.mark.versioned
def test_a_file_is_never_opened_to_be_replaced(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    before = (tmp_path / "a").stat().st_ino
    with pytest.raises(faults.Boom):
        Remote(drivers.faulty(tmp_path, lambda *_: faults.boom())).replace("a", b"new")
    assert (tmp_path / "a").read_bytes() == b"old"
    Remote(tmp_path.as_uri()).replace("a", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"new"}
    assert (tmp_path / "a").stat().st_ino != before


def test_a_file_that_was_replaced_in_mid_read_is_read_again(tmp_path):
    def expire(*_):
        if failures:
            raise failures.pop()

    (tmp_path / "a").write_bytes(b"whole")
    remote = Remote(drivers.faulty(tmp_path, expire))
    failures = [OSError(errno.EBUSY, "the ETag has changed")] * 2
    assert remote.read("a") == b"whole"
    failures = [PermissionError("denied")] * 3
    with pytest.raises(PermissionError):
        remote.read("a")


def test_a_write_that_fails_is_not_published():
    done = []

    class Upload(AbstractBufferedFile):
        def _upload_chunk(self, final=False):
            done.append("published")

        def discard(self):
            done.append("discarded")

    class Store(fsspec.AbstractFileSystem):
        def _open(self, path, mode="rb", **_):
            return Upload(self, path, mode)

    fsspec.register_implementation("buffered", Store, clobber=True)
    with pytest.raises(faults.Boom), Remote("buffered://bucket/run").writing("a") as file:
        file.write(b"half")
        faults.boom()
    del file
    assert done == ["discarded"]


def test_a_cache_does_not_hide_what_another_machine_wrote(tmp_path):
    remote = Remote(f"simplecache::{tmp_path.as_uri()}")
    for content in (b"first", b"second"):
        (tmp_path / "a").write_bytes(content)
        assert remote.read("a") == content
