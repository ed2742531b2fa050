"""The rules of plain code that a linter can't hold, checked on the package's syntax trees."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import robust_trainer

PACKAGE = Path(robust_trainer.__file__).parent
# A docstring that opens like this is an aside on something that it never introduced.
ASIDE = re.compile(r"(It|Its|They|Their|These|Those|Here|There|Inside|Outside|Also|Only|So|But|And|None|Each is)\b")
FIELD_FIRST = re.compile(r"``\w+`` (is|are|has|have|says|counts)\b")


def shares_a_line(node):
    """``a, b = x, y`` and ``a = b = x``. Unpacking one value is one assignment."""
    if not isinstance(node, ast.Assign):
        return False
    return len(node.targets) > 1 or (isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple))


def nests_conditionals(node):
    return isinstance(node, ast.IfExp) and sum(isinstance(inner, ast.IfExp) for inner in ast.walk(node)) > 1


def hides_a_branch_in_a_loop(node):
    return isinstance(node, ast.For | ast.comprehension) and isinstance(node.iter, ast.IfExp)


def opens_badly(node):
    """A module or class must open with one whole sentence that introduces it."""
    if not isinstance(node, ast.Module | ast.ClassDef):
        return False
    opening = (ast.get_docstring(node) or "").partition("\n\n")[0]
    is_sentence = len(opening.split()) >= 3 and opening.endswith(".")
    return not is_sentence or bool(ASIDE.match(opening) or FIELD_FIRST.match(opening))


RULES = {
    shares_a_line: ["a, b = 1, 2", "a = b = 1"],
    nests_conditionals: ["a if b else c if d else e", "f(a if b else c) if d else e"],
    hides_a_branch_in_a_loop: ["for a in b if c else (): pass", "[a for a in (b if c else ())]"],
    opens_badly: ["class A: pass", 'class A: "Its buffers are made late."', 'class A: "``size`` is in bytes."'],
}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_a_rule_finds_its_examples(rule):
    for example in RULES[rule]:
        assert any(map(rule, ast.walk(ast.parse(example).body[0]))), example


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_the_package_keeps_the_rule(rule):
    breaches = []
    for path in sorted(PACKAGE.rglob("*.py")):
        for node in filter(rule, ast.walk(ast.parse(path.read_text(encoding="utf-8")))):
            line = getattr(getattr(node, "iter", node), "lineno", 1)
            breaches.append(f"{path.relative_to(PACKAGE)}:{line}")
    assert not breaches, "\n".join(breaches)


def imported_files(path):
    """The package's files that this one imports, at the top, in a function, or only for their types."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            home = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                inner = home / alias.name
                places = [
                    inner.with_suffix(".py"),
                    inner / "__init__.py",
                    home.with_suffix(".py"),
                    home / "__init__.py",
                ]
                yield next(place for place in places if place.is_file())


def test_only_the_session_and_the_base_of_the_guards_import_each_other():
    imports = {path: set(imported_files(path)) for path in PACKAGE.rglob("*.py")}
    imports[PACKAGE / "session.py"].remove(PACKAGE / "guards/base.py")
    graphlib.TopologicalSorter(imports).prepare()  # Raises for a circle.
