"""Every Python block in the README and the manual runs, in order on each page, and every quoted message is real."""

import ast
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


def strings_of_the_package():
    """Its literals, with adjacent ones joined and f-strings split at their fields. Docstrings are left out."""
    for path in (ROOT / "robust_trainer").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                yield node.value


def test_troubleshooting_quotes_real_messages():
    terms = re.findall(r"^(\S.*)\n +\S", (ROOT / "docs/troubleshooting.rst").read_text(), re.MULTILINE)
    assert terms and all(re.fullmatch("``[^`]+``", term) for term in terms)
    strings = "\n".join(strings_of_the_package())
    assert [term for term in terms if term.strip("`") not in strings] == []
