"""``robust-trainer check`` is a dry run with a plan."""

import json

import pytest

from robust_trainer.cli import main
from tests import tiny

pytestmark = pytest.mark.versioned


def test_the_plan_is_that_of_the_real_run_and_nothing_is_left(tmp_path, capsys):
    tiny.published(tmp_path / "base", tiny.model(hidden_size=256))
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in tiny.texts()))
    options = f"""--model_name_or_path {tmp_path}/base --dataset_name {tmp_path}/rows.jsonl --output_dir {tmp_path}/run
        --use_cpu --bf16 false --num_train_epochs 2 --per_device_train_batch_size 4 --save_steps 4 --report_to none
        --optim adamw_torch --max_length 64""".split()
    assert main(["check", *options, "--json"]) == 0
    checked = json.loads(capsys.readouterr().out)
    assert not list(tmp_path.glob("run/*"))
    plan = checked["plan"]
    assert (plan["steps"], plan["longest_row"], checked["warnings"]) == (12, 13, 0)
    assert plan["tokens"] == 2 * sum(len(text.split()) for text in tiny.texts())
    assert plan["seconds"] > 0 and plan["memory_bytes"] > 1e8

    assert main(["sft", *options]) == 0
    written = sum(path.stat().st_size for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert plan["disk_bytes"] == pytest.approx(written, rel=0.1)

    assert main(["check", *options]) == 0
    fewer_rows = (tmp_path / "rows.jsonl").read_text().splitlines(keepends=True)[:20]
    (tmp_path / "rows.jsonl").write_text("".join(fewer_rows))
    assert main(["check", *options]) == main(["sft", *options]) == 1
