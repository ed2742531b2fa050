"""The export of a model that is no decoder of text."""

import peft
import pytest
import torch
import transformers

from robust_trainer.export import models
from tests import faults, tiny
from tests.any_trainer.kinds import CLASSIFIER, REWARD, SEQ2SEQ, alarms, pausing, t5
from tests.export.runs import TOKENS, assert_nothing_written, export

LABELS = {0: "no", 1: "maybe", 2: "yes"}


def assert_exported_as_trained(folder, model, **inputs):
    assert export(folder) == 0
    own_class = type(model.get_base_model() if isinstance(model, peft.PeftModel) else model)
    assert transformers.AutoConfig.from_pretrained(folder / "out").architectures == [own_class.__name__]
    exported = own_class.from_pretrained(folder / "out")
    with torch.no_grad():
        expected, found = (one.eval()(input_ids=TOKENS, **inputs).logits for one in (model, exported))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    return exported


@pytest.mark.parametrize("kind", [CLASSIFIER, REWARD], ids=["classifier", "reward"])
def test_a_classifier_is_written_as_its_own_class(tmp_path, kind):
    trainer = tiny.trained(kind.ours(tmp_path / "run", max_steps=2, save_steps=2))
    assert_exported_as_trained(tmp_path, trainer.model)
    assert not (tmp_path / "out/generation_config.json").exists()


@pytest.mark.parametrize("is_adapted", [False, True])
def test_an_encoder_decoder_is_written_as_its_own_class(tmp_path, is_adapted):
    t5().save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "base")
    if is_adapted:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=2))
    SEQ2SEQ.ours(tmp_path / "run", model=model, max_steps=2, save_steps=2).train()
    exported = assert_exported_as_trained(tmp_path, model, decoder_input_ids=TOKENS)
    assert len(exported.generate(TOKENS, max_new_tokens=2)) == len(TOKENS)


@pytest.mark.parametrize(
    ("kind", "labels"),
    [(CLASSIFIER, LABELS), pytest.param(REWARD, {0: "score"}, marks=pytest.mark.versioned)],
    ids=["classes", "score"],
)
def test_an_adapter_with_a_new_head_resumes_and_is_merged_with_its_labels(tmp_path, kind, labels):
    def build(seed, **options):
        torch.manual_seed(seed)  # The new head is random in each launch.
        base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", id2label=labels)
        base.config.pad_token_id = 0
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2))
        return kind.ours(tmp_path / "run", model=model, max_steps=3, save_steps=2, **options)

    tiny.model(pad_token_id=None).save_pretrained(tmp_path / "base")
    build(1, callbacks=pausing(2)).train()
    trainer = tiny.trained(build(2), resume_from_checkpoint=True)
    assert faults.events(tmp_path / "run", "resumed") and alarms(tmp_path / "run") == []
    assert assert_exported_as_trained(tmp_path, trainer.model).config.id2label == labels


def test_a_lone_score_that_loads_back_changed_is_a_mismatch(tmp_path, monkeypatch, capsys):
    def save_with_another_activation(model, folder, save=models.save):
        model.config.hidden_act = "sigmoid"
        save(model, folder)

    REWARD.ours(tmp_path / "run", max_steps=2, save_steps=2).train()
    monkeypatch.setattr(models, "save", save_with_another_activation)
    assert export(tmp_path) == 1
    assert "logits differ" in capsys.readouterr().err
    assert_nothing_written(tmp_path)
