"""Every Python block in the README and the manual runs, in order on each page."""

import re
import textwrap
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^\.\. code-block:: python\n\n((?:(?: {3,}.*)?\n)+)", re.MULTILINE)
PAGES = [page for page in [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))] if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example", "model": tiny.model(), "tokenizer": tiny.tokenizer(), "data": tiny.rows()}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(textwrap.dedent(block), page.name, "exec"), names)
