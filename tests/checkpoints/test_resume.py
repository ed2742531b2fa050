"""Which checkpoint is resumed, and what happens when it is damaged, finished, stock's, or from other settings."""

import json
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import EarlyStoppingCallback

from robust_trainer import CheckpointError
from robust_trainer.checkpoints import manifest, verify
from robust_trainer.storage import storage_at
from tests import faults, tiny
from tests.checkpoints.test_save import by_metric

pytestmark = pytest.mark.versioned


def build(kind, folder, **options):
    return kind(folder, **{"model": tiny.model(attention_dropout=0.2), "save_steps": 2, **options})


def paused_at(step):
    return {"callbacks": [faults.At("on_step_end", step, faults.pause)]}


def resumed(folder, **options):
    return tiny.trained(build(tiny.ours, folder, **options), resume_from_checkpoint=True)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return tiny.trained(build(tiny.stock, tmp_path_factory.mktemp("stock")))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    build(tiny.ours, folder, **paused_at(4)).train()
    return folder


@pytest.fixture
def folder(original, tmp_path):
    """A run that stands at step 4 of 6, with checkpoints 2 and 4."""
    return shutil.copytree(original, tmp_path / "run")


def test_true_starts_afresh_where_stock_raises(tmp_path, unbroken):
    with pytest.raises(ValueError, match="No valid checkpoint"):
        build(tiny.stock, tmp_path).train(resume_from_checkpoint=True)
    assert tiny.same_weights(resumed(tmp_path), unbroken)


@pytest.mark.parametrize("value", [True, "true", "checkpoint-4"])
def test_the_configs_field_is_honoured(folder, unbroken, value):
    trainer = build(tiny.ours, folder, resume_from_checkpoint=str(folder / value) if "-" in str(value) else value)
    assert tiny.same_weights(tiny.trained(trainer), unbroken)
    assert faults.events(folder, "resumed")[0]["checkpoint"] == "checkpoint-4"


def rewrite_manifest(folder, content):
    storage_at(folder).commit("checkpoint-4", manifest.with_digest(content))


def damage(path, how, where=0.5):
    content = path.read_bytes()
    at = min(int(len(content) * where), len(content) - 2)
    if how == "missing":
        path.unlink()
    elif how == "cut":
        path.write_bytes(content[:at])
    elif how == "zeroed":
        path.write_bytes(content[:at] + bytes(len(content) - at))
    else:
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    return not path.exists() or path.read_bytes() != content


@settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.data(), st.sampled_from(["missing", "cut", "zeroed", "flipped"]), st.floats(0, 1))
def test_damage_to_any_file_is_found_and_named(folder, data, how, where):
    path = data.draw(st.sampled_from(sorted((folder / "checkpoint-4").iterdir())))
    content = path.read_bytes()
    changed = damage(path, how, where)
    found = verify.examine(folder / "checkpoint-4")
    path.write_bytes(content)
    assert (
        (found.verdict == "damaged" and path.name in str(found.problems[0])) if changed else found.verdict == "verified"
    )


@pytest.mark.parametrize("text", ["", "[]", "null", '{"digest": 1}', "[" * 100_000, "\0"])
def test_a_malformed_manifest_is_damage(folder, text):
    (folder / "checkpoint-4" / manifest.MANIFEST_FILE).write_text(text)
    assert verify.examine(folder / "checkpoint-4").verdict == "damaged"


@pytest.mark.parametrize("name", ["../checkpoint-2/config.json", "/etc/hostname", "..\\x", "C:x", "a/../../x"])
def test_a_manifest_may_not_name_paths_outside_its_folder(folder, name):
    content = manifest.read(folder / "checkpoint-4")
    rewrite_manifest(folder, {**content, "files": {name: content["files"]["config.json"]}})
    assert "outside its folder" in str(verify.examine(folder / "checkpoint-4").problems[0])


def test_a_newer_format_is_not_taken_for_damage(folder):
    rewrite_manifest(folder, {**manifest.read(folder / "checkpoint-4"), "format_version": 99})
    with pytest.raises(CheckpointError, match="Upgrade"):
        resumed(folder)
    assert faults.checkpoints(folder) == [2, 4]


@pytest.mark.parametrize(
    ("name", "how"), [("optimizer.pt", "missing"), ("model.safetensors", "flipped"), (manifest.MANIFEST_FILE, "cut")]
)
def test_a_damaged_checkpoint_is_quarantined(folder, unbroken, name, how):
    damage(folder / "checkpoint-4" / name, how)
    assert tiny.same_weights(resumed(folder), unbroken)
    (event,) = faults.events(folder, "quarantined")
    assert name in event["message"]
    assert (folder / "_robust/quarantine/checkpoint-4/config.json").is_file()
    assert [row["current_steps"] for row in faults.log_rows(folder)] == [1, 2, 3, 4, 5, 6, 6]
    assert faults.events(folder, "resumed")[0]["steps_lost"] == 2


def test_no_usable_checkpoint_is_an_error_every_time(folder):
    for step in (2, 4):
        damage(folder / f"checkpoint-{step}/optimizer.pt", "zeroed")
    for _ in range(2):
        with pytest.raises(CheckpointError, match="No checkpoint.*optimizer.pt"):
            resumed(folder)
    with pytest.raises(CheckpointError, match="checkpoint-4 can't be resumed: optimizer.pt"):
        build(tiny.ours, folder).train(resume_from_checkpoint=str(folder / "checkpoint-4"))
    with pytest.raises(CheckpointError, match="missing"):
        build(tiny.ours, folder).train(resume_from_checkpoint=str(folder / "checkpoint-9"))


def test_a_branch_from_an_older_checkpoint_is_followed(folder, unbroken):
    branch = build(tiny.ours, folder, save_steps=100, **paused_at(3))
    branch.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    assert tiny.same_weights(resumed(folder), unbroken)
    assert [event["checkpoint"] for event in faults.events(folder, "resumed")] == ["checkpoint-2", "checkpoint-3"]


@pytest.mark.parametrize("options", [{"max_steps": 5}, {"max_steps": -1, "num_train_epochs": 1, "save_steps": 5}])
def test_a_finished_run_trains_no_further(tmp_path, options):
    first = resumed(tmp_path, **options)
    rows = [row["current_steps"] for row in faults.log_rows(tmp_path)]
    again = resumed(tmp_path, callbacks=[faults.At("on_step_begin", range(99), faults.boom)], **options)
    assert tiny.same_weights(again, first)
    assert again.state.log_history[-1]["train_loss"] == pytest.approx(first.state.log_history[-1]["train_loss"])
    assert [row["current_steps"] for row in faults.log_rows(tmp_path)] == rows


def test_a_raised_limit_trains_on(tmp_path):
    options = {"lr_scheduler_type": "constant", "gradient_accumulation_steps": 5}
    resumed(tmp_path, max_steps=2, **options)
    longer = resumed(tmp_path, max_steps=5, **options)
    assert tiny.same_weights(longer, tiny.trained(build(tiny.stock, tmp_path / "stock", max_steps=5, **options)))


def test_patience_and_the_best_model_carry_over_a_moved_folder(tmp_path):
    def run(kind, name, scores, patience=3, extra=()):
        trainer = build(
            kind, tmp_path / name, callbacks=[EarlyStoppingCallback(patience), *extra], **by_metric(*scores)
        )
        return tiny.trained(trainer, resume_from_checkpoint=kind is tiny.ours)

    stock = run(tiny.stock, "stock", [9, 1, 1, 1])
    run(tiny.ours, "before", [9, 1, 1], extra=paused_at(3)["callbacks"])
    (tmp_path / "before").rename(tmp_path / "after")
    for scores in ([1], []):  # The second time it has already stopped.
        ours = run(tiny.ours, "after", scores)
        assert (ours.state.global_step, ours.state.best_model_checkpoint) == (4, str(tmp_path / "after/checkpoint-1"))
        assert tiny.same_weights(ours, stock)
    assert faults.status(tmp_path / "after")["stopped_early"]
    assert run(tiny.ours, "after", [1], patience=4).state.global_step == 5


def test_a_damaged_best_model_is_not_loaded(tmp_path):
    spoil = faults.At("on_step_end", 4, lambda **_: damage(tmp_path / "checkpoint-1/model.safetensors", "flipped"))
    with pytest.raises(CheckpointError, match="best checkpoint.*model.safetensors"):
        build(tiny.ours, tmp_path, callbacks=[spoil], **by_metric(9, 1, 1, 1, 1, 1)).train()


def test_weights_alone_are_not_resumed(tmp_path):
    resumed(tmp_path, save_only_model=True, **paused_at(4))
    with pytest.raises(CheckpointError, match="no optimizer state"):
        resumed(tmp_path, save_only_model=True)


def test_another_model_is_refused(folder):
    with pytest.raises(CheckpointError, match="doesn't fit this model"):
        resumed(folder, model=tiny.model(num_hidden_layers=3))


@pytest.mark.contract
@pytest.mark.parametrize("stopped_at", [2, 4])
def test_stocks_checkpoint_resumes_exactly_with_restricted_unpickling(tmp_path, stopped_at):
    options = {"train_dataset": tiny.rows(12), "gradient_accumulation_steps": 2}
    whole = tiny.trained(build(tiny.stock, tmp_path / "whole", **options))
    build(tiny.stock, tmp_path / "run", **options, **paused_at(stopped_at)).train()
    assert tiny.same_weights(resumed(tmp_path / "run", save_total_limit=1, **options), whole)
    assert faults.checkpoints(tmp_path / "run") == [6]
    assert [row["current_steps"] for row in faults.log_rows(tmp_path / "run")] == [1, 2, 3, 4, 5, 6, 6]


@pytest.mark.skipif(tiny.TRANSFORMERS >= (4, 50) or tiny.TORCH < (2, 6), reason="this stack can")
def test_stock_cannot_read_its_own_rng_file(tmp_path):
    build(tiny.stock, tmp_path, **paused_at(4)).train()
    with pytest.raises(Exception, match="Weights only load failed"):
        build(tiny.stock, tmp_path).train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("trainer_state.json", "missing"),
        ("optimizer.pt", "missing"),
        ("optimizer.pt", "zeroed"),
        ("model.safetensors", "cut"),
    ],
)
def test_stocks_damaged_checkpoint_is_passed_over(tmp_path, unbroken, name, how):
    build(tiny.stock, tmp_path, **paused_at(4)).train()
    damage(tmp_path / "checkpoint-4" / name, how)
    assert tiny.same_weights(resumed(tmp_path), unbroken)
    assert name in faults.events(tmp_path, "quarantined")[0]["message"]


def test_stocks_nan_checkpoint_is_passed_over(tmp_path, unbroken):
    faults.poison_gradient(build(tiny.stock, tmp_path), [3]).train()
    assert tiny.same_weights(resumed(tmp_path), unbroken)


def test_stocks_checkpoint_with_other_accumulation_is_refused(tmp_path):
    build(tiny.stock, tmp_path, **paused_at(4)).train()
    with pytest.raises(CheckpointError, match="right row"):
        resumed(tmp_path, gradient_accumulation_steps=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"gradient_accumulation_steps": 2}, "took 2 rows and would now take 4"),
        (lambda: {"train_dataset": tiny.rows(20)}, "had 24 rows and now has 20"),
        (lambda: {"train_dataset": tiny.rows().shuffle(seed=1)}, "another order"),
    ],
)
def test_a_change_that_would_repeat_or_skip_rows_is_refused(folder, change, message):
    with pytest.raises(CheckpointError, match=f"{message}.*ignore_data_skip"):
        resumed(folder, **change())
    assert resumed(folder, ignore_data_skip=True, **change()).state.global_step == 6


def rows_seen(trainer, seen):
    def note(module, args, kwargs):
        if module.training:  # Or it is a trial before step 1.
            seen.extend(kwargs.get("input_ids", args[0] if args else None)[:, 0].tolist())

    trainer.model.model.register_forward_pre_hook(note, with_kwargs=True)
    return trainer


def test_the_same_rows_per_step_in_other_batches_go_on_at_the_right_row(tmp_path):
    expected = []
    seen = []
    options = {"max_steps": 9, "per_device_train_batch_size": 4}
    rows_seen(build(tiny.stock, tmp_path / "stock", **options), expected).train()
    rows_seen(build(tiny.ours, tmp_path, **options, **paused_at(4)), seen).train()
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    rows_seen(build(tiny.ours, tmp_path, **options), seen).train(resume_from_checkpoint=True)
    assert seen == expected


def test_other_changes_are_named_with_the_value_that_applies(folder, unbroken):
    assert tiny.same_weights(resumed(folder, learning_rate=1e-5, seed=7, accept_findings=["rate_changed"]), unbroken)
    changes = {event["setting"]: event["applies"] for event in faults.events(folder, "setting_changed")}
    assert changes == {"learning_rate": 1e-2, "seed": 42}
    other_words = tiny.rows().map(lambda row: {"text": row["text"].replace("b ", "c ")})
    resumed(folder, train_dataset=other_words)
    assert "training data" in json.dumps(faults.events(folder, "setting_changed"))


@pytest.mark.skipif(tiny.TRANSFORMERS < (5, 27), reason="this stack has no Ulysses")
def test_a_resume_under_ulysses_is_refused(tmp_path, monkeypatch):
    """Ulysses itself needs GPUs. The refusal comes before upstream would set it up."""
    from accelerate import ParallelismConfig

    build(tiny.ours, tmp_path, **paused_at(4)).train()
    trainer = build(tiny.ours, tmp_path)
    monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", ParallelismConfig(sp_size=2), raising=False)
    with pytest.raises(CheckpointError, match="Ulysses.*ignore_data_skip"):
        trainer.train(resume_from_checkpoint=True)
