"""The README's and the manual's Python blocks run, in order on each page, and their messages and findings are real."""

import ast
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

from robust_trainer.findings import FINDINGS
from tests import tiny

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^\.\. code-block:: python\n\n((?:(?: {3,}.*)?\n)+)", re.MULTILINE)
PAGES = [page for page in [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))] if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", script)  # Where a pickle of an example's config finds its class.
    names = vars(script)
    names.update(model=tiny.model(), tokenizer=tiny.tokenizer(), data=tiny.rows())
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


def described(row):
    return f"{row.meaning} *Cure:* {row.cure}" if row.cure else row.meaning


def test_the_table_of_findings_is_the_packages():
    (table,) = re.findall(r"^\.\. list-table::\n((?:(?: .*)?\n)+)", (ROOT / "docs/findings.rst").read_text(), re.M)
    rows = [[" ".join(cell.split()) for cell in row.split("\n     - ")] for row in table.split("\n   * - ")[1:]]
    expected = [[f"``{name}``", row.policy.value, row.guard, described(row)] for name, row in FINDINGS.items()]
    assert rows == [["Name", "Policy", "Guard", "Meaning"], *expected]
