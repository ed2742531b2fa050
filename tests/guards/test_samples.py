import json

import pytest

from robust_trainer import ConfigError, RobustSFTConfig
from robust_trainer.cli import main
from robust_trainer.options import Options
from tests import tiny
from tests.preflight.cases import chat, chats


def answered(folder):
    rows = map(json.loads, (folder / "_robust/events.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == "samples"]


@pytest.mark.versioned
def test_prompts_are_answered_before_at_evaluations_and_after_and_by_the_export(tmp_path, capsys):
    def options(base):  # Some stacks map the base's file, so saving to it again would change the trained model.
        net = tiny.published(tmp_path / base, tiny.model(attention_dropout=0.1, max_position_embeddings=24))
        data = {"train_dataset": chats([chat("a b", "c d")] * 4), "eval_dataset": chats([chat("e", "f")])}
        return {"model": net, "max_steps": 16, "learning_rate": 5e-2, "eval_strategy": "steps", "eval_steps": 9, **data}

    trainer = tiny.trained(
        tiny.ours(tmp_path / "run", sample_prompts=["a b", chat("a b")], save_steps=16, **options("base"))
    )
    assert tiny.same_weights(trainer, tiny.trained(tiny.stock(tmp_path / "stock", **options("twin"))))
    first, second, *_, last = answered(tmp_path / "run")
    assert [(row["moment"], row["step"]) for row in (first, second, last)] == [
        ("before", 0),
        ("evaluation", 9),
        ("end", 16),
    ]
    assert first["texts"][0]["answer"] != "c d"
    assert [(sample["answer"], sample["stopped"]) for sample in last["texts"]] == [("c d", True)] * 2
    capsys.readouterr()
    assert main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "model")]) == 0
    assert "Prompt: 'user: a b'\nAnswer: 'c d' (stopped after 3 tokens)" in "".join(capsys.readouterr())


def test_a_run_on_plain_text_continues_a_text_and_says_if_it_did_not_stop(tmp_path):
    net = tiny.model(max_position_embeddings=16, eos_token_id=31)
    tiny.trained(tiny.ours(tmp_path, model=net, sample_prompts="a b", max_steps=1, peft_config=tiny.lora()))
    (sample,) = answered(tmp_path)[0]["texts"]
    assert (sample["ids"], sample["tokens"], sample["stopped"]) == ([6, 7], 14, False)


def test_a_failure_to_answer_is_said_and_costs_the_run_nothing(tmp_path, caplog):
    trainer = tiny.ours(tmp_path, sample_prompts=["a"], max_steps=1)
    trainer.model.generate = lambda **_: 1 / 0
    trainer.train()
    assert caplog.text.count("sample_prompts are not answered: generating failed with ZeroDivisionError") == 1


def test_a_prompt_of_another_kind_is_refused(tmp_path):
    assert Options(sample_prompts=[json.dumps(chat())]).sample_prompts == [chat()]
    with pytest.raises(ConfigError, match="sample_prompts has 3"):
        tiny.arguments(tmp_path, RobustSFTConfig, sample_prompts=[3])
