"""What DPO and GRPO keep outside their checkpoints."""

import peft
import pytest
import torch

from robust_trainer import CheckpointError
from tests import faults, processes, tiny
from tests.any_trainer.kinds import DPO, GRPO, alarms, history, pausing

needs_sync = pytest.mark.skipif(not hasattr(DPO.stock_config, "sync_ref_model"), reason="this trl can't sync")
SYNCING = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.5, "save_steps": 3}


def resumed(trainer_class, folder, build):
    build(trainer_class, folder, callbacks=pausing(3)).train()
    return tiny.trained(build(trainer_class, folder), resume_from_checkpoint=True)


def precomputing(trainer_class, folder, **options):
    schedule = {"save_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
    return DPO.build(trainer_class, folder, ref_model=None, precompute_ref_log_probs=True, **schedule, **options)


def syncing(trainer_class, folder, **options):
    return DPO.build(trainer_class, folder, **SYNCING, **options)


def from_an_adapter(trainer_class, folder, **options):
    adapted = peft.get_peft_model(tiny.model(), tiny.lora(init_lora_weights=False))
    return DPO.build(trainer_class, folder, model=adapted, ref_model=None, save_steps=3, **options)


@pytest.mark.parametrize(
    "build",
    [pytest.param(precomputing, marks=pytest.mark.versioned), pytest.param(syncing, marks=needs_sync), from_an_adapter],
)
def test_a_resume_has_the_unbroken_runs_reference(tmp_path, build):
    unbroken = tiny.trained(build(DPO.stock, tmp_path / "stock"))
    ours = resumed(DPO.guarded, tmp_path / "run", build)
    assert tiny.same_weights(ours, unbroken)
    assert history(ours) == history(unbroken)
    assert alarms(tmp_path / "run") == []


@needs_sync
def test_stock_sets_a_moved_reference_back_so_its_checkpoint_is_refused(tmp_path):
    syncing(DPO.stock, tmp_path / "run", callbacks=pausing(3)).train()
    with pytest.raises(CheckpointError, match="lacks the reference model"):
        syncing(DPO.guarded, tmp_path / "run").train(resume_from_checkpoint=True)
    broken = tiny.trained(syncing(DPO.stock, tmp_path / "run"), resume_from_checkpoint=True)
    assert not tiny.same_weights(broken, tiny.trained(syncing(DPO.stock, tmp_path / "unbroken")))


@needs_sync
def test_a_rollback_takes_a_moved_reference_back_too(tmp_path):
    seen = {}

    def note(state, **_):
        seen[state.global_step] = torch.cat([weight.detach().flatten() for weight in ours.ref_model.parameters()])

    noting = [faults.At("on_step_begin", range(8), note)]
    ours = syncing(DPO.guarded, tmp_path, max_bad_steps=1, max_rollbacks=1, callbacks=noting, background_save=True)
    faults.poison_loss(ours, [5]).train()
    assert torch.equal(seen[5], seen[3]) and not torch.equal(seen[4], seen[3])


def test_another_reference_model_is_refused(tmp_path):
    DPO.ours(tmp_path, save_steps=3, callbacks=pausing(3)).train()
    with pytest.raises(CheckpointError, match="The reference model has other weights"):
        DPO.ours(tmp_path, save_steps=3, ref_model=tiny.model(seed=1)).train(resume_from_checkpoint=True)
    assert faults.checkpoints(tmp_path) == [3]


def test_a_resume_inside_a_generation_says_once_that_it_is_not_exact(tmp_path):
    def build(trainer_class, folder, **options):
        return GRPO.build(trainer_class, folder, steps_per_generation=2, save_steps=3, **options)

    assert resumed(GRPO.guarded, tmp_path, build).state.global_step == 6
    (notice,) = faults.events(tmp_path, "inexact_resume")
    assert "generated for 2 micro-batches at a time" in notice["message"]


def test_equal_rewards_at_the_start_are_no_fault_and_throughout_are_said(tmp_path):
    def late(completions, trainer_state, **_):
        return [float(place * (trainer_state.global_step >= 4)) for place in range(len(completions))]

    GRPO.ours(tmp_path / "late", reward_funcs=late).train()
    assert alarms(tmp_path / "late") == []
    GRPO.ours(tmp_path / "never", reward_funcs=late, max_steps=4).train()
    assert alarms(tmp_path / "never") == ["not_moved"]


def _on_two_ranks(folder):
    def build(trainer_class, name, **options):
        settings = {"save_steps": 3, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
        return DPO.build(trainer_class, folder / name, **settings, **options)

    unbroken = tiny.trained(build(DPO.stock, "stock"))
    assert tiny.same_weights(resumed(DPO.guarded, "run", build), unbroken)
    reference = tiny.trained(build(DPO.stock, "reference", callbacks=[faults.skipping([2])]))
    skipping = build(DPO.guarded, "skipping")
    if skipping.args.process_index == 1:
        faults.poison_loss(skipping, [2])
    assert tiny.same_weights(tiny.trained(skipping), reference)


@pytest.mark.versioned
def test_dpo_on_two_ranks_resumes_exactly_and_skips_together(tmp_path):
    assert processes.run_ranks(_on_two_ranks, tmp_path) == [0, 0]
    assert faults.status(tmp_path / "run")["world_size"] == 2
    assert alarms(tmp_path / "run") == []
