"""Pieces give the whole batch's update: after running out of memory, and with ``trim_padding``."""

import copy
import math
import resource
from unittest import mock

import psutil
import pytest
import torch
import trl
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from robust_trainer import MemoryExhaustedError, RobustSFTTrainer
from robust_trainer.compat.token_counts import GATHERS_LOGITS
from robust_trainer.step.pieces import Rows
from tests import faults, processes, tiny
from tests.conftest import in_contract
from tests.guards import test_loss_scaling as losses
from tests.guards.test_steps import with_scaler

ACCURACY = () if GATHERS_LOGITS else ("mean_token_accuracy",)  # There it is that of the last piece.
LENGTHS = [60, 3, 5, 40, 4, 6, 20, 3, 7, 50, 4, 5, 9, 3, 30, 8]


def ragged():
    return Dataset.from_dict(
        {"text": [" ".join((tiny.LETTERS * 4)[i : i + n]) + " <eos>" for i, n in enumerate(LENGTHS)]}
    )


def build(kind, folder, **options):
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 3}
    return tiny.build(
        kind, folder, **{"train_dataset": ragged(), "optim": "sgd", "learning_rate": 0.5, **sizes, **options}
    )


def assert_same_run(trainer, reference):
    start = torch.cat([one.detach().flatten() for one in tiny.model().parameters()])
    update = tiny.weights(reference) - start
    assert (tiny.weights(trainer) - tiny.weights(reference)).norm() < 1e-5 * update.norm()
    for entry, expected in zip(trainer.state.log_history, reference.state.log_history, strict=True):
        for name in {"loss", "grad_norm", "num_tokens", "entropy", "train_loss", *ACCURACY} & set(expected):
            assert entry[name] == pytest.approx(expected[name], rel=1e-4), name


def token_mean(model, inputs):
    return losses.summed_loss(model, inputs)[0] / (inputs["labels"][:, 1:] != -100).sum()


class OwnMean(RobustSFTTrainer):
    loss_is_token_mean = True

    def compute_loss(self, model, inputs, return_outputs=False):
        return token_mean(model, inputs)


class SuperPlusOwnMean(OwnMean):
    def compute_loss(self, model, inputs, return_outputs=False):
        return RobustSFTTrainer.compute_loss(self, model, dict(inputs)) + token_mean(model, inputs)


class PassesThrough(OwnMean):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return RobustSFTTrainer.compute_loss(self, model, inputs, return_outputs, num_items_in_batch)


LOSSES = {
    "stock": (RobustSFTTrainer, {}),
    "label smoothing": (RobustSFTTrainer, {"label_smoothing_factor": 0.1}),
    "no clipping": (RobustSFTTrainer, {"max_grad_norm": 0.0}),
    "own mean": (OwnMean, {}),
    "super plus own mean": (SuperPlusOwnMean, {}),
    "passes through": (PassesThrough, {}),
}


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("loss", in_contract(LOSSES, "stock", "own mean"))
def test_out_of_memory_reaches_the_same_update(tmp_path, loss, where):
    kind, options = LOSSES[loss]
    reference = tiny.trained(build(kind, tmp_path / "reference", **options))
    trainer = build(kind, tmp_path, **options)
    sizes = faults.limit_memory(trainer, 110, where)
    assert_same_run(tiny.trained(trainer), reference)
    too_big = {size for size in sizes if size > 110}
    assert len(faults.events(tmp_path, "out_of_memory")) == len(too_big) > 0, "each size should fail only once"


def test_stock_dies_and_leaves_nothing(tmp_path):
    trainer = build(tiny.trl.SFTTrainer, tmp_path, save_steps=100)
    faults.limit_memory(trainer, 110)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        trainer.train()
    assert not faults.checkpoints(tmp_path)


def test_a_row_that_never_fits_is_named_after_a_save(tmp_path):
    trainer = build(RobustSFTTrainer, tmp_path)
    faults.limit_memory(trainer, 55, only_if=lambda: trainer.state.global_step > 0)
    with pytest.raises(MemoryExhaustedError, match="row of 61 tokens.*begins 'a b c"):
        trainer.train()
    assert faults.checkpoints(tmp_path) == [trainer.state.global_step]


def test_an_undeclared_custom_loss_stops_and_says_why(tmp_path):
    trainer = build(losses.OldMean, tmp_path)
    faults.limit_memory(trainer, 10, only_if=lambda: trainer.state.global_step == 1)
    with pytest.raises(MemoryExhaustedError, match="loss_is_token_mean") as raised:
        trainer.train()
    assert isinstance(raised.value.__cause__, torch.cuda.OutOfMemoryError)
    assert faults.checkpoints(tmp_path) == [1]


@pytest.mark.contract
def test_evaluation_retries_alone_with_the_same_result(tmp_path):
    def evaluate(limit):
        metrics = {
            "compute_metrics": lambda found: {"sum": float(found.predictions.sum()), "rows": len(found.label_ids)},
            **tiny.WHOLE_LOGITS,
        }
        trainer = build(RobustSFTTrainer, tmp_path, eval_dataset=ragged(), per_device_eval_batch_size=8, **metrics)
        sizes = faults.limit_memory(trainer, limit)
        return trainer.evaluate(), sizes

    (expected, _), (found, sizes) = evaluate(math.inf), evaluate(130)
    assert sizes[0] > 130 >= sizes[-1]
    for name in {"eval_loss", "eval_sum", "eval_rows", "eval_mean_token_accuracy", "eval_entropy"} & set(expected):
        assert found[name] == pytest.approx(expected[name], rel=1e-4), name


def test_logits_that_pile_up_are_moved_off_the_device(tmp_path):
    def keep(logits, _labels):
        if trainer.args.eval_accumulation_steps is None:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory (injected)")
        return logits

    options = {"preprocess_logits_for_metrics": keep, "compute_metrics": lambda found: {"rows": len(found.predictions)}}
    trainer = build(RobustSFTTrainer, tmp_path, eval_dataset=ragged(), **options)
    assert trainer.evaluate()["eval_rows"] == len(LENGTHS)


def train_under_a_real_limit(folder, limited):
    rows = Dataset.from_dict({"text": [" ".join((tiny.LETTERS * 4)[i % 26 :][:63]) + " <eos>" for i in range(64)]})
    model = tiny.model(intermediate_size=8192, num_hidden_layers=1)
    sizes = {"per_device_train_batch_size": 64, "gradient_accumulation_steps": 1, "max_steps": 1}

    def limit(**_):  # The whole batch needs over 700 MB.
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 500_000_000, -1))

    callbacks = [faults.At("on_step_begin", 0, limit)] if limited else []
    trainer = build(RobustSFTTrainer, folder, model=model, train_dataset=rows, callbacks=callbacks, **sizes)
    before = tiny.weights(trainer)
    torch.save(tiny.weights(tiny.trained(trainer)) - before, folder / "update.pt")


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces the limit")
@pytest.mark.slow
def test_a_real_allocator_failure(tmp_path):
    assert processes.run(train_under_a_real_limit, tmp_path / "free", False) == 0
    assert processes.run(train_under_a_real_limit, tmp_path / "limited", True) == 0
    assert faults.events(tmp_path / "limited", "out_of_memory")
    expected, found = (torch.load(tmp_path / name / "update.pt") for name in ("free", "limited"))
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("loss", LOSSES)
def test_trimming_computes_less_for_the_same_update(tmp_path, loss):
    kind, options = LOSSES[loss]
    reference, trimmed = build(kind, tmp_path / "whole", **options), build(kind, tmp_path, trim_padding=True, **options)
    whole_sizes, trimmed_sizes = faults.limit_memory(reference, math.inf), faults.limit_memory(trimmed, math.inf)
    assert_same_run(tiny.trained(trimmed), tiny.trained(reference))
    assert sum(trimmed_sizes) < 2 / 3 * sum(whole_sizes)
    assert not faults.events(tmp_path, "trim_padding")


@pytest.mark.parametrize(("kind", "options"), [(RobustSFTTrainer, {"neftune_noise_alpha": 5.0}), (losses.OldMean, {})])
def test_what_cannot_be_trimmed_exactly_passes_through_with_one_notice(tmp_path, kind, options):
    trimmed = tiny.trained(build(kind, tmp_path, trim_padding=True, **options))
    assert tiny.same_weights(trimmed, tiny.trained(build(kind, tmp_path / "whole", **options)))
    assert len(faults.events(tmp_path, "trim_padding")) == 1


def measured(rows):
    mask = torch.tensor([[1] * length + [0] * (40 - length) for length, _ in rows])
    labelled = mask.bool() & torch.tensor([has_labels for _, has_labels in rows])[:, None]
    return Rows({"input_ids": mask, "attention_mask": mask, "labels": torch.where(labelled, 1, -100)})


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(2, 40), st.booleans()), min_size=1, max_size=8),
    st.sampled_from([1, 8]),
    st.sampled_from([math.inf, 50]),
)
def test_pieces_hold_every_label_once(rows, multiple, limit):
    pieces = measured(rows).cut(trim=True, multiple=multiple, limit=limit, cost=5)
    held = [row for piece in pieces for row in piece.rows]
    assert len(held) == len(set(held))
    assert {row for row, (_, has_labels) in enumerate(rows) if has_labels} <= set(held)
    assert sum(piece.label_share for piece in pieces) == pytest.approx(1)
    for piece in pieces:
        assert piece.label_share > 0
        assert piece.width % multiple == 0
        assert piece.width >= max(rows[row][0] for row in piece.rows)
        assert piece.size <= limit or len(piece.rows) == 1


def test_a_costly_pass_means_fewer_pieces():
    rows = measured([(40, True), (20, True), (3, True), (3, True)])
    assert [len(rows.cut(trim=True, cost=cost)) for cost in (1, 30, 300)] == [3, 2, 1]


def test_a_shortage_in_the_first_pass_under_the_fp16_scaler(tmp_path):
    reference, trainer = (with_scaler(build(RobustSFTTrainer, tmp_path / name), 8.0) for name in ("whole", "cut"))
    faults.limit_memory(trainer, 110)
    assert torch.allclose(tiny.weights(tiny.trained(trainer)), tiny.weights(tiny.trained(reference)), atol=1e-3)
    assert faults.events(tmp_path / "cut", "out_of_memory")[0]["step"] == 1


JOINED = {
    "padding-free": {"padding_free": True, "max_length": None},
    "packed": {"packing": True, "max_length": 64},
    "padded at the end": {"padding_free": True, "max_length": None, "pad_to_multiple_of": 32},
}


@pytest.mark.versioned
@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 57), reason="this stack's attention runs across sequences")
@pytest.mark.parametrize("setup", JOINED)
def test_a_joined_batch_is_cut_between_its_sequences(tmp_path, setup):
    reference = tiny.trained(build(trl.SFTTrainer, tmp_path / "stock", **JOINED[setup]))
    trainer = build(RobustSFTTrainer, tmp_path, **JOINED[setup])
    faults.limit_memory(trainer, 70, "backward")
    assert_same_run(tiny.trained(trainer), reference)
    assert faults.events(tmp_path, "out_of_memory")


@pytest.mark.versioned
@pytest.mark.skipif(tiny.TRANSFORMERS != (4, 50), reason="only there padding-free sequences see each other")
def test_sequences_that_see_each_other_are_not_cut_apart(tmp_path):
    faults.limit_memory(trainer := build(RobustSFTTrainer, tmp_path, padding_free=True), 70)
    with pytest.raises(MemoryExhaustedError, match="see each other"):
        trainer.train()


@pytest.mark.versioned
@pytest.mark.skipif(tiny.TRL != (0, 24), reason="other releases lack it, or clear it themselves")
def test_a_failed_pass_leaves_no_offloaded_activation(tmp_path):
    from trl.models.activation_offloading import OffloadActivations

    trainer = build(RobustSFTTrainer, tmp_path)
    offloader = trainer.maybe_activation_offload_context = on_the_cpu(OffloadActivations)
    faults.limit_memory(trainer, 110)
    assert_same_run(tiny.trained(trainer), tiny.trained(build(trl.SFTTrainer, tmp_path / "stock")))
    assert faults.events(tmp_path, "out_of_memory")
    stock = build(trl.SFTTrainer, tmp_path / "stock")
    stock.maybe_activation_offload_context = on_the_cpu(OffloadActivations)
    assert len(offloader.tracker) <= len(tiny.trained(stock).maybe_activation_offload_context.tracker)


def on_the_cpu(offloader):
    """It asks for a CUDA stream even where it offloads nothing."""
    with mock.patch("torch.cuda.default_stream"), mock.patch("torch.accelerator.current_accelerator") as current:
        current.return_value = torch.device("cuda")
        return offloader(use_pin_memory=False, use_streams=False, min_offload_size=10**9)


@pytest.mark.skipif(tiny.TORCH < (2, 4), reason="this torch can't compile the model")
@pytest.mark.versioned
@pytest.mark.slow
def test_a_compiled_model_is_taken_in_pieces(tmp_path):
    model = {"model": tiny.model(num_hidden_layers=1), "max_steps": 1}
    reference = tiny.trained(build(trl.SFTTrainer, tmp_path / "stock", **copy.deepcopy(model)))
    compiled = {"torch_compile": True, "torch_compile_backend": "eager", "trim_padding": True}
    trainer = tiny.trained(build(RobustSFTTrainer, tmp_path, **model, **compiled))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch.testing.assert_close(tiny.weights(trainer), tiny.weights(reference))
