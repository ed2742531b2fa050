"""Several ranks: separate disks, memory and trimming under DDP, and the count of collectives."""

import contextlib
import functools
import json
import math

import pytest
import torch

from robust_trainer import PreflightError
from robust_trainer.checkpoints import commit, manifest
from tests import faults, processes, tiny
from tests.checkpoints.test_exact_resume import NoisyCollator
from tests.engines.engine import ENGINES, build, forget, keep, kept, needs, rank, same
from tests.engines.test_engines import meet_nans
from tests.guards.test_loss_scaling import OldMean
from tests.step.test_pieces import ragged
from tests.test_mixin import Listens, Ramped

pytestmark = pytest.mark.engines


def train(kind, engine, folder, name, resume=None, **options):
    output_dir = folder / (f"node{rank()}" if options.get("save_on_each_node") else kind.__name__)
    trainer = build(kind, engine, output_dir, **options)
    trainer.train(resume_from_checkpoint=resume)
    keep(trainer, folder, name)

    return trainer


def ran(*args, ranks=2, **options):
    return processes.run_ranks(train, *args, ranks=ranks, **options) == [0] * ranks


@pytest.mark.parametrize("engine", [name for name in ENGINES if name == "fsdp1-sharded"])
def test_stock_loses_adams_state_in_a_sharded_resume(tmp_path, engine):
    assert ran(tiny.stock, engine, tmp_path, "whole", save_steps=4)
    assert ran(tiny.stock, engine, tmp_path, "stock", str(tmp_path / "stock/checkpoint-4"))
    assert not same(kept(tmp_path, "stock"), kept(tmp_path, "whole"))
    assert ran(tiny.ours, engine, tmp_path, "ours", str(tmp_path / "stock/checkpoint-4"))
    assert same(kept(tmp_path, "ours"), kept(tmp_path, "whole"))


@needs("ddp")
def test_nodes_with_their_own_disks_agree_on_the_checkpoint(tmp_path):
    options = {"save_on_each_node": True, "save_steps": 2, "nodes": 2}
    assert ran(tiny.ours, "ddp", tmp_path, "whole", **options)
    assert (tmp_path / "node1/checkpoint-6/model.safetensors").is_file()
    forget(tmp_path / "node1", 6, 4)
    assert ran(tiny.ours, "ddp", tmp_path, "resumed", True, **options)
    assert same(kept(tmp_path, "resumed"), kept(tmp_path, "whole"))
    assert [faults.events(tmp_path / node, "resumed")[0]["checkpoint"] for node in ("node0", "node1")] == [
        "checkpoint-2"
    ] * 2
    assert len(faults.events(tmp_path / "node0", "quarantined")) == 2


@needs("ddp", (5, 27))
def test_stock_writes_no_weights_on_the_second_node(tmp_path):
    assert ran(tiny.stock, "ddp", tmp_path, "stock", save_on_each_node=True, save_steps=6, nodes=2)
    assert not (tmp_path / "node1/checkpoint-6/model.safetensors").exists()


def train_noisily(kind, folder, name, resume):
    options = {"data_collator": NoisyCollator(), "train_dataset": tiny.rows(16), "max_steps": 7}
    train(
        kind, "ddp", folder, name, resume, **options, **({"save_steps": 5, "background_save": True} if resume else {})
    )


@needs("ddp")
def test_a_later_epoch_with_a_random_collator_and_background_saves(tmp_path):
    assert processes.run_ranks(train_noisily, tiny.stock, tmp_path, "stock", False) == [0, 0]
    assert processes.run_ranks(train_noisily, tiny.ours, tmp_path, "whole", True) == [0, 0]
    forget(tmp_path / "ours", 7)
    assert processes.run_ranks(train_noisily, tiny.ours, tmp_path, "resumed", True) == [0, 0]
    assert same(kept(tmp_path, "resumed"), kept(tmp_path, "stock"))


def count_collectives(folder):
    counts, hashed, checksum = [], [], commit.checksum
    commit.checksum = lambda path, progress: (hashed.append(path.name), checksum(path, progress))[1]
    for kind in (tiny.stock, tiny.ours):
        marks = []

        def note(marks=marks, **_):
            marks.append(torch.distributed.group.WORLD._get_sequence_number_for_group())

        # In one epoch, at whose end the ranks merge their worst rows.
        options = {"train_dataset": tiny.rows(128), "max_steps": 7, "save_steps": 7}
        build(kind, "ddp", folder, callbacks=[faults.At("on_step_end", [4, 7], note)], **options).train()
        counts.append(marks[1] - marks[0])
    assert counts[1] - counts[0] == 3, "one collective in each of three steps, after the first updates were judged"
    (folder / f"hashed-{rank()}.json").write_text(json.dumps(hashed))


@needs("ddp")
@pytest.mark.parametrize("ranks", [2, 4])
def test_one_collective_a_step_and_shared_hashing(tmp_path, ranks):
    assert processes.run_ranks(count_collectives, tmp_path, ranks=ranks) == [0] * ranks
    shares = [json.loads(path.read_text()) for path in tmp_path.glob("hashed-*")]
    assert all(shares)
    assert sorted(name for share in shares for name in share) == sorted(
        manifest.read(tmp_path / "checkpoint-7")["files"]
    )


def uneven(kind, folder, engine="ddp", **options):
    sizes = {"per_device_train_batch_size": 4, "max_steps": 3, "optim": "sgd", "learning_rate": 0.5}
    return build(kind, engine, folder, model=tiny.model(), train_dataset=ragged(), **{**sizes, **options})


def short_of_memory(folder, unused):
    """Tiny buckets, so that some are already sent when the backward pass fails."""
    options = {"ddp_find_unused_parameters": unused, "ddp_bucket_cap_mb": 0.001, "eval_dataset": ragged()}
    options |= {"eval_strategy": "steps", "eval_steps": 3}
    reference = tiny.trained(uneven(tiny.stock, folder / "stock", **options))
    cases = [("trim", None, None)] + [
        (where, step, sync) for where in ("forward", "backward") for step, sync in ((0, True), (1, False), (2, True))
    ]
    for where, step, sync in cases:
        trainer = uneven(tiny.ours, folder / f"{where}{step}", trim_padding=where == "trim", **options)

        failures = []

        def is_due(trainer=trainer, step=step, sync=sync, failures=failures):
            evaluates = step and not trainer.model.training
            now = (trainer.state.global_step, trainer.accelerator.sync_gradients) == (step, sync)
            if rank() != 1 or not (evaluates or now) or (failures and not step):
                return False
            failures.append(step)
            return True

        # The first step's last batch may be short, so there the limit is lower, and strikes once.
        faults.limit_memory(trainer, math.inf if where == "trim" else 61 if step else 20, where, is_due)
        before = tiny.weights(trainer)
        trainer.train()
        assert (tiny.weights(trainer) - tiny.weights(reference)).norm() < 1e-5 * (
            tiny.weights(reference) - before
        ).norm()
        for entry, expected in zip(trainer.state.log_history, reference.state.log_history, strict=True):
            for name in {"loss", "num_tokens", "entropy", "mean_token_accuracy", "eval_loss"} & set(expected):
                assert entry[name] == pytest.approx(expected[name], rel=1e-4), (where, step, name)
        keep(trainer, folder, f"{where}{step}")


@pytest.mark.versioned
@needs("ddp")
@pytest.mark.parametrize("unused", [False, True])
def test_one_ranks_shortage_and_trimming_give_stocks_update(tmp_path, unused):
    assert processes.run_ranks(short_of_memory, tmp_path, unused) == [0, 0]
    for case in [path for path in tmp_path.iterdir() if path.is_dir() and path.name != "stock"]:
        assert torch.equal(*kept(tmp_path, case.name))
        assert bool(faults.events(case, "out_of_memory")) != case.name.startswith("trim"), case.name


def ours_with_own_loss(folder, **options):
    return tiny.build(OldMean, folder, **options)


def hopeless(kind, engine, folder):
    trainer = uneven(kind, folder, engine)
    faults.limit_memory(trainer, 3, only_if=lambda: rank() == 1 and trainer.state.global_step == 1)
    trainer.train()


@pytest.mark.parametrize(
    ("kind", "engine", "reason", "saved"),
    [
        pytest.param(tiny.ours, "ddp", "A single row", [1], marks=needs("ddp")),
        pytest.param(ours_with_own_loss, "ddp", "loss is custom", [], marks=needs("ddp", (5, 27))),
        pytest.param(ours_with_own_loss, "fsdp2", "loss is custom", [], marks=needs("fsdp2")),
    ],
)
def test_a_shortage_that_cannot_be_retried_stops_every_rank(tmp_path, kind, engine, reason, saved):
    assert processes.run_ranks(hopeless, kind, engine, tmp_path) == [1, 1]
    assert reason in faults.status(tmp_path)["error"]["message"]
    assert faults.checkpoints(tmp_path) == saved


def fail_everywhere(folder):
    build(tiny.ours, "ddp", folder / "ours", callbacks=[faults.At("on_substep_end", 3, faults.boom)]).train()


@pytest.mark.versioned
@needs("ddp")
def test_an_exception_on_every_rank_saves_the_last_step(tmp_path):
    assert processes.run_ranks(fail_everywhere, tmp_path) == [1, 1]
    assert faults.checkpoints(tmp_path / "ours") == [3]
    assert ran(tiny.ours, "ddp", tmp_path, "resumed", True) and ran(tiny.stock, "ddp", tmp_path, "stock")
    assert same(kept(tmp_path, "resumed"), kept(tmp_path, "stock"))


def roll_back(folder):
    from tests.guards.test_steps import ROLLBACK, blow_up

    train(
        tiny.stock, "ddp", folder, "stock", max_steps=14, callbacks=[faults.skipping(range(5, 10))], model=tiny.model()
    )
    train(tiny.ours, "ddp", folder, "ours", callbacks=[blow_up(6)], model=tiny.model(), **ROLLBACK)


@needs("ddp")
def test_a_rollback_under_ddp(tmp_path):
    assert processes.run_ranks(roll_back, tmp_path) == [0, 0]
    assert same(kept(tmp_path, "ours"), kept(tmp_path, "stock"))


def refused_on_one_rank(folder):
    trainer = build(tiny.ours, "ddp", folder)
    trainer.model.requires_grad_(rank() == 0)
    trainer.train()


@needs("ddp")
def test_all_ranks_get_preflights_verdict(tmp_path):
    assert processes.run_ranks(refused_on_one_rank, tmp_path) == [1, 1]
    assert faults.status(tmp_path)["error"]["type"] == "PreflightError"


def watched_on_one_rank(folder):
    callbacks = [faults.At("on_pre_optimizer_step", range(9), lambda **_: None)] * (rank() == 0)
    train(tiny.ours, "ddp", folder, "ours", callbacks=callbacks)


@needs("ddp")
def test_a_callback_on_one_rank_only(tmp_path):
    assert processes.run_ranks(watched_on_one_rank, tmp_path) == [0, 0]
    assert torch.equal(*kept(tmp_path, "ours"))


@pytest.mark.parametrize("engine", [f"{name}-offload" for name in ENGINES if name.startswith("zero")])
def test_a_nan_under_zero_with_offload(tmp_path, engine):
    assert processes.run_ranks(meet_nans, engine, tmp_path) == [0, 0]
    assert all(weights.isfinite().all() for weights in kept(tmp_path, "end"))
    assert [event["step"] for event in faults.events(tmp_path, "step_skipped")] == [2, 4]


@needs("fsdp1-lora")
def test_stock_resumes_fsdp1_with_a_fresh_adapter(tmp_path):
    assert ran(tiny.stock, "fsdp1-lora", tmp_path, "whole", save_steps=4)
    assert ran(tiny.stock, "fsdp1-lora", tmp_path, "resumed", str(tmp_path / "stock/checkpoint-4"))
    assert not same(kept(tmp_path, "resumed"), kept(tmp_path, "whole"))


def use_the_public_hooks(folder):
    def run(name, crash_at=None, resume=None):
        kind = functools.partial(tiny.build, Ramped)
        trainer = build(kind, "ddp", folder / name, save_steps=2, callbacks=[heard := Listens()])
        trainer.seen.count += 0 if resume else 100 * rank()
        trainer.crash_at = crash_at and crash_at + 100 * rank()
        with contextlib.suppress(faults.Boom):
            trainer.train(resume_from_checkpoint=resume)
        keep(trainer, folder, name)
        return int(trainer.seen.count), [name for name, _ in heard.checkpoints]

    assert run("whole") == (12 + 100 * rank(), ["checkpoint-2", "checkpoint-4", "checkpoint-6"])
    assert run("broken", crash_at=6) == (6 + 100 * rank(), ["checkpoint-2", "checkpoint-3"])
    assert run("broken", resume=True) == (12 + 100 * rank(), ["checkpoint-4", "checkpoint-6"])
    trainer = build(tiny.ours, "ddp", folder / "refused")
    trainer.add_preflight_check(lambda _: faults.boom() if rank() else None)
    with pytest.raises(faults.Boom if rank() else PreflightError, match="injected"):
        trainer.train()


@needs("ddp")
def test_each_rank_keeps_its_own_state_and_hears_of_every_commit(tmp_path):
    assert processes.run_ranks(use_the_public_hooks, tmp_path) == [0, 0]
    assert same(kept(tmp_path, "broken"), kept(tmp_path, "whole"))


def train_with_an_own_mean(folder):
    options = {"optim": "sgd", "max_grad_norm": 0.0, "max_steps": 2, "learning_rate": 0.5}

    class Stock(tiny.trl.SFTTrainer):
        def compute_loss(self, model, inputs, **_):
            return OldMean.compute_loss(self, model, inputs)

    stock = functools.partial(tiny.build, Stock)
    for name, kind in (("stock", stock), ("ours", ours_with_own_loss)):
        keep(tiny.trained(build(kind, "zero2", folder / name, model=tiny.model(), **options)), folder, name)


@needs("zero2", (4, 46))
def test_an_own_mean_has_stocks_scale_under_zero(tmp_path):
    assert processes.run_ranks(train_with_an_own_mean, tmp_path) == [0, 0]
    torch.testing.assert_close(kept(tmp_path, "ours"), kept(tmp_path, "stock"))
