import json

import datasets
import pytest

from robust_trainer import load_sft_dataset


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text, or a list of rows as JSON Lines."""

    def write(content, name="data.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load(write):
    return lambda content, name="data.jsonl", **options: list(load_sft_dataset(write(content, name), **options))


@pytest.fixture
def rejected(tmp_path):
    def rejected(folder=tmp_path):
        paths = sorted(folder.glob("_robust/rejected_*.jsonl"))
        return [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]

    return rejected
