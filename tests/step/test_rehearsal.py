"""What would first fail hours into a job fails before step 1."""

import types

import pytest
import torch
import transformers
from datasets import Dataset

from robust_trainer import MemoryExhaustedError, PreflightError
from tests import faults, tiny
from tests.preflight.cases import words

pytestmark = pytest.mark.versioned
ONE_LONG_ROW = Dataset.from_dict({"text": [*tiny.texts(17), words(40) + " <eos>", *tiny.texts(6)]})
WHOLE_EPOCH = {"max_steps": -1, "num_train_epochs": 1}


def of_32_positions():
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, n_positions=32, eos_token_id=1)
    return transformers.GPT2LMHeadModel(config)


def stopped(trainer, error, match):
    with pytest.raises(error, match=match):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("is_own_collator", [False, True])
def test_a_row_that_the_model_fails_on_is_named(tmp_path, is_own_collator):
    trainer = tiny.ours(tmp_path, model=of_32_positions(), train_dataset=ONE_LONG_ROW, **WHOLE_EPOCH)
    if is_own_collator:
        collator = trainer.data_collator
        trainer.data_collator = lambda rows: collator(rows)
    stopped(trainer, PreflightError, r'dataset row 17, 41 tokens.*IndexError.*accept_findings=\["row_fails"\]')


def test_a_run_that_may_never_meet_that_row_is_only_warned(tmp_path):
    tiny.ours(tmp_path, model=of_32_positions(), train_dataset=ONE_LONG_ROW, max_steps=1).train()
    assert list(faults.findings(tmp_path)) == ["row_fails"]


@pytest.mark.parametrize(("positions", "fits"), [(30, False), (50, True)])
def test_a_row_that_does_not_fit_stops_the_run_and_a_batch_that_can_be_cut_does_not(tmp_path, positions, fits):
    trainer = tiny.ours(tmp_path, train_dataset=ONE_LONG_ROW, **WHOLE_EPOCH)
    faults.limit_memory(trainer, positions, where="backward")
    if fits:
        assert trainer.train().global_step == 12
    else:
        stopped(trainer, MemoryExhaustedError, 'dataset row 17.*"row_too_large"')


def test_an_evaluation_set_that_the_model_fails_on_is_found_unless_it_is_never_used(tmp_path):
    def build(**options):
        held_out = Dataset.from_dict({"text": ["z a <eos>", words(40, 3) + " <eos>"]})
        return tiny.ours(tmp_path, model=of_32_positions(), eval_dataset=held_out, max_steps=2, **options)

    stopped(build(eval_strategy="steps", eval_steps=2), PreflightError, 'IndexError.*"evaluation_fails"')
    assert build().train().global_step == 2


@pytest.mark.parametrize("where", ["config", "arguments"])
def test_what_cannot_be_saved_is_found(tmp_path, where):
    trainer = tiny.ours(tmp_path, save_steps=6)
    if where == "config":
        trainer.model.config.recipe = types.SimpleNamespace(bits=4)
    else:
        trainer.args.schedule = lambda step: step
    stopped(trainer, PreflightError, f'{where} can.t be saved.*"save_fails"')


def test_a_rotary_table_that_the_longest_row_makes_grow_is_set_back(tmp_path):
    def run(build):
        dynamic = {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "max_position_embeddings": 6}
        if tiny.TRANSFORMERS < (4, 39):
            pytest.skip("this transformers sizes its mask by the same setting")
        return tiny.weights(
            tiny.trained(build(tmp_path, model=tiny.model(**dynamic), train_dataset=ONE_LONG_ROW, max_steps=2))
        )

    assert torch.equal(run(tiny.ours), run(tiny.stock))
