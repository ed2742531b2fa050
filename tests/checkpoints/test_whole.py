"""A checkpoint is whole when stock's would be, and never mixes two moments of a run."""

import os
import shutil
import signal

import pytest
import torch
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from robust_trainer import CheckpointError, RobustSFTTrainer
from robust_trainer.checkpoints import verify
from tests import faults, processes, tiny
from tests.checkpoints.test_resume import damage
from tests.guards.test_steps import ROLLBACK, blow_up


def build(kind, folder, **options):
    sizes = {"save_steps": 2, "gradient_accumulation_steps": 2, "train_dataset": tiny.rows(16), "logging_steps": 3}
    kind = {"stock": tiny.trl.SFTTrainer, "ours": RobustSFTTrainer}.get(kind, kind)
    return tiny.build(kind, folder, model=tiny.model(attention_dropout=0.2), **{**sizes, **options})


def resumed_from(folder):
    return [event["checkpoint"] for event in faults.events(folder, "resumed")]


def losses(trainer):
    return [(entry["step"], "eval_loss" in entry, entry.get("loss")) for entry in trainer.state.log_history]


SCHEDULES = {
    "steps": dict,
    "epochs": lambda: {"save_strategy": "epoch", "eval_strategy": "epoch", "eval_dataset": tiny.rows(2)},
    "logged steps": lambda: {"logging_steps": 4},
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("where", ["on_save", "override"])
def test_a_copy_taken_as_the_save_returns_resumes_exactly(tmp_path, where, schedule):
    def upload(**_):
        if not (tmp_path / "copy").exists():
            shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns("status.json"))

    class Uploads(RobustSFTTrainer):
        """Copies the checkpoint away after ``super()``."""

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            upload() if where == "override" and self.state.global_step == 4 else None

    def options():
        return {"callbacks": [faults.At("on_save", range(9), lambda **_: torch.rand(3))], **SCHEDULES[schedule]()}

    whole = build(Uploads, tmp_path / "run", **options())
    whole.add_callback(faults.At("on_save", 4, upload))
    whole.train()
    assert verify.examine(tmp_path / "copy/checkpoint-4").verdict == "plausible"
    resumed = tiny.trained(build("ours", tmp_path / "copy", **options()), resume_from_checkpoint=True)
    assert resumed_from(tmp_path / "copy") == ["checkpoint-4"]
    assert tiny.same_weights(resumed, whole)
    assert losses(resumed) == losses(whole)
    assert {row["verdict"] for row in verify.survey(tmp_path / "copy")} == {"verified"}


def test_a_copy_that_is_damaged_before_its_checksums_is_refused(tmp_path):
    copy = faults.At(
        "on_save", 4, lambda **_: shutil.copytree(tmp_path / "run/checkpoint-4", tmp_path / "checkpoint-4")
    )
    build("ours", tmp_path / "run", callbacks=[copy]).train()
    damage(tmp_path / "checkpoint-4/optimizer.pt", "flipped")
    assert verify.examine(tmp_path / "checkpoint-4").verdict == "damaged"
    with pytest.raises(CheckpointError, match=r"optimizer\.pt"):
        build("ours", tmp_path).train(resume_from_checkpoint=True)


def test_a_committed_checkpoint_outranks_a_second_save_that_was_cut_off(tmp_path):
    def save_again(**_):
        trainer._save_checkpoint(trainer.model, None)

    class Copies(RobustSFTTrainer):
        """Copies the run's folder while a checkpoint is being replaced."""

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            if (tmp_path / "run/_robust/replaced/checkpoint-2").exists():
                shutil.copytree(tmp_path / "run", tmp_path / "cut", ignore=shutil.ignore_patterns("status.json"))
            (tmp_path / f"run/checkpoint-{self.state.global_step}/mine").touch()

    trainer = build(Copies, tmp_path / "run", save_total_limit=1, callbacks=[faults.At("on_step_begin", 2, save_again)])
    trainer.train()
    build("ours", tmp_path / "cut").train(resume_from_checkpoint=True)
    assert resumed_from(tmp_path / "cut") == ["checkpoint-2"]
    assert (tmp_path / "cut/checkpoint-2/mine").exists()


def test_the_later_of_two_saves_of_a_step_stands(tmp_path):
    class SavesEarly(RobustSFTTrainer):
        """Overrides the save and changes nothing."""

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)

    def save_before_evaluating(state, **_):
        if "loss" in state.log_history[-1]:
            trainer._save_checkpoint(trainer.model, None)

    evaluated = {"eval_strategy": "steps", "eval_steps": 2, "eval_dataset": tiny.rows(2), "logging_steps": 2}
    trainer = build(SavesEarly, tmp_path, callbacks=[faults.At("on_log", 2, save_before_evaluating)], **evaluated)
    trainer.train()
    assert "eval_loss" in (tmp_path / "checkpoint-2/trainer_state.json").read_text()


class Counts(RobustSFTTrainer):
    """Keeps state of its own in a file that it adds after ``super()``."""

    seen = 0
    crash_at = None
    fails_at = None

    def compute_loss(self, model, inputs, return_outputs=False):
        if self.seen == self.crash_at:
            raise faults.Boom
        self.seen += 1
        return super().compute_loss(model, inputs) * self.seen / 10

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        if self.fails_at == ("before", self.state.global_step):
            raise ConnectionError
        torch.save(self.seen, f"{self.args.output_dir}/checkpoint-{self.state.global_step}/seen.pt")
        if self.fails_at == ("after", self.state.global_step):
            raise ConnectionError

    def _load_from_checkpoint(self, folder, *args):
        super()._load_from_checkpoint(folder, *args)
        self.seen = torch.load(f"{folder}/seen.pt")


@pytest.mark.parametrize(
    ("fault", "error", "step"),
    [({"fails_at": ("after", 4)}, ConnectionError, 4), ({"fails_at": ("before", 4)}, ConnectionError, 2)]
    + [({"crash_at": 7}, faults.Boom, 2)],
)
@pytest.mark.parametrize("by_path", [False, True])
def test_a_subclasss_own_file_is_whole_and_of_its_step(tmp_path, fault, error, step, by_path):
    whole = tiny.trained(build(Counts, tmp_path / "whole", max_grad_norm=0.0))
    broken = build(Counts, tmp_path / "run", save_total_limit=1, max_grad_norm=0.0)
    vars(broken).update(fault)
    with pytest.raises(error):
        broken.train()
    if "crash_at" in fault:  # A script may read its own files from that path before it calls train().
        assert get_last_checkpoint(tmp_path / "run").endswith("checkpoint-2")
    resumed = build(Counts, tmp_path / "run", max_grad_norm=0.0)
    resumed.train(resume_from_checkpoint=get_last_checkpoint(tmp_path / "run") if by_path else True)
    assert resumed_from(tmp_path / "run") == [f"checkpoint-{step}"]
    assert len(faults.events(tmp_path / "run", "doubtful_save")) == ("crash_at" in fault)
    assert tiny.same_weights(resumed, whole)


def die_in_an_own_save(folder):
    class Own(RobustSFTTrainer):
        """Is killed in a save of its own at step 4."""

        def _save_checkpoint(self, model, trial):
            if self.state.global_step != 4:
                return super()._save_checkpoint(model, trial)
            self.save_model(f"{folder}/checkpoint-4")
            os.kill(os.getpid(), signal.SIGKILL)

    build(Own, folder).train()


def test_the_last_folder_by_name_resumes_even_if_it_was_cut_off(tmp_path):
    assert processes.run(die_in_an_own_save, tmp_path / "run") == -signal.SIGKILL
    resumed = tiny.trained(
        build("ours", tmp_path / "run"), resume_from_checkpoint=get_last_checkpoint(tmp_path / "run")
    )
    assert tiny.same_weights(resumed, tiny.trained(build("stock", tmp_path / "stock")))


def test_a_step_whose_callbacks_were_cut_short_is_not_resumed_from(tmp_path):
    class Decays(TrainerCallback):
        """Changes the weights after each step."""

        def on_step_end(self, args, state, control, model, **_):
            model.lm_head.weight.data.mul_(0.9)

    with pytest.raises(faults.Boom):
        build("ours", tmp_path / "run", callbacks=[faults.At("on_step_end", 3, faults.boom), Decays()]).train()
    resumed = tiny.trained(build("ours", tmp_path / "run", callbacks=[Decays()]), resume_from_checkpoint=True)
    assert tiny.same_weights(resumed, tiny.trained(build("stock", tmp_path / "stock", callbacks=[Decays()])))


def stepping_in_backward(trainer, how):
    def update(parameter):
        with torch.no_grad():
            parameter.sub_(parameter.grad, alpha=0.1)

    if how == "hook":
        trainer.model.lm_head.weight.register_post_accumulate_grad_hook(update)
    else:
        trainer.add_callback(faults.At("on_substep_end", range(9), lambda model, **_: update(model.lm_head.weight)))
    return trainer


@pytest.mark.parametrize("how", ["hook", "callback"][tiny.TORCH < (2, 1) :])
def test_weights_that_change_in_mid_step_are_not_saved(tmp_path, how):
    broken = stepping_in_backward(build("ours", tmp_path / "run"), how)
    broken.add_callback(faults.At("on_substep_end", 3, faults.boom))
    with pytest.raises(faults.Boom):
        broken.train()
    resumed = tiny.trained(stepping_in_backward(build("ours", tmp_path / "run"), how), resume_from_checkpoint=True)
    assert tiny.same_weights(resumed, tiny.trained(stepping_in_backward(build("stock", tmp_path / "stock"), how)))


@pytest.mark.parametrize("bad", [[7, 8, 9], [6, 7, 8]], ids=["between saves", "at a save"])
def test_a_rollback_that_fails_half_way_saves_nothing(tmp_path, bad):
    whole = tiny.trained(faults.poison_loss(tiny.ours(tmp_path / "whole", **ROLLBACK), bad))
    broken = faults.poison_loss(tiny.ours(tmp_path / "run", **ROLLBACK), bad)
    broken._load_optimizer_and_scheduler = lambda folder: folder and faults.boom()
    with pytest.raises(faults.Boom):
        broken.train()
    resumed = faults.poison_loss(tiny.ours(tmp_path / "run", **ROLLBACK), bad)
    assert tiny.same_weights(tiny.trained(resumed, resume_from_checkpoint=True), whole)


@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 50), reason="this stack ranks a checkpoint only as it saves it")
def test_a_rollback_forgets_a_score_that_was_never_saved(tmp_path):
    scores = {4: 1.0, 5: 3.0, 12: 2.0}
    options = {
        "eval_dataset": tiny.rows(2),
        "eval_strategy": "steps",
        "eval_steps": 1,
        "metric_for_best_model": "score",
    }
    options["compute_metrics"] = lambda _: {"score": scores.get(trainer.state.global_step, 0.0)}
    trainer = tiny.ours(tmp_path, callbacks=[blow_up(6)], **options, **ROLLBACK)
    trainer.train()
    assert (trainer.state.best_metric, trainer.state.best_model_checkpoint) == (2.0, str(tmp_path / "checkpoint-12"))


def finding(folder, full_from=99, **options):
    trainer = tiny.ours(folder, auto_find_batch_size=True, per_device_train_batch_size=4, save_steps=2, **options)

    def cap(_, inputs):
        if trainer.state.global_step >= full_from and len(inputs[0]) > 3:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    trainer.model.model.norm.register_forward_pre_hook(cap)
    return trainer


@pytest.mark.versioned
def test_auto_find_batch_size_starts_again_from_the_checkpoints_own_weights(tmp_path):
    finding(tmp_path / "late", callbacks=[faults.At("on_step_end", 2, faults.pause)]).train()
    shutil.copytree(tmp_path / "late", tmp_path / "at once")
    late = tiny.trained(finding(tmp_path / "late", 5), resume_from_checkpoint=True)
    assert tiny.same_weights(late, tiny.trained(finding(tmp_path / "at once", 2), resume_from_checkpoint=True))
    assert len(faults.events(tmp_path / "late", "out_of_memory")) == 1


def test_auto_find_batch_size_spares_the_last_run(tmp_path):
    tiny.ours(tmp_path, max_steps=9, save_steps=9).train()
    finding(tmp_path, 5, save_total_limit=1).train()
    assert faults.events(tmp_path, "out_of_memory")
    assert 9 in faults.checkpoints(tmp_path)


def test_after_auto_find_batch_size_starts_over_a_resume_follows_the_new_start(tmp_path):
    def pause_the_second_time(control, **_):
        control.should_training_stop = bool(seen)
        seen.append(None)

    seen = []
    finding(tmp_path, 5, save_total_limit=1, callbacks=[faults.At("on_step_end", 2, pause_the_second_time)]).train()
    finding(tmp_path, 5).train(resume_from_checkpoint=True)
    assert resumed_from(tmp_path) == ["checkpoint-2"]


@pytest.mark.versioned
def test_auto_find_batch_size_goes_on_from_the_newest_checkpoint_once_the_first_is_rotated_away(tmp_path):
    for name, step in {"late": 2, "at once": 4}.items():
        finding(tmp_path / name, save_total_limit=1, callbacks=[faults.At("on_step_end", step, faults.pause)]).train()
    late = tiny.trained(finding(tmp_path / "late", 5, save_total_limit=1), resume_from_checkpoint=True)
    at_once = tiny.trained(finding(tmp_path / "at once", 4, save_total_limit=1), resume_from_checkpoint=True)
    assert tiny.same_weights(late, at_once)
    assert faults.checkpoints(tmp_path / "late") == [6]


@pytest.mark.versioned
def test_an_adapter_that_was_resumed_rolls_back(tmp_path):
    def build(name, *callbacks):
        trainer = tiny.ours(tmp_path / name, peft_config=tiny.lora(), callbacks=list(callbacks), **ROLLBACK)
        return faults.poison_loss(trainer, [6, 7, 8])

    whole = tiny.trained(build("whole"))
    build("run", faults.At("on_step_end", 2, faults.pause)).train()
    assert tiny.same_weights(tiny.trained(build("run"), resume_from_checkpoint=True), whole)
    assert len(faults.events(tmp_path / "run", "rollback")) == 1
