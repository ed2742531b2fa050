"""Compaction gives any loss stock's update from fewer positions, and gives way wherever it would not."""

import functools
import itertools

import numpy as np
import pytest
import torch
import transformers
import trl
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from robust_trainer import RobustSFTTrainer
from robust_trainer.step.fast.distinct import find_distinct
from tests import faults, tiny
from tests.preflight.cases import Table, pad
from tests.step.test_audit import experts, needs_count
from tests.step.test_fast import CHECKPOINTING, behind_prompts, build, mixing_without_a_mask, notices

REENTRANT = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}


class Products(TorchFunctionMode):
    """Counts the rows that linear layers are given in forward passes."""

    rows = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.rows += args[0].shape[:-1].numel() if function is torch.nn.functional.linear else 0
        return function(*args, **(kwargs or {}))


def with_loss(base, loss):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return loss(self, model, inputs)

    return type("Team", (base,), {"compute_loss": compute_loss}) if loss else base


def launch(base, folder, loss, net=tiny.model, script=lambda trainer: None, **options):
    """Returns the update, and the work of the last step."""
    options = {"train_dataset": behind_prompts(), "data_collator": pad, **tiny.WHOLE_LOGITS, **options}
    options = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 8, **options}
    trainer = build(with_loss(base, loss), folder, model=net(), **options)
    start, products = tiny.weights(trainer), Products()
    trainer.add_callback(faults.At("on_step_begin", 2, lambda **_: products.__enter__() and None))
    trainer.add_callback(faults.At("on_step_end", 3, lambda **_: products.__exit__(None, None, None)))
    script(trainer)
    trainer.train(resume_from_checkpoint=options.get("save_steps") and True)
    return tiny.weights(trainer) - start, products.rows


def share_of_stocks_work(folder, loss, ours=(), **options):
    stocks, stocks_work = launch(trl.SFTTrainer, folder / "stock", loss, **options)
    update, work = launch(RobustSFTTrainer, folder, loss, fast_steps=True, **dict(ours), **options)
    assert (update - stocks).norm() < 1e-4 * stocks.norm()
    return work / stocks_work


def logits_of(model, inputs):
    return model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"], use_cache=False).logits


def focal(logits, labels):
    losses = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return ((1 - (-losses).exp()) * losses).sum() / (labels[:, 1:] != -100).sum()


def own(_, model, inputs):
    return focal(logits_of(model, inputs), inputs["labels"])


def with_hidden_states(_, model, inputs):
    mask = inputs["attention_mask"]
    outputs = model(inputs["input_ids"], mask, output_hidden_states=True, use_cache=False)
    by_row = (outputs.hidden_states[1].square().sum(-1) * mask).sum(1)
    return focal(outputs.logits, inputs["labels"]) + (by_row * torch.arange(len(mask))).mean()


def and_on_other_tokens(trainer, model, inputs):
    """The second call has the first one's shape, and its rows in another order."""
    return own(trainer, model, inputs) + 2 * own(trainer, model, {name: one.roll(1, 0) for name, one in inputs.items()})


@pytest.mark.parametrize("loss", [pytest.param(own, marks=pytest.mark.versioned), with_hidden_states])
def test_a_teams_own_loss(tmp_path, loss):
    assert share_of_stocks_work(tmp_path, loss, peft_config=tiny.lora(lora_dropout=0.0)) < 0.35
    assert ["compacts each micro-batch" in one for one in notices(tmp_path)] == [True]
    (event,) = faults.events(tmp_path, "speed")
    assert event["positions"] < 0.35 * event["stock_positions"]


@pytest.mark.parametrize("checkpointing", [CHECKPOINTING, REENTRANT], ids=["plain", "reentrant"])
def test_each_call_is_recomputed_with_its_own_positions(tmp_path, monkeypatch, checkpointing):
    monkeypatch.setattr("robust_trainer.host_memory.free_bytes", lambda: 0)
    assert share_of_stocks_work(tmp_path, and_on_other_tokens, **checkpointing) < 0.35


def z_loss(_, model, inputs):
    logits = logits_of(model, inputs)
    return focal(logits, inputs["labels"]) + 1e-6 * logits.logsumexp(-1).square().mean()


def scaled_by_all_logits(_, model, inputs):
    logits = logits_of(model, inputs)
    return focal(logits, inputs["labels"]) / logits.detach().std()


def scaled_after_a_warm_up(trainer, model, inputs):
    return (scaled_by_all_logits if trainer.state.global_step else own)(trainer, model, inputs)


@pytest.mark.parametrize("loss", [z_loss, scaled_by_all_logits, scaled_after_a_warm_up])
def test_the_trial_finds_a_loss_that_reads_padding(tmp_path, loss):
    assert share_of_stocks_work(tmp_path, loss) < 0.6
    assert notices(tmp_path)[1].startswith("fast_steps computes the padding, because the loss depends")


def reading_padding_in_step_2(trainer, model, inputs):
    logits = logits_of(model, inputs)
    return focal(logits, inputs["labels"]) + (trainer.state.global_step == 1) * logits.square().mean()


def noise_from_step_2(trainer, model, inputs):
    def noisy(_, __, embedded):
        return embedded + 0.01 * torch.randn_like(embedded) if trainer.state.global_step >= 1 else embedded

    with model.get_input_embeddings().register_forward_hook(noisy):
        return own(trainer, model, inputs)


@pytest.mark.parametrize(
    ("loss", "given_up"),
    [(reading_padding_in_step_2, "computes the padding"), (noise_from_step_2, "shares no prefixes")],
)
def test_a_step_that_proves_it_unsound_is_taken_back(tmp_path, loss, given_up):
    assert share_of_stocks_work(tmp_path, loss) < 0.9
    assert sum(f"takes step 2 back, and from there on {given_up}" in one for one in notices(tmp_path)) == 1


def scaled_in_call_4(trainer, model, inputs, masked=False):
    """That is the middle of a step, and neither the first nor the last."""
    trainer.calls = getattr(trainer, "calls", 0) + 1
    logits = logits_of(model, inputs)
    loss = focal(logits, inputs["labels"])
    if trainer.calls == 4:
        loss = loss / (logits[inputs["attention_mask"].bool()] if masked else logits).detach().std()
    return loss


def weighed_in_from_call_2(trainer, model, inputs):
    trainer.calls = getattr(trainer, "calls", 0) + 1
    logits = logits_of(model, inputs)
    return focal(logits, inputs["labels"]) * (1 + (trainer.calls - 1) * logits.detach().std())


def scaled_in_a_wide_batch(_, model, inputs):
    logits = logits_of(model, inputs)
    loss = focal(logits, inputs["labels"])
    return loss / logits.detach().std() if logits.shape[1] > 24 else loss


def as_a_mean(trainer):
    trainer.model_accepts_loss_kwargs = False


ACCUMULATED = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4, "script": as_a_mean}


@pytest.mark.parametrize(
    ("loss", "reason", "options"),
    [
        (scaled_in_call_4, "the loss depends", ACCUMULATED),
        pytest.param(weighed_in_from_call_2, "the loss depends", {}, marks=pytest.mark.versioned),
        (scaled_in_a_wide_batch, "no trial reaches line", {}),
    ],
)
def test_a_later_read_of_the_padding_is_found_without_a_gradient(tmp_path, loss, reason, options):
    share_of_stocks_work(tmp_path, loss, **options)
    assert sum(f"from there on computes the padding, because {reason}" in one for one in notices(tmp_path)) == 1


def test_a_later_turn_that_reads_no_padding_costs_no_compaction(tmp_path):
    assert share_of_stocks_work(tmp_path, functools.partial(scaled_in_call_4, masked=True), **ACCUMULATED) < 0.5
    assert ["compacts each micro-batch" in one for one in notices(tmp_path)] == [True]


def test_a_step_that_is_taken_back_begins_as_it_began(tmp_path):
    class Averaging(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            torch.tensor([logs.get("mean", 0.0)]).mean()

    def script(trainer):
        as_a_mean(trainer)
        trainer.model.calls = 0
        trainer.add_callback(Averaging())

    def habitual(trainer, model, inputs):
        model.calls += 1
        is_label = inputs["labels"] != -100
        inputs["labels"][~is_label] = 0
        losses = torch.nn.functional.cross_entropy(logits_of(model, inputs).mT, inputs["labels"], reduction="none")
        loss = losses[is_label].mean() / model.calls
        if trainer.accelerator.sync_gradients:
            loss = loss.square()
            trainer.log({"mean": loss.item()})
        return loss

    assert share_of_stocks_work(tmp_path, habitual, **ACCUMULATED | {"script": script}) < 0.5
    assert len(notices(tmp_path)) == 1


def test_a_resume_is_exact_across_a_later_turn(tmp_path):
    def turning(trainer, model, inputs):
        loss = own(trainer, model, inputs)
        return loss.sqrt() if trainer.state.global_step == 2 else loss

    def run(folder, **options):
        options |= {"peft_config": tiny.lora(lora_dropout=0.2), "fast_steps": True, "save_steps": 2, "max_steps": 4}
        return launch(RobustSFTTrainer, folder, turning, **options)[0]

    run(tmp_path / "paused", callbacks=[faults.At("on_step_end", 2, faults.pause)])
    assert torch.equal(run(tmp_path / "paused"), run(tmp_path))


def keeping(trainer, statistic):
    earlier = getattr(trainer, "scale", 1.0)
    trainer.scale = 0.5 * earlier + 0.5 * statistic
    return earlier


def logging_a_tensor(trainer, statistic):
    trainer.log({"spread": statistic})
    return 1.0


def printing(_, statistic):
    print(statistic)
    return 1.0


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("use", [keeping, logging_a_tensor, printing])
def test_the_trial_finds_padding_in_what_the_loss_keeps_or_logs(tmp_path, use, masked):
    def loss(trainer, model, inputs):
        logits = logits_of(model, inputs)
        statistic = (logits[inputs["attention_mask"].bool()] if masked else logits).detach().std()
        return focal(logits, inputs["labels"]) * use(trainer, statistic)

    share_of_stocks_work(tmp_path, loss)
    assert any("what your loss logs or keeps" in one for one in notices(tmp_path)) != masked


def test_the_closing_count_has_the_padding_that_was_trimmed(tmp_path):
    def counted(folder, is_token_mean):
        kind = type("Declared", (RobustSFTTrainer,), {"loss_is_token_mean": is_token_mean})
        launch(kind, folder, own, fast_steps=True, train_dataset=uneven)
        return faults.events(folder, "speed")[0]["stock_positions"]

    rows = [[6 + (row * at) % 26 for at in range(8 + 50 * (row % 4 == 0))] for row in range(1, 25)]
    uneven = Table.from_dict({"input_ids": rows, "labels": rows})
    assert counted(tmp_path / "trimmed", True) == counted(tmp_path, False)


def test_a_training_step_that_bypasses_it_is_named(tmp_path):
    class Team(RobustSFTTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model, self._prepare_inputs(inputs))
            self.accelerator.backward(loss)
            return loss.detach()

    launch(Team, tmp_path, None, fast_steps=True)
    assert ["does nothing, because your training_step" in one for one in notices(tmp_path)] == [True]


def test_a_resume_remembers_what_was_given_up(tmp_path):
    def only_in_step_1(trainer, model, inputs):
        is_real_first = trainer.state.global_step == 0 and len(inputs["labels"]) == 8
        return (scaled_and_squared if is_real_first else own)(trainer, model, inputs)

    def scaled_and_squared(_, model, inputs):
        return logits_of(model, inputs).square().mean()

    def run(folder, **options):
        options |= {"peft_config": tiny.lora(lora_dropout=0.2), "fast_steps": True, "save_steps": 2}
        return launch(RobustSFTTrainer, folder, only_in_step_1, **options)[0]

    run(tmp_path / "paused", callbacks=[faults.At("on_step_end", 2, faults.pause)])
    assert torch.equal(run(tmp_path / "paused"), run(tmp_path))
    assert any("takes step 1 back" in one for one in notices(tmp_path))


def test_two_copies_of_a_row_get_their_own_dropout(tmp_path):
    gaps = []

    def r_drop(_, model, inputs):
        one, other = logits_of(model, {name: column.repeat(2, 1) for name, column in inputs.items()}).chunk(2)
        gaps.append(float(((one - other).detach().abs().sum(-1) * inputs["attention_mask"]).sum()))
        return focal(one, inputs["labels"])

    launch(RobustSFTTrainer, tmp_path, r_drop, peft_config=tiny.lora(lora_dropout=0.5), fast_steps=True)
    assert len(gaps) == 3 and gaps[-1] > 0
    assert any("two copies of a row" in one for one in notices(tmp_path))


def test_attention_in_both_directions(tmp_path):
    def encoder():
        torch.manual_seed(0)
        shape = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return transformers.BertLMHeadModel(transformers.BertConfig(**shape, **rates, num_hidden_layers=1))

    unchecked = {"disabled_guards": ["preflight"]}
    assert share_of_stocks_work(tmp_path, own, net=encoder, ours=unchecked) < 0.9
    assert any("shares no prefixes, because rows that begin alike" in one for one in notices(tmp_path))


def test_a_call_with_more_than_tokens_is_left_as_it_is(tmp_path):
    def embedded(_, model, inputs):
        vectors = model.get_input_embeddings()(inputs["input_ids"])
        return focal(model(inputs_embeds=vectors, attention_mask=inputs["attention_mask"]).logits, inputs["labels"])

    assert share_of_stocks_work(tmp_path, embedded) == 1
    assert any("given its own inputs_embeds" in one for one in notices(tmp_path))


def test_a_hook_inside_an_mlp_sees_stocks_shapes(tmp_path):
    def sparse(trainer, model, inputs):
        seen = []
        with model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *given: seen.append(given[-1])):
            loss = own(trainer, model, inputs)
        return loss + (seen[0].abs().sum(-1) * inputs["attention_mask"]).mean()

    assert share_of_stocks_work(tmp_path, sparse) < 0.35


CALLS = 0


def test_neither_the_trial_nor_a_step_that_is_taken_back_leaves_a_trace_in_what_the_loss_keeps(tmp_path):
    def script(trainer):
        global CALLS
        CALLS = 0
        trainer.baseline = torch.zeros(())
        trainer.history = {"losses": []}

    def remembering(trainer, model, inputs):
        global CALLS
        CALLS += 1
        loss = reading_padding_in_step_2(trainer, model, inputs)
        trainer.baseline.lerp_(loss.detach(), 0.5)
        trainer.history["losses"].append(float(loss.detach()))
        trainer.seen = getattr(trainer, "seen", 0) + 1
        trainer.args.factor = 0.8 * getattr(trainer.args, "factor", 1)
        loss = loss * trainer.args.factor
        return loss * trainer.baseline.clone() / (CALLS + trainer.seen + len(trainer.history["losses"]))

    assert share_of_stocks_work(tmp_path, remembering, script=script) < 0.6
    assert any("takes step 2 back" in one for one in notices(tmp_path))


def test_a_loss_that_draws_from_an_iterator_is_not_tried(tmp_path):
    def script(trainer):
        trainer.factors = itertools.count(1)

    def drawing(trainer, model, inputs):
        return own(trainer, model, inputs) / next(trainer.factors)

    assert share_of_stocks_work(tmp_path, drawing, script=script) == 1
    assert "might change what it calls 'factors'" in notices(tmp_path)[0]


@pytest.mark.parametrize("is_averaged", [False, True])
def test_a_teacher_that_the_loss_only_calls_costs_no_compaction(tmp_path, is_averaged):
    def script(trainer):
        trainer.teacher = tiny.model(seed=1).requires_grad_(False)

    def distilling(trainer, model, inputs):
        gaps = (logits_of(model, inputs) - logits_of(trainer.teacher, inputs)).square().sum(-1)
        return (gaps * inputs["attention_mask"]).mean()

    def averaging(trainer, model, inputs):
        for its, ours in zip(trainer.teacher.parameters(), model.parameters(), strict=True):
            its.data.lerp_(ours.data, 0.2)
        return distilling(trainer, model, inputs)

    share = share_of_stocks_work(tmp_path, averaging if is_averaged else distilling, script=script)
    assert share == 1 if is_averaged else share < 0.7


def test_a_loss_that_runs_a_backward_pass_and_resets_checkpointing(tmp_path, monkeypatch):
    def busy(trainer, model, inputs):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        with_hidden_states(trainer, model, inputs).backward()
        return own(trainer, model, inputs)

    monkeypatch.setattr("robust_trainer.host_memory.free_bytes", lambda: 0)
    assert share_of_stocks_work(tmp_path, busy, **CHECKPOINTING) < 0.35


def test_the_trial_has_the_columns_that_the_loss_needs(tmp_path):
    def with_weights(rows):
        batch = pad(rows)
        batch |= {"weights": batch["attention_mask"] * batch["input_ids"] / 9, "names": ["row"] * len(rows)}
        return batch | {"last": batch["attention_mask"].sum(1) - 1}

    def weighted(_, model, inputs):
        weights = inputs.pop("weights")
        assert len(inputs["names"]) == len(weights)
        chances = logits_of(model, inputs).log_softmax(-1)[..., 7]
        return -(chances * weights).mean() - chances.gather(1, inputs["last"][:, None]).mean()

    assert share_of_stocks_work(tmp_path, weighted, data_collator=with_weights) < 0.35


@needs_count
def test_a_routers_loss_counts_every_row(tmp_path):
    assert share_of_stocks_work(tmp_path, None, net=experts) < 0.5


def windowed():
    torch.manual_seed(0)
    shape = {**tiny.model().config.to_dict(), "sliding_window": 8, "model_type": "mistral"}
    return transformers.MistralForCausalLM(transformers.MistralConfig(**shape))


@pytest.mark.parametrize("net", [windowed, mixing_without_a_mask])
def test_the_rows_of_a_model_that_takes_no_tree_are_regrouped_and_compacted(tmp_path, net):
    assert share_of_stocks_work(tmp_path, None, net=net) < 0.35
    assert not notices(tmp_path)


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=7), min_size=1, max_size=8), st.booleans())
def test_each_distinct_prefix_is_computed_once(lists, is_packed):
    padded = functools.partial(np.pad, constant_values=0)
    columns = [lists, [[1] * len(row) for row in lists], [range(len(row)) for row in lists]]
    if is_packed:
        ids, mask, numbers = (np.concatenate(column)[None] for column in columns)
    else:
        ids, mask, numbers = (np.stack([padded(row, (0, 7 - len(row))) for row in column]) for column in columns)
    prefixes = [tuple(row[: length + 1]) for row in lists for length in range(len(row))]
    prefix_at = dict(zip(np.flatnonzero(mask), prefixes, strict=True))
    distinct = find_distinct(ids, mask, numbers, skips_padding=True, shares_prefixes=True)
    assert all(prefix_at[distinct.stand_ins.flat[place]] == prefix for place, prefix in prefix_at.items())
    assert set(distinct.stand_ins.flat) == set(distinct.computed)
    if all(len(row) > 1 for row in lists):  # A run of zeros among the numbers may be padding.
        assert len(distinct.computed) == len(set(prefixes)) + (not mask.all())
