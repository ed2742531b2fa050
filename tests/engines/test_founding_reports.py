"""The five reports that the project grew from, each on its own stack and engine: stock fails, and we don't."""

import json
import os

import pytest
import torch
from transformers import TrainerCallback

from tests import faults, processes, tiny
from tests.compat.test_token_counts import Elsewhere
from tests.engines.engine import build, keep, kept, needs, rank

pytestmark = [pytest.mark.engines, pytest.mark.versioned]


def fails_with(folder, text, function, *args):
    """Runs stock, and returns whether some rank's error held that text."""
    codes = processes.run_ranks(noting_errors, folder, function, tiny.stock, *args)
    return any(codes) and any(text in path.read_text() for path in folder.glob("error-*"))


def noting_errors(folder, function, *args):
    try:
        function(*args)
    except Exception as error:
        (folder / f"error-{rank()}").write_text(f"{type(error).__name__}: {error}")
        raise


def train(kind, engine, folder, options):
    trainer = tiny.trained(build(kind, engine, folder / kind.__name__, **options))
    keep(trainer, folder, kind.__name__)


@needs("zero2", (4, 38))
def test_transformers_29207_a_tensor_in_the_log_history(tmp_path):
    assert fails_with(tmp_path, "Tensor is not JSON serializable", train, "zero2", tmp_path, {"save_steps": 2})
    assert processes.run_ranks(train, tiny.ours, "zero2", tmp_path, {"save_steps": 2}) == [0, 0]
    history = json.loads((tmp_path / "ours/checkpoint-6/trainer_state.json").read_text())["log_history"]
    assert history[0]["grad_norm"] > 0


def odd_batch_count(**options):
    return {"train_dataset": tiny.rows(20), **options}


@needs("fsdp1", (4, 46))
def test_transformers_35106_a_step_on_an_unsynchronised_backward(tmp_path):
    options = odd_batch_count(bf16=True)
    assert fails_with(tmp_path, "expected dtype float for `end`", train, "fsdp1-offload", tmp_path, options)
    assert processes.run_ranks(train, tiny.ours, "fsdp1-offload", tmp_path, options) == [0, 0]
    assert not faults.events(tmp_path / "ours", "state_repaired"), "a cast would only have hidden the cause"


@needs("ddp", (4, 46))
def test_transformers_35106_drifting_replicas(tmp_path):
    for kind in (tiny.stock, tiny.ours):
        assert processes.run_ranks(train, kind, "ddp", tmp_path, odd_batch_count()) == [0, 0]
    assert not torch.equal(*kept(tmp_path, "stock"))
    assert torch.equal(*kept(tmp_path, "ours"))


def train_padding_free(kind, folder):
    os.environ["ACCELERATE_DEBUG_MODE"] = "1"  # Makes accelerate compare the devices, as NCCL would.
    unpadded = {"accept_findings": ["rows_leak"]} if kind is tiny.ours else {}  # The cure would pad the rows.
    trainer, tensor = build(kind, "ddp", folder, padding_free=True, **unpadded), torch.tensor
    torch.tensor = lambda data, **options: (
        tensor(data, **options)
        if "device" in options or not isinstance(data, int)
        else tensor(data).as_subclass(Elsewhere)
    )
    trainer.train()


@needs("ddp", (4, 50))
def test_trl_3244_a_token_count_on_the_wrong_device(tmp_path):
    assert fails_with(tmp_path, "DistributedOperationException", train_padding_free, tmp_path / "stock")
    assert processes.run_ranks(train_padding_free, tiny.ours, tmp_path / "ours") == [0, 0]


def train_on_nans(kind, folder):
    trainer = build(kind, "fsdp1", folder / kind.__name__, max_steps=14, save_steps=2)
    try:
        (faults.poison_loss(trainer, range(3, 99)) if rank() == 1 else trainer).train()
    finally:
        keep(trainer, folder, kind.__name__)
    assert trainer.state.log_history[-2]["loss"] == 0.0


@needs("fsdp1")
def test_fms_hf_tuning_290_a_dead_run_that_logs_zero(tmp_path):
    assert processes.run_ranks(train_on_nans, tiny.stock, tmp_path) == [0, 0]
    assert kept(tmp_path, "stock")[0].isnan().any()
    assert processes.run_ranks(train_on_nans, tiny.ours, tmp_path) == [1, 1]
    assert all(shard.isfinite().all() for shard in kept(tmp_path, "ours"))
    assert faults.status(tmp_path / "ours")["error"]["type"] == "DivergedError"


class ClosesOnEvaluation(TrainerCallback):
    """A log writer with the reported fault. Stock has no log file of its own."""

    file = None

    def on_train_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            os.makedirs(args.output_dir, exist_ok=True)
            self.file = open(os.path.join(args.output_dir, "trainer_log.jsonl"), "w")  # noqa: SIM115

    def on_log(self, args, state, control, logs, **_):
        if self.file and not self.file.closed:
            print(json.dumps({"current_steps": state.global_step}), file=self.file)

    def on_evaluate(self, args, state, control, **_):
        if self.file:
            self.file.close()


@needs("zero3")
def test_llama_factory_3658_a_log_that_ends_at_the_first_evaluation(tmp_path):
    options = {"eval_dataset": tiny.rows(4), "eval_strategy": "steps", "eval_steps": 2}
    options["callbacks"] = [ClosesOnEvaluation()]
    assert processes.run_ranks(train, tiny.stock, "zero3", tmp_path, options) == [0, 0]
    assert [row["current_steps"] for row in faults.log_rows(tmp_path / "stock")] == [1, 2, 2]
    assert processes.run_ranks(train, tiny.ours, "zero3", tmp_path, {**options, "report_to": ["tensorboard"]}) == [0, 0]
    # The callback writes the same file from its start, so its rows land on our first one. Every later one is whole.
    theirs, shared = ((tmp_path / name / "trainer_log.jsonl").read_text() for name in ("stock", "ours"))
    assert shared.startswith(theirs)
    _overwritten, *ours = shared.removeprefix(theirs).splitlines()
    assert [json.loads(row)["current_steps"] for row in ours] == [2, 2, 3, 4, 4, 5, 6, 6, 6]
    assert all(map(torch.equal, kept(tmp_path, "ours"), kept(tmp_path, "stock")))
