"""A change to code that shapes a graph changes its key, and a change to anything else does not."""

import ast
import shutil
from pathlib import Path

import pytest

import vllm_neuron
from vllm_neuron.builds import graph_code
from vllm_neuron.frameworks.registry import FRAMEWORKS, NXDI, STATIC, TNX

PACKAGE = Path(vllm_neuron.__file__).parent
SOURCE = '''"""A module."""

import os  # A comment with a " in it.
NAMES = frozenset(
    """
    a # b
    """.split()
)


def f(
    x,
) -> str:  # Another.
    """It's a docstring:

    of several lines.
    """
    return "#" + '"' + "\\"#"
'''
CODE = '''import os
NAMES = frozenset(
    """
    a # b
    """.split()
)
def f(
    x,
) -> str:
    return "#" + '"' + "\\"#"'''


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code") / "vllm_neuron"
    return shutil.copytree(PACKAGE, folder, ignore=shutil.ignore_patterns("__pycache__"))


def test_only_prose_is_dropped():
    assert graph_code.without_prose(SOURCE) == CODE


@pytest.mark.parametrize(
    ("file", "addition", "changed"),
    [
        ("frameworks/static/graph/ops.py", "X = 1", {STATIC}),
        ("frameworks/static/graph/ops.py", "# A comment.", set()),
        ("frameworks/static/graph/new.py", "X = 1", {STATIC}),
        ("towers/pixtral.py", "X = 1", {STATIC}),
        ("frameworks/static/runtime/compiled.py", "X = 1", {STATIC}),
        ("frameworks/nxdi/models/gemma3.py", "X = 1", {NXDI}),
        ("frameworks/tnx/graph_patches.py", "X = 1", {TNX}),
        ("frameworks/compiler/cc_flags.py", "X = 1", {NXDI, TNX, STATIC}),
        ("model/config.py", "X = 1", {NXDI, TNX, STATIC}),
        ("sampling/ranking.py", "X = 1", {NXDI, STATIC}),
        ("core/stepper.py", "X = 1", set()),
        ("settings/cache.py", "X = 1", set()),
        ("__init__.py", "X = 1", set()),
    ],
)
def test_which_graphs_a_change_outdates(copy, file, addition, changed):
    before = (copy / file).read_text() if (copy / file).exists() else None
    (copy / file).write_text(f"{before or ''}\n{addition}\n")
    digests = {name: graph_code.digest.__wrapped__(name, copy) for name in FRAMEWORKS}
    (copy / file).unlink() if before is None else (copy / file).write_text(before)
    assert {name for name in FRAMEWORKS if digests[name] != graph_code.digest(name)} == changed


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_pythons_own_parser_finds_no_other_code_and_no_other_import(framework):
    files = graph_code.code(framework)
    for name, code in files.items():
        tree = ast.parse((PACKAGE / name).read_text())
        nodes = list(ast.walk(tree))
        docstrings = [each.value for each in nodes if isinstance(each, ast.Expr)]
        for node in nodes:
            if isinstance(node, ast.Name):
                assert node.id.encode() in code, name
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                words = [] if node in docstrings else node.value.split()
                assert all(word.encode() in code for word in words if word.isidentifier()), name
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import, which is not followed."
                package, _, path = node.module.replace(".", "/").partition("/")
                for each in node.names if package == "vllm_neuron" else ():
                    modules = f"{path}.py", f"{path}/{each.name}.py".lstrip("/")
                    assert all(one in files for one in modules if (PACKAGE / one).is_file()), name
