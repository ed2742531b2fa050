import json
import sys
import time

import pytest

from robust_trainer.cli import main
from robust_trainer.record.secrets import masked, masked_command, masked_values
from tests import faults, tiny

SECRET = "s3cr3tV4lue"


@pytest.mark.parametrize(
    "text",
    [
        "https://me:@@@host.invalid/a",
        "s3://id:a/@@@bucket/a",
        "https://@@@host.invalid",
        "https://host.invalid/a?x=1&sig=@@&y=2",
        "https://host.invalid/a?X-Amz-Signature=@@",
        "for url: https://host.invalid/a?token=@@",
        "train --use_auth_token --wandb_key @@ --seed 1",
        "['train', '--db-password', '@@']",
        "logger.apiKey=@@",
        "[('api_key', '@@')]",
        "PGPASSWORD='a @@'",
        '{"a": {"client_secret": "a\\" @@"}}',
        '{\\"token\\": \\"@@\\"}',
        "{'api_keys': ['a', '@@']}",
        "Authorization: Basic @@",
        "X-Api-Key: @@",
        "sent Bearer @@",
        "Invalid token: @@",
        "hf_@@abcdefghij was refused",
        "-----BEGIN PRIVATE KEY-----\n@@\n" + "A" * 64 + "\n-----END PRIVATE KEY-----",
    ],
)
def test_a_secret_is_masked(text):
    once = masked(text.replace("@@", SECRET, 1))
    assert SECRET not in once and masked(once) == once


@pytest.mark.parametrize(
    "text",
    [
        "--eos_token <eos> --pad_token [PAD] --max_new_tokens 20 --tokenizer x --metric_key loss --token_file a",
        "--use_auth_token True --chars_per_token 3.6 ignore_keys=past_key_values pad_token_id=0",
        "sorted(rows, key=len), token=token) KeyError: 'labels' in hf_hub_download",
        "https://host.invalid:8080/a@main?page=2 hf://datasets/a/b@main ssh://git@host.invalid/a",
    ],
)
def test_harmless_text_stays(text):
    assert masked(text) == text
    assert not text.startswith("--") or masked_command(text.split()) == text.split()


def test_a_command_and_a_mapping_lose_whole_values():
    words = ["--password", "a b", "db.pass=c d", "--api_keys", "e", "f", "--seed", "1"]
    assert masked_command(words) == ["--password", "***", "db.pass=***", "--api_keys", "***", "***", "--seed", "1"]
    assert masked_values({"a": [{"token": "b", "step": 1}]}) == {"a": [{"token": "***", "step": 1}]}


@pytest.mark.parametrize("piece", ["a", "key=", "--token ", "://a:", "eyJ", "\\", " ", "password='", "--pw=", "pw=[--"])
def test_the_time_is_linear(piece):
    start = time.process_time()
    masked(piece * (200_000 // len(piece)))
    assert time.process_time() - start < 5


def test_no_secret_reaches_what_a_run_records(tmp_path, monkeypatch, capsys):
    secrets = ["from a flag", "from-a-url", "from-json", "from-the-environment"]
    flags = ["--wandb_key", secrets[0], f"https://me:{secrets[1]}@host.invalid", json.dumps({"pwd": secrets[2]})]
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", *flags])
    monkeypatch.setenv("STORE_PASSWORD", secrets[3])
    message = f"refused {', '.join(secrets)} at https://host.invalid/a?token={SECRET}"

    def fail(**_):
        raise OSError(message)

    with pytest.raises(OSError) as caught:
        tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 2, fail)]).train()
    assert str(caught.value) == message
    capsys.readouterr()
    assert (main(["status", str(tmp_path)]), main(["report", str(tmp_path)])) == (1, 0)
    files = ("_robust/status.json", "_robust/events.jsonl", "report.html")
    for text in [capsys.readouterr().out, *((tmp_path / name).read_text() for name in files)]:
        assert "refused ***" in text and not [secret for secret in [*secrets, SECRET] if secret in text]
