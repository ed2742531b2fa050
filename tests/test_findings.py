"""The table of findings is whole, and ``accept_findings`` works wherever an option can be given."""

import ast
import json
import logging
import re
import signal
from pathlib import Path

import pytest
from datasets import Dataset

import robust_trainer
from robust_trainer import ConfigError, PreflightError, RobustSFTConfig, RobustSFTTrainer
from robust_trainer.cli import main
from robust_trainer.findings import FINDINGS, row_of
from robust_trainer.guards import NAMES
from tests import faults, processes, tiny


def names_that_are_reported():
    for path in Path(robust_trainer.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_report = isinstance(node, ast.Call) and re.search(
                r"(findings|result)\.(add|cure)$", ast.unparse(node.func)
            )
            if is_report and isinstance(node.args[0], ast.Constant):
                yield node.args[0].value


def test_every_name_that_is_reported_has_a_row():
    names = set(names_that_are_reported())
    assert len(names) > 30
    assert [name for name in names if not (row_of(name) or row_of(f"eval_{name}"))] == []
    assert {row.guard for row in FINDINGS.values()} <= set(NAMES)


def test_every_row_has_a_test():
    tests = "\n".join(path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
    assert [name for name in FINDINGS if f'"{name}' not in tests] == []


@pytest.fixture
def verdict(capsys):
    def read(folder):
        capsys.readouterr()
        main(["status", str(folder), "--json"])
        return json.loads(capsys.readouterr().out)["verdict"]

    return read


def unsavable():
    model = tiny.model()
    model.generation_config.temperature = 0.6
    return model


def test_a_stop_gives_the_line_that_lets_the_run_through(tmp_path, verdict):
    with pytest.raises(PreflightError) as stop:
        tiny.ours(tmp_path, model=unsavable(), accept_findings=["answers_cut"]).train()
    assert verdict(tmp_path)["findings"] == ["generation_config"]
    line = re.search(r"accept_findings=\[.*?\]", str(stop.value))[0]
    assert line == 'accept_findings=["answers_cut", "generation_config"]'
    assert tiny.ours(tmp_path, model=unsavable(), **eval(f"dict({line})")).train().global_step == 6


@pytest.mark.parametrize("way", ["field", "attribute", "assigned later"])
def test_an_accepted_finding_neither_warns_nor_touches_the_verdict(tmp_path, caplog, verdict, way):
    options = {"max_steps": 20, "max_length": 12, "warmup_steps": 21}
    names = ["answers_cut", "long_warm_up"]
    warned = tiny.trained(tiny.ours(tmp_path / "warned", **options))
    assert verdict(tmp_path / "warned")["findings"] == names
    assert "[answers_cut]" in caplog.text
    caplog.clear()

    trainer = tiny.ours(tmp_path / "run", **options, **({"accept_findings": names} if way == "field" else {}))
    if way != "field":
        assert type(trainer.args) is tiny.STOCK_CONFIG
        trainer.args.accept_findings = names
    if way == "attribute":
        trainer = tiny.build(lambda args, **rest: RobustSFTTrainer(args=trainer.args, **rest), tmp_path, **options)
    trainer.train()
    assert not [
        record for record in caplog.records if record.name == "robust_trainer" and record.levelno > logging.INFO
    ]
    assert (verdict(tmp_path / "run")["answer"], verdict(tmp_path / "run")["findings"]) == ("yes", [])
    (event,) = faults.events(tmp_path / "run", "finding")
    assert (event["level"], event["accepted"]) == ("info", True)
    assert tiny.same_weights(trainer, warned)


def test_the_flag_and_what_check_lists(tmp_path, capsys):
    tiny.published(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in tiny.texts()))
    words = ["check", "--model_name_or_path", tmp_path / "base", "--dataset_name", tmp_path / "rows.jsonl"]
    words += ["--output_dir", tmp_path / "run", "--use_cpu", "--bf16", "false", "--max_length", "12"]
    assert main(list(map(str, words))) == 0
    shown = capsys.readouterr().out
    assert f"warn  answers_cut: {FINDINGS['answers_cut'].meaning}" in shown
    assert "with 1 warning." in shown.splitlines()[-1]
    assert main([*map(str, words), "--accept_findings", "double_bos", "answers_cut"]) == 0
    assert "with 0 warnings." in capsys.readouterr().out.splitlines()[-1]


def test_a_plain_name_covers_the_evaluation_sets(tmp_path):
    options = {"max_length": 12, "eval_dataset": Dataset.from_dict({"text": [" ".join("zyxwvutsrqponm")]})}
    tiny.ours(tmp_path / "plain", accept_findings=["answers_cut"], **options).train()
    assert faults.findings(tmp_path / "plain") == {}
    tiny.ours(tmp_path / "eval", accept_findings=["eval_answers_cut"], **options).train()
    assert list(faults.findings(tmp_path / "eval")) == ["answers_cut"]


@pytest.mark.parametrize(("given", "nearest"), [("answer_lost", "answers_lost"), ("eval_doublebos", "eval_double_bos")])
def test_a_misspelt_name_is_refused_with_the_right_one(tmp_path, given, nearest):
    with pytest.raises(ConfigError, match=f"Did you mean '{nearest}'"):
        tiny.arguments(tmp_path, RobustSFTConfig, accept_findings=[given])


def test_any_other_name_must_be_one_of_the_users_checks(tmp_path):
    def has_a_ticket(trainer):
        return False

    trainer = tiny.ours(tmp_path, accept_findings=["has_a_ticket"])
    with pytest.raises(ConfigError, match="'has_a_ticket', which is no finding. Did you mean"):
        trainer.train()
    trainer.add_preflight_check(has_a_ticket)
    assert trainer.train().global_step == 6
    trainer.args.accept_findings = None
    with pytest.raises(PreflightError, match=re.escape('accept_findings=["has_a_ticket"]')):
        trainer.train()


def test_a_tip_leaves_the_verdict_alone_after_a_resume(tmp_path, verdict, caplog):
    rows = Dataset.from_dict({"text": ["a <eos>", "b c <eos>", "d <eos>", " ".join(tiny.LETTERS) + " <eos>"] * 8})
    options = {"train_dataset": rows, "per_device_train_batch_size": 8, "max_steps": 20, "save_steps": 10}
    with pytest.raises(SystemExit):
        tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 14, faults.send(signal.SIGTERM))], **options).train()
    tiny.ours(tmp_path, accept_findings=["double_bos"], **options).train(resume_from_checkpoint=True)
    tips = [event for event in faults.events(tmp_path, "preflight_finding") if event["finding"] == "padding"]
    assert [event["level"] for event in tips] == ["info", "info"]
    assert caplog.text.count("[padding]") == 1
    assert faults.events(tmp_path, "setting_changed") == []
    assert verdict(tmp_path)["answer"] == "yes"

    path = tmp_path / "_robust/events.jsonl"  # The first release gave a resumed run's notes this level.
    path.write_text(re.sub(r'("preflight_finding", "level": )"info"', r'\1"debug"', path.read_text()))
    assert '"debug"' in path.read_text() and verdict(tmp_path)["answer"] == "yes"


def test_a_loss_of_unconfirmed_scale_makes_the_verdict_doubtful_until_it_is_accepted(tmp_path, verdict):
    class OwnBackward(RobustSFTTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model.train(), self._prepare_inputs(inputs))
            self.accelerator.backward(loss)
            return loss.detach()

    options = {"gradient_accumulation_steps": 2, "max_steps": 20, "save_steps": 20}
    tiny.build(OwnBackward, tmp_path, **options).train()
    assert (verdict(tmp_path)["answer"], verdict(tmp_path)["findings"]) == ("doubtful", ["backward_scale_unconfirmed"])
    assert faults.events(tmp_path, "loss_scaling")[0]["finding"] == "backward_scale_unconfirmed"
    relaunched = tiny.build(OwnBackward, tmp_path, accept_findings=["backward_scale_unconfirmed"], **options)
    relaunched.train(resume_from_checkpoint=True)
    assert verdict(tmp_path)["answer"] == "yes"


def test_each_run_of_one_trainer_gets_its_own_findings(tmp_path):
    trainer = tiny.ours(tmp_path, warmup_steps=50)
    for name in ("one", "two"):
        trainer.args.output_dir = str(tmp_path / name)
        trainer.optimizer = trainer.lr_scheduler = None
        trainer.train()
        assert "long_warm_up" in faults.findings(tmp_path / name)


def refused_on_one_rank(folder):
    def on_the_first_rank(trainer):
        return trainer.args.process_index == 0

    trainer = tiny.ours(folder, ddp_backend="gloo")
    trainer.add_preflight_check(on_the_first_rank)
    with pytest.raises(PreflightError, match="on_the_first_rank"):
        trainer.train()


def test_a_stop_that_one_rank_finds_stops_all_and_is_recorded(tmp_path):
    assert processes.run_ranks(refused_on_one_rank, tmp_path) == [0, 0]
    assert list(faults.findings(tmp_path)) == ["on_the_first_rank"]
