"""``make gpu`` goes on after a failure, and writes one file that is fit to send."""

import json
import platform

import pytest
import torch

from benchmarks import gpu

TOKEN = "hf_" + "aB3" * 12
TESTS = f"""
import platform, sys, pytest

def test_good(): pass

def test_left_out(): pytest.skip("needs 2 GPUs")

def test_bad(tmp_path):
    print("{TOKEN} was refused on", platform.node(), "for /data/Jo Doe/rows.jsonl", file=sys.stderr)
    raise ValueError(tmp_path / "weights")
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so(capsys):
    assert gpu.main([]) == 2
    assert "sees no GPU" in capsys.readouterr().err


def test_one_file_of_results(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "figures.py").write_text("print('noise', 'guards, ours: time 1.01x', sep='\\n')")
    parts = {"tests": ["pytest", "-p", "no:cacheprovider", str(tmp_path / "test_some.py")], "guards": ["figures"]}
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpu, "PARTS", parts)
    monkeypatch.setattr(gpu, "RESULTS", tmp_path / "results.json")
    monkeypatch.setattr(gpu, "obstacle", lambda machine: None)
    assert gpu.main([]) == 1
    assert gpu.main(["guards"]) == 0
    text = gpu.RESULTS.read_text()
    results = json.loads(text)
    assert results["machine"]["packages"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert results["parts"]["guards"]["figures"] == ["guards, ours: time 1.01x"]
    tests = results["parts"]["tests"]["tests"]
    assert (tests["test_good"], tests["test_left_out"]) == ("passed", "skipped: needs 2 GPUs")
    assert tests["test_bad"][0] == "failed" and "was refused on HOST for .../rows.jsonl" in text
    for private in (TOKEN, "Jo Doe", "pytest-of-", f" {platform.node()} ", str(gpu.ROOT)):
        assert private not in text
