"""With the default ``Task``, the mixin guards trainers that are not SFT's."""

import inspect

import pytest
import transformers
import trl
from datasets import Dataset

from robust_trainer import CheckpointError
from robust_trainer.checkpoints import verify
from robust_trainer.mixin import RobustTrainerMixin
from tests import faults, tiny
from tests.preflight.cases import pad, words

pytestmark = pytest.mark.versioned


def guarded(base):
    class Guarded(RobustTrainerMixin, base):
        pass

    return Guarded


def plain(kind, folder, order, **options):
    rows = Dataset.from_dict({"input_ids": [list(range(6, 9 + row % 7)) for row in order]})
    args = tiny.arguments(folder, transformers.TrainingArguments, save_steps=3)
    return kind(model=tiny.model(), args=args, train_dataset=rows, data_collator=pad, **options)


def preferences(kind, folder, order, **options):
    pairs = [{"prompt": words(2 + row % 5), "chosen": f" {words(3, row)}", "rejected": " z z"} for row in order]
    config = getattr(trl, "DPOConfig", transformers.TrainingArguments)
    args = tiny.arguments(folder, config, save_steps=3, remove_unused_columns=False)
    takes = inspect.signature(trl.DPOTrainer.__init__).parameters
    options["processing_class" if "processing_class" in takes else "tokenizer"] = tiny.tokenizer(bos_token="<bos>")
    return kind(
        model=tiny.model(), ref_model=tiny.model(), args=args, train_dataset=Dataset.from_list(pairs), **options
    )


@pytest.mark.parametrize(("build", "base"), [(plain, "Trainer"), (preferences, "DPOTrainer")], ids=["Trainer", "DPO"])
def test_stocks_weights_a_staged_save_and_no_resume_on_reordered_rows(tmp_path, build, base):
    base = getattr(trl if base == "DPOTrainer" else transformers, base)
    run = tmp_path / "run"
    seen_early = []

    class Ours(guarded(base)):
        def _save_rng_state(self, output_dir):
            seen_early.append((run / f"checkpoint-{self.state.global_step}").exists())
            super()._save_rng_state(output_dir)

    build(Ours, run, range(16), callbacks=[faults.At("on_step_end", 3, faults.pause)]).train()
    assert seen_early == [False]
    assert verify.examine(run / "checkpoint-3").verdict == "verified"
    with pytest.raises(CheckpointError, match="another order"):
        build(Ours, run, range(15, -1, -1)).train(resume_from_checkpoint=True)
    ours = tiny.trained(build(Ours, run, range(16)), resume_from_checkpoint=True)
    assert tiny.same_weights(ours, tiny.trained(build(base, tmp_path / "stock", range(16))))
