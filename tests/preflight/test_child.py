"""The forked child takes nothing from its parent, and leaves nothing behind, however it ends."""

import atexit
import errno
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from robust_trainer.preflight import child
from tests import tiny
from tests.preflight.cases import Source, examine

from .cases import alarms, judge, message, pad, unchecked
from .test_ordinary import streamed_file

SEEN = []
STORED_FAULTS = {"token_ids": "warn", "answers_cut": "warn"}


def leaving_nothing(trainer, source=None):
    process = psutil.Process()
    before = process.children(), process.num_fds(), os.environ.get("TOKENIZERS_PARALLELISM")
    try:
        return examine(trainer, source or Source())
    finally:
        assert (process.children(), process.num_fds(), os.environ.get("TOKENIZERS_PARALLELISM")) == before


def after(action):
    """A collator that does this first."""

    def collate(rows):
        action()
        return pad(rows)

    return collate


def with_stored_faults(folder, action):
    trainer = tiny.stock(folder, data_collator=after(action), model=tiny.model(vocab_size=20), max_length=8)
    limit = SimpleNamespace(max_length=8, max_seq_length=8)  # the oldest trl keeps no record of it
    return leaving_nothing(trainer, Source(tiny.rows(), settings=limit))


class Lines(torch.utils.data.Dataset):
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return os.fstat(self.file.fileno()).st_size // 64

    def __getitem__(self, index):
        return json.loads(self.file.read(64))


@pytest.mark.parametrize("reader", ["dataset", "collator"])
def test_an_open_file_keeps_its_offset(tmp_path, reader):
    path = tmp_path / "rows"
    path.write_text("".join(json.dumps({"input_ids": [6 + i, 7, 1]}).ljust(64) for i in range(20)))
    trainer = tiny.stock(tmp_path, data_collator=pad)
    with path.open("rb", buffering=0) as file:
        if reader == "dataset":
            trainer.train_dataset = Lines(file)
        else:
            trainer.data_collator = after(lambda: file.read(64))
        found = leaving_nothing(trainer)
        assert file.tell() == 0
    assert unchecked(found) and not alarms(found)


def test_a_child_that_hangs_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "DEADLINE_SECONDS", 1)
    found = with_stored_faults(tmp_path, lambda: time.sleep(600))
    assert "no answer in 1 s" in message(found, "unchecked_rows_and_batches")
    assert alarms(found) == STORED_FAULTS


@pytest.mark.parametrize(
    "action",
    [lambda: signal.raise_signal(signal.SIGKILL), lambda: os._exit(0), sys.exit],
    ids=["kill", "_exit", "exit"],
)
def test_a_child_that_dies(tmp_path, action):
    found = with_stored_faults(tmp_path, action)
    assert "died" in message(found, "unchecked_rows_and_batches")
    assert alarms(found) == STORED_FAULTS


def test_a_fork_that_fails(tmp_path, monkeypatch):
    def fork():
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(os, "fork", fork)
    monkeypatch.delenv("TOKENIZERS_PARALLELISM")
    found = with_stored_faults(tmp_path, pytest.fail)
    assert "allocate memory" in message(found, "unchecked_rows_and_batches")
    assert alarms(found) == STORED_FAULTS


def test_off_linux_only_stored_columns_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "sys", SimpleNamespace(platform="darwin"))
    found = with_stored_faults(tmp_path, pytest.fail)
    assert "only on Linux" in message(found, "unchecked_rows_and_batches")
    assert alarms(found) == STORED_FAULTS


def test_globals_and_class_attributes_are_never_swapped_in_the_parent(tmp_path):
    class Collator:
        seen = []

        def __call__(self, rows):
            SEEN.append(None)
            self.seen.append(None)
            return pad(rows)

    def watch(*_):
        states.add((id(SEEN), id(Collator.seen), len(SEEN), len(Collator.seen)))

    trainer, states = tiny.stock(tmp_path, data_collator=Collator()), set()
    watch()
    sys.setprofile(watch)  # at every call and return
    try:
        found = leaving_nothing(trainer)
    finally:
        sys.setprofile(None)
    assert len(states) == 1 and found.summary["rows_sampled"] == 24


@pytest.fixture
def handle():
    earlier = {}
    yield lambda number, handler: earlier.setdefault(number, signal.signal(number, handler))
    for number, handler in earlier.items():
        signal.signal(number, handler)


def test_the_parents_signal_handlers_do_not_run_in_the_child(tmp_path, handle):
    handle(signal.SIGUSR1, lambda *_: (tmp_path / "handled").touch())
    assert unchecked(with_stored_faults(tmp_path, lambda: signal.raise_signal(signal.SIGUSR1)))
    assert not (tmp_path / "handled").exists()


def test_ctrl_c_while_waiting_ends_the_child(tmp_path, handle):
    def interrupt():
        time.sleep(0.2)
        os.kill(parent, signal.SIGINT)
        time.sleep(600)

    parent = os.getpid()
    handle(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        with_stored_faults(tmp_path, interrupt)


def test_sigchld_may_be_ignored(tmp_path, handle):
    handle(signal.SIGCHLD, signal.SIG_IGN)
    assert not leaving_nothing(tiny.stock(tmp_path)).found
    assert "died" in message(with_stored_faults(tmp_path, sys.exit), "unchecked_rows_and_batches")


def test_a_daemon_may_fork_from_any_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(leaving_nothing, tiny.stock(tmp_path)).result().found


def test_a_collective_is_not_waited_for(tmp_path):
    trainer = tiny.stock(tmp_path, data_collator=after(lambda: torch.distributed.all_reduce(torch.ones(1))))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert "other ranks" in message(examine(trainer, Source()), "unchecked_batches")
        trainer.data_collator([{"input_ids": [6]}])
    finally:
        torch.distributed.destroy_process_group()


def busy_program(folder):
    """Has used every thread pool, and has output and an exit handler pending."""

    def use_the_pools():
        (torch.ones(500, 500) @ torch.ones(500, 500)).exp().sum()
        tokenizer(tiny.texts() * 20)
        print("collating", flush=True)

    tokenizer = tiny.tokenizer()
    torch.set_num_threads(2)
    use_the_pools()
    list(torch.utils.data.DataLoader(range(2), num_workers=1))  # installs torch's SIGCHLD handler
    print("examining", file=sys.stderr)
    with open(folder / "log", "w") as log:
        log.write("pending")
        options = {"train_dataset": streamed_file(folder)} if "dataset_text_field" in tiny.STOCK_FIELDS else {}
        list(options.get("train_dataset", ()))
        atexit.register(lambda: os.write(1, b"exiting\n"))
        _, found = judge(folder, data_collator=after(use_the_pools), **options)
    assert found.summary["rows_sampled"] and not unchecked(found), found


@pytest.mark.slow
def test_a_program_with_thread_pools_and_pending_output(tmp_path):
    names = ("OMP_NUM_THREADS", "TOKENIZERS_PARALLELISM")
    environment = {name: value for name, value in os.environ.items() if name not in names}
    code = f"import pathlib, {__name__} as test; test.busy_program(pathlib.Path({str(tmp_path)!r}))"
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("collating") == done.stdout.count("exiting") == 1
    assert "fork" not in done.stderr.partition("examining")[2]
    assert (tmp_path / "log").read_text() == "pending"
