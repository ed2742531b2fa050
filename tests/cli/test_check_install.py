"""The comparison by which CI shows that installing the package leaves a stack as it was."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / ".ci/check_install.py"
REQUIREMENTS = {
    "robust_trainer": ["Declared.One[fast]>=3", "plotter; extra == 'plot'"],
    "declared_one": ["indirect", "speedup; extra == 'fast'"],
    "indirect": ["declared-one"],
    "speedup": [],
}


@pytest.mark.parametrize(
    ("after", "complaint"),
    [
        ("torch==2.0 robust_trainer==1", ""),
        ("torch==2.0 robust-trainer==1 declared_one==3 indirect==1 speedup==1", ""),
        ("torch==2.1 robust_trainer==1", "The install changed torch from 2.0 to 2.1."),
        ("robust_trainer==1", "The install removed torch 2.0."),
        ("torch==2.0 robust_trainer==1 plotter==1", "The install added plotter, which robust_trainer doesn't need."),
    ],
)
def test_only_what_the_package_needs_may_be_added(tmp_path, after, complaint):
    for name, requirements in REQUIREMENTS.items():
        (tmp_path / f"{name}-1.dist-info").mkdir()
        lines = [f"Name: {name}", "Version: 1", *(f"Requires-Dist: {line}" for line in requirements)]
        (tmp_path / f"{name}-1.dist-info/METADATA").write_text("\n".join(lines))
    (tmp_path / "before").write_text("torch==2.0\n")
    (tmp_path / "after").write_text(after.replace(" ", "\n"))
    command = [sys.executable, SCRIPT, tmp_path / "before", tmp_path / "after"]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (1 if complaint else 0, complaint)
