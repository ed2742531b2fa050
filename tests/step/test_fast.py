"""``fast_steps`` gives stock's update and metrics from fewer positions, or says what it leaves out."""

import functools
import math
import resource
import types

import numpy as np
import psutil
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from robust_trainer import MemoryExhaustedError, RobustSFTTrainer
from robust_trainer.cli import main
from robust_trainer.step.fast.regroup import Costs, Row, regroup
from robust_trainer.step.fast.scoring import lay_out
from tests import faults, processes, tiny
from tests.preflight.cases import Table, judge, message, pad
from tests.step.test_culprits import skipped
from tests.step.test_pieces import LENGTHS, OwnMean, assert_same_run, ragged
from tests.step.test_pieces import build as build_on_text

REGROUPS_WINDOWS = tiny.TRANSFORMERS >= (4, 47)
SHARING = pytest.mark.skipif(tiny.TRANSFORMERS < (4, 42), reason="older models take another kind of mask")
TOKENIZED = {} if "dataset_text_field" in tiny.STOCK_FIELDS else {"dataset_text_field": "text"}  # trl 0.7 wants one.
CHECKPOINTING = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}


def build(kind, folder, **options):
    return build_on_text(kind, folder, **(TOKENIZED if "data_collator" in options else {}), **options)


def behind_prompts(masks_prompts=False):
    """Two system prompts, one of which begins with the other, and a row that comes twice."""
    prompts = [list(range(6, 30)), [*range(6, 30), *range(20, 6, -1)]]
    rows = [
        (prompts[row % 2], [6 + (row * at) % 26 for at in range(1, 3 + length // 6)])
        for row, length in enumerate(LENGTHS)
    ]
    rows[-1] = rows[1]
    labels = [([-100] * len(prompt) if masks_prompts else prompt) + answer for prompt, answer in rows]
    return Table.from_dict({"input_ids": [prompt + answer for prompt, answer in rows], "labels": labels})


def passes_of(trainer, name="layers.0.mlp"):
    """Fills with the positions of each forward pass in training, a recomputation too."""
    sizes = []
    layer = next(module for its_name, module in trainer.model.named_modules() if its_name.endswith(name))
    layer.register_forward_pre_hook(
        lambda one, given: sizes.append(given[0].shape[:-1].numel()) if one.training else None
    )
    return sizes


def both(folder, kind=RobustSFTTrainer, net=tiny.model, accept_findings=(), **options):
    """Trains both, compares them, and returns the positions that each computed."""
    control = trl.SFTTrainer if kind is RobustSFTTrainer else kind
    stock = build(control, folder / "stock", model=net(), **options)
    ours = build(kind, folder, model=net(), fast_steps=True, accept_findings=list(accept_findings), **options)
    start, sizes = tiny.weights(stock), (passes_of(stock), passes_of(ours))
    stock.train(), ours.train()
    assert (tiny.weights(ours) - tiny.weights(stock)).norm() < 1e-4 * (tiny.weights(stock) - start).norm()
    for entry, expected in zip(ours.state.log_history, stock.state.log_history, strict=True):
        assert entry.keys() >= expected.keys()
        for name in {"loss", "grad_norm", "num_tokens", "entropy", "mean_token_accuracy", "total_flos"} & set(expected):
            assert entry[name] == pytest.approx(expected[name], rel=2e-4), name
    return sizes


def notices(folder):
    return [row["message"] for row in faults.events(folder, "fast_steps")]


@pytest.mark.versioned
def test_stocks_update_from_regrouped_rows_that_are_computed_once(tmp_path):
    stocks, ours = both(tmp_path, **CHECKPOINTING)
    assert sum(ours) < sum(stocks) / 3.5
    (event,) = faults.events(tmp_path, "speed")
    assert event["stock_positions"] == sum(stocks) / 2
    # Where each micro-batch is regrouped by itself, some passes are compacted, which a hook doesn't see.
    assert event["positions"] == sum(ours) if REGROUPS_WINDOWS else 0.9 * sum(ours) < event["positions"] <= sum(ours)
    assert main(["report", str(tmp_path)]) == 0 and event["message"] in (tmp_path / "report.html").read_text()


@pytest.mark.versioned
@pytest.mark.parametrize("masks_prompts", [False, True])
def test_a_prefix_is_computed_once(tmp_path, masks_prompts):
    adapter = {"peft_config": tiny.lora(lora_dropout=0.0)} if masks_prompts else {}
    stocks, ours = both(tmp_path, train_dataset=behind_prompts(masks_prompts), data_collator=pad, **adapter)
    if tiny.TRANSFORMERS >= (4, 42):  # Earlier ones take another kind of mask.
        assert sum(ours) < sum(stocks) / 2 and not notices(tmp_path)


@pytest.mark.skipif(not REGROUPS_WINDOWS, reason="a fetch is not a step")
def test_passes_keep_to_the_collators_multiple(tmp_path):
    def padding(rows):
        batch = pad(rows)
        fillers = {"input_ids": 0, "attention_mask": 0, "labels": -100}
        more = (0, -batch["input_ids"].shape[1] % 16)
        return {name: torch.nn.functional.pad(batch[name], more, value=one) for name, one in fillers.items()}

    padding.pad_to_multiple_of = 16
    stocks, ours = both(tmp_path, train_dataset=behind_prompts(), data_collator=padding)
    assert sum(ours) < sum(stocks) / 2 and not any(size % 16 for size in ours)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has one switch for TF32")
@pytest.mark.parametrize("leaks", [False, True])
@SHARING
def test_the_proof_in_tf32_as_transformers_turns_it_on(tmp_path, request, leaks):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    net = mixing_without_a_mask if leaks else tiny.model
    stocks, ours = both(tmp_path, net=net, train_dataset=behind_prompts(), data_collator=pad)
    has_trees = sum(ours) < sum(stocks) / 2
    assert has_trees != leaks


@pytest.mark.skipif(not REGROUPS_WINDOWS, reason="a fetch is not a step")
def test_small_micro_batches_are_joined(tmp_path):
    same = Dataset.from_dict({"text": [f"{letter} b c d <eos>" for letter in tiny.LETTERS[:16]]})
    stocks, ours = both(tmp_path, train_dataset=same, per_device_train_batch_size=1, gradient_accumulation_steps=16)
    assert (len(stocks), len(ours)) == (48, 3)


@pytest.mark.skipif((0, 21) <= tiny.TRL < (1, 7), reason="this trl logs the entropy of every token")
def test_logits_are_computed_only_for_labels(tmp_path):
    data = behind_prompts(masks_prompts=True)
    trainer = build(RobustSFTTrainer, tmp_path, train_dataset=data, data_collator=pad, max_steps=2, fast_steps=True)
    sizes = []
    trainer.model.lm_head.register_forward_hook(
        lambda one, _, out: sizes.append(out.shape[1]) if one.training else None
    )
    trainer.train()
    assert 0 < sum(sizes) <= sum(label != -100 for row in data["labels"] for label in row)


def banded():
    """Every row fits its window, which it applies by place, on top of any mask."""
    shape = {"vocab_size": 32, "hidden_size": 16, "num_layers": 1, "num_heads": 2, "max_position_embeddings": 128}
    torch.manual_seed(0)
    config = transformers.GPTNeoConfig(**shape, attention_types=[[["local"], 1]], window_size=50, eos_token_id=1)
    return transformers.GPTNeoForCausalLM(config)


@SHARING
def test_a_tree_stays_within_a_window_that_goes_by_place(tmp_path):
    options = {"train_dataset": behind_prompts(), "data_collator": pad, "per_device_train_batch_size": 8}
    stock = build(trl.SFTTrainer, tmp_path / "stock", model=banded(), **options)
    ours = build(RobustSFTTrainer, tmp_path, model=banded(), fast_steps=True, **options)
    start, sizes = tiny.weights(stock), (passes_of(stock, "h.0.mlp"), passes_of(ours, "h.0.mlp"))
    update = tiny.weights(tiny.trained(stock)) - start
    assert (tiny.weights(tiny.trained(ours)) - start - update).norm() < 1e-4 * update.norm()
    assert sum(sizes[1]) < sum(sizes[0]) / 2 and not notices(tmp_path)


class HandingOn(RobustSFTTrainer):
    loss_is_token_mean = True

    def compute_loss(self, model, inputs, return_outputs=False):
        return model(**inputs).loss


@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 57), reason="older models don't keep packed rows apart")
def test_kept_activations_bring_no_cache_through_which_joined_rows_see_each_other(tmp_path):
    def joined(rows):
        batch = transformers.DataCollatorWithFlattening()([dict(row) for row in rows])
        return {name: batch[name] for name in ("input_ids", "labels", "position_ids")}

    caching = {"use_cache": True} if "use_cache" in tiny.STOCK_FIELDS else {}
    options = {"train_dataset": behind_prompts(), "data_collator": joined, **caching, **CHECKPOINTING}
    stocks, ours = both(tmp_path, kind=HandingOn, **options)
    assert sum(ours) == sum(stocks) / 2


class Penalised(transformers.LlamaForCausalLM):
    """A term too small for the proof to see, and that depends on the whole batch."""

    def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
        outputs = super().forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels, **kwargs)
        if outputs.loss is not None:
            outputs.loss = outputs.loss + 1e-4 * outputs.logits.max()
        return outputs


def test_a_model_with_a_loss_of_its_own_gets_its_batches_whole(tmp_path):
    def net():
        torch.manual_seed(0)
        return Penalised(tiny.model().config)

    stocks, ours = both(tmp_path, net=net, **CHECKPOINTING)
    assert ours == stocks[::2] and "the model's forward or loss_function" in notices(tmp_path)[0]


def of_a_new_architecture(hook):
    """A model whose last norm does this too, in code that passes for transformers' own. Only a trial can judge it."""
    net = tiny.model()
    home = {"__name__": "transformers.models.new", "torch": torch}
    net.model.norm.register_forward_hook(types.FunctionType(hook.__code__, home))
    return net


def mixing_without_a_mask():
    return of_a_new_architecture(lambda _, __, out: out + torch.nn.functional.pad(out, (0, 0, 1, -1)))


def seeing_the_padding():
    return of_a_new_architecture(lambda _, __, out: out + out.mean(1, keepdim=True))


def mixing_rows_in_training():
    return of_a_new_architecture(lambda norm, _, out: out + out.mean(0) if norm.training else out)


def noisy_in_training():
    return of_a_new_architecture(lambda norm, _, out: out + 1e-4 * torch.randn_like(out) if norm.training else out)


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        ({"net": seeing_the_padding, "accept_findings": ["padding_leaks"]}, "a trial on regrouped rows gave another"),
        ({"net": mixing_rows_in_training}, "a trial on regrouped rows gave another"),
        ({"net": noisy_in_training}, "the model adds noise in training"),
        ({"kind": OwnMean}, "because the loss or the inputs are your own"),
        ({"label_smoothing_factor": 0.1, **tiny.WHOLE_LOGITS}, "is not the plain cross-entropy"),
    ],
)
def test_what_would_change_the_update_is_switched_off(tmp_path, options, notice):
    stocks, ours = both(tmp_path, train_dataset=behind_prompts(), data_collator=pad, **CHECKPOINTING, **options)
    assert sum(ours) < 0.7 * sum(stocks)  # Nothing is recomputed all the same.
    assert notice in notices(tmp_path)[0]


def test_a_shortage_is_redone_with_recomputation_and_remembered(tmp_path):
    stock = tiny.trained(build(trl.SFTTrainer, tmp_path / "stock", **CHECKPOINTING))
    ours = build(RobustSFTTrainer, tmp_path, fast_steps=True, **CHECKPOINTING)
    faults.limit_memory(ours, 55, only_if=lambda: ours.model.training and not ours.model.is_gradient_checkpointing)
    assert_same_run(tiny.trained(ours), stock)
    (event,) = faults.events(tmp_path, "out_of_memory")
    assert "with recomputation" in event["message"] and event["rows"]


def test_a_shortage_without_recomputation_is_redone_in_smaller_passes(tmp_path):
    ours = build(RobustSFTTrainer, tmp_path, fast_steps=True, train_dataset=tiny.rows())
    faults.limit_memory(ours, 20, only_if=lambda: ours.model.training)
    assert_same_run(
        tiny.trained(ours), tiny.trained(build(trl.SFTTrainer, tmp_path / "stock", train_dataset=tiny.rows()))
    )
    assert faults.events(tmp_path, "out_of_memory")


@pytest.mark.parametrize("multiple", [None, 16])
def test_a_row_that_never_fits_ends_the_run(tmp_path, multiple):
    ours = build(RobustSFTTrainer, tmp_path, fast_steps=True, **CHECKPOINTING)
    ours.data_collator.pad_to_multiple_of = multiple
    faults.limit_memory(ours, max(LENGTHS) - 1, only_if=lambda: ours.model.training)
    with pytest.raises(MemoryExhaustedError, match="tokens doesn't fit in memory"):
        ours.train()


def within_a_limit(folder):
    rows = Dataset.from_dict({"input_ids": np.random.default_rng(0).integers(6, 32, (4, 120)).tolist()})
    net = tiny.model(hidden_size=4, intermediate_size=2048, num_hidden_layers=16)  # 63 MB of activations a row.
    options = {"train_dataset": rows, "max_steps": 1, "max_length": 128, "gradient_accumulation_steps": 1}
    trainer = build(RobustSFTTrainer, folder, model=net, fast_steps=True, **options, **CHECKPOINTING)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 150_000_000, -1))
    trainer.train()


def test_the_real_memory_limit_is_kept(tmp_path):
    assert processes.run(within_a_limit, tmp_path) == 0
    assert faults.events(tmp_path, "speed") and not faults.events(tmp_path, "out_of_memory")


@pytest.mark.versioned
def test_a_resume_is_exact_with_dropout(tmp_path):
    def launch(folder, **options):
        options |= {"model": tiny.model(attention_dropout=0.2), "train_dataset": behind_prompts(), "data_collator": pad}
        trainer = build(RobustSFTTrainer, folder, fast_steps=True, save_steps=1, **options)
        return tiny.trained(trainer, resume_from_checkpoint=True)

    launch(tmp_path / "paused", callbacks=[faults.At("on_step_end", 1, faults.pause)])
    assert tiny.same_weights(launch(tmp_path / "paused"), launch(tmp_path))
    assert sum("dropout draws other masks" in one for one in notices(tmp_path)) == 1


def in_bf16(folder):
    options = {"train_dataset": behind_prompts(), "data_collator": pad, "bf16": True, **CHECKPOINTING}
    stock, ours = (
        build(trl.SFTTrainer, folder / "stock", **options),
        build(RobustSFTTrainer, folder, fast_steps=True, **options),
    )
    start = tiny.weights(stock)
    update = tiny.weights(tiny.trained(stock)) - start
    assert (tiny.weights(tiny.trained(ours)) - start - update).norm() < 0.05 * update.norm()


@SHARING
def test_mixed_precision(tmp_path):
    assert processes.run(in_bf16, tmp_path) == 0
    assert faults.events(tmp_path, "speed") and not notices(tmp_path)


def test_a_step_that_is_not_finite_still_names_its_row(tmp_path):
    assert skipped(tmp_path, fast_steps=True)["rows"] == [17]


@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 57), reason="older stacks' models don't compile cleanly on this torch")
def test_a_compiled_model(tmp_path):
    options = {"train_dataset": behind_prompts(), "data_collator": pad, "max_steps": 2}
    stock = tiny.trained(build(trl.SFTTrainer, tmp_path / "stock", model=tiny.model(num_hidden_layers=1), **options))
    options |= {"torch_compile": True, "torch_compile_backend": "eager", "model": tiny.model(num_hidden_layers=1)}
    ours = tiny.trained(build(RobustSFTTrainer, tmp_path, fast_steps=True, **options))
    assert torch.allclose(tiny.weights(ours), tiny.weights(stock), atol=1e-6)
    assert faults.events(tmp_path, "speed") and not notices(tmp_path)


def test_preflight_expects_the_gain_that_the_run_reports(tmp_path):
    options = {"train_dataset": ragged(), "per_device_train_batch_size": 8, "max_steps": 8, **CHECKPOINTING}
    expected = float(message(judge(tmp_path, **options)[1], "fast_steps").split("about ")[1].split("x")[0])
    tiny.ours(tmp_path, fast_steps=True, **options).train()
    assert faults.events(tmp_path, "speed")[0]["gain"] == pytest.approx(expected, rel=0.2)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=12),
    st.integers(1, 40),
    st.integers(1, 4),
)
def test_every_token_sees_exactly_its_own_rows_past(lists, largest, multiple):
    rows = [Row(np.array(ids), np.array(ids)) for ids in lists]
    groups = regroup(rows, Costs(a_pass=3, attention=50, largest=largest, multiple=multiple), may_share=True)
    assert sorted(id(row) for group in groups for row in group.rows) == sorted(map(id, rows))
    for group in groups:
        inputs, places = lay_out(group, torch.float32, torch.device("cpu"))
        assert inputs["input_ids"].numel() == group.size and (group.size <= largest or len(group.rows) == 1)
        for row, place in zip(group.rows, places, strict=True):
            assert inputs["input_ids"].flatten()[place].tolist() == row.ids.tolist()
            for depth, at in enumerate(place if group.is_tree else ()):
                assert (inputs["attention_mask"][0, 0, at] == 0).nonzero().flatten().tolist() == sorted(
                    place[: depth + 1]
                )
                assert inputs["position_ids"][0, at] == depth


def test_attention_stays_linear_in_the_window():
    def pairs(count):
        rows = [Row(ids := np.array([0] * 250 + [1 + row] * 80), ids) for row in range(count)]
        return sum(group.size * group.span for group in regroup(rows, Costs(32, 1728, largest=math.inf), True))

    assert pairs(256) < 9 * pairs(32)


@pytest.mark.parametrize("kinds", [1, 4])
def test_planning_stays_linear_in_repeated_rows(kinds):
    def passes_weighed(count):
        weighed = []

        class Counting(Costs):
            def of(self, size, *rest):
                weighed.append(np.size(size))
                return super().of(size, *rest)

        rows = [Row(ids := np.array([5, 6, 7, 8 + row % kinds, 1]), ids) for row in range(count)]
        (group,) = regroup(rows, Counting(32, 1728, largest=100), may_share=True)
        assert len(group.rows) == count
        return sum(weighed)

    assert passes_weighed(2560) < 11 * passes_weighed(256)
