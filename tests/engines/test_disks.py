"""Ranks and their disks: shards, nodes with disks of their own, the mirror, and a network disk's stale answers."""

import datetime
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.distributed import distributed_c10d

from robust_trainer import ConfigError
from robust_trainer.checkpoints import save, sharing, verify
from robust_trainer.checkpoints.mirror import Mirror
from robust_trainer.storage.remote import Remote
from tests import faults, processes, tiny
from tests.engines.engine import ENGINES, build, keep, kept, needs, rank, same

pytestmark = pytest.mark.engines


def on_own_disks(engine, folder, machines, **options):
    options = {"save_on_each_node": True, "save_steps": 2, "checkpoint_mirror": (folder / "mirror").as_uri(), **options}
    trainer = build(tiny.ours, engine, folder / f"{machines}{rank()}", **options)
    keep(tiny.trained(trainer, resume_from_checkpoint=True), folder, machines)


@pytest.mark.parametrize("engine", [name for name in ENGINES if name in ("ddp", "fsdp2-sharded", "zero2")])
def test_each_node_mirrors_its_own_part_and_all_parts_count(tmp_path, engine):
    assert processes.run_ranks(on_own_disks, engine, tmp_path, "old", nodes=2) == [0, 0]
    mirror = Mirror(Remote((tmp_path / "mirror").as_uri()))
    *_, before, last = mirror.survey(reads=True)
    assert (before["verdict"], last["name"], last["verdict"]) == ("verified", "checkpoint-6", "verified")
    shutil.rmtree(tmp_path / "mirror/_robust/nodes/1/checkpoint-6")
    assert processes.run_ranks(on_own_disks, engine, tmp_path, "new", save_total_limit=1, nodes=2) == [0, 0]
    assert faults.events(tmp_path / "new0", "resumed")[-1]["checkpoint"] == before["name"]
    assert same(kept(tmp_path, "new"), kept(tmp_path, "old"))
    rows = Mirror(mirror.remote).survey(reads=True)
    assert [(row["step"], row["verdict"]) for row in rows] == [(6, "verified")]


def fetching_for_longer_than_a_collective_waits(folder):
    def slowly(remote, name):
        time.sleep(0.7 * name.startswith("checkpoint-"))
        return reading(remote, name)

    options = {"save_steps": 2, "checkpoint_mirror": (folder / "mirror").as_uri()}
    build(tiny.ours, "ddp", folder / "old", max_steps=2, **options).train()
    reading, Remote.reading = Remote.reading, slowly
    distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=5))  # On the CPU accelerate ignores ddp_timeout.
    build(tiny.ours, "ddp", folder / "new", max_steps=2, **options).train(resume_from_checkpoint=True)


@pytest.mark.skipif("ddp" not in ENGINES, reason="DDP is enough")
@pytest.mark.skipif(not hasattr(distributed_c10d, "_set_pg_timeout"), reason="this torch can't shorten the wait")
def test_ranks_wait_for_a_long_download(tmp_path):
    assert processes.run_ranks(fetching_for_longer_than_a_collective_waits, tmp_path) == [0, 0]
    assert faults.events(tmp_path / "new", "fetched")


def without_a_shared_disk(engine, folder):
    sharing.STALE_SECONDS = 0.5
    with pytest.raises(ConfigError, match="Rank 1 doesn't share output_dir"):
        build(tiny.ours, engine, folder / f"node{rank()}", save_steps=2).train()


@pytest.mark.parametrize("engine", [name for name in ENGINES if name in ("fsdp2-sharded", "zero2")])
def test_shards_on_unshared_disks_are_refused(tmp_path, engine):
    assert processes.run_ranks(without_a_shared_disk, engine, tmp_path, nodes=2) == [0, 0]
    assert not verify.survey(tmp_path / "node0")


def forget_missing_names_only_when_listed(folder):
    """As an NFS client does. This one once asked for every checkpoint before it was there."""
    missing, stat, listdir = {str(folder / f"checkpoint-{step}") for step in (2, 4, 6)}, os.stat, os.listdir

    def stale_stat(path, **options):
        if str(path).startswith(tuple(missing)):
            raise FileNotFoundError(2, "No such file or directory", path)
        return stat(path, **options)

    def refreshing(path):
        if str(path) == str(folder):
            missing.difference_update(str(folder / name) for name in listdir(folder))
        return listdir(path)

    os.stat, os.listdir = stale_stat, refreshing


def load_the_best_over_nfs(folder):
    measured, bytes_written = [], save.Saver.bytes_written
    save.Saver.bytes_written = lambda saver: (measured.append(None), bytes_written(saver))[1]
    if rank() == 1:
        forget_missing_names_only_when_listed(folder)
    evaluation = {"eval_dataset": tiny.rows(4), "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    keep(tiny.trained(build(tiny.ours, "ddp", folder, load_best_model_at_end=True, **evaluation)), folder, "best")
    assert not measured, "a healthy save is not walked by the watchdog"


@needs("ddp")
@pytest.mark.skipif(sys.version_info < (3, 11), reason="this pathlib keeps its own reference to os.stat")
def test_a_stale_missing_name_is_asked_for_again(tmp_path):
    assert processes.run_ranks(load_the_best_over_nfs, tmp_path) == [0, 0]
    assert torch.equal(*kept(tmp_path, "best"))


def with_activation_checkpointing(folder):
    config = {"version": 2, "activation_checkpointing": True, "state_dict_type": "FULL_STATE_DICT"}
    trainer = tiny.trained(build(tiny.ours, "fsdp2", folder, save_steps=6, fsdp_config=config))
    assert any("_checkpoint_wrapped_module" in name for name, _ in trainer.model.named_parameters())
    trainer.save_model()


@needs("fsdp2")
def test_fsdp2_with_activation_checkpointing_saves_the_model(tmp_path):
    assert processes.run_ranks(with_activation_checkpointing, tmp_path) == [0, 0]
    assert (tmp_path / "model.safetensors").read_bytes() == (tmp_path / "checkpoint-6/model.safetensors").read_bytes()


def run_short_in_a_save(folder):
    def short(*_):
        if rank() == 1 and trainer.state.global_step == 4:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory (injected)")

    trainer = build(tiny.ours, "fsdp2", folder, save_steps=2)
    trainer.model.register_state_dict_pre_hook(short)
    trainer.train()


@needs("fsdp2")
def test_a_shortage_in_a_sharded_save_is_named(tmp_path):
    assert processes.run_ranks(run_short_in_a_save, tmp_path) == [1, 1]
    assert "out of memory" in faults.status(tmp_path)["error"]["message"]
    assert faults.checkpoints(tmp_path) == [2]


def lora_without_gathering(folder, name, resume):
    trainer = build(tiny.ours, "zero3-lora-ungathered", folder / name, save_steps=4)
    keep(tiny.trained(trainer, resume_from_checkpoint=resume), folder, name)


@needs("zero3")
def test_zero3_keeps_an_adapter_in_its_shards(tmp_path):
    assert processes.run_ranks(lora_without_gathering, tmp_path, "whole", None) == [0, 0]
    checkpoint = str(Path(tmp_path, "whole/checkpoint-4"))
    assert processes.run_ranks(lora_without_gathering, tmp_path, "resumed", checkpoint) == [0, 0]
    assert same(kept(tmp_path, "resumed"), kept(tmp_path, "whole"))
