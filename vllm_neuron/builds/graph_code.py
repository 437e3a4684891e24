"""Digests the code that makes a framework's graphs, so that a change to it changes their keys.

The source is read with regular expressions. Python's own syntax trees and tokens differ between
its releases, which would give each release other keys, and they take ten times as long.
"""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from vllm_neuron.frameworks.registry import FRAMEWORKS

_PACKAGE = Path(__file__).parent.parent
# Strings are matched too, so that a # inside one is not taken for a comment.
_STRING_OR_COMMENT = re.compile(
    "|".join(rf"{quote}(?:\\.|[^\\])*?{quote}" for quote in ('"""', "'''", '"', "'")) + r"|#[^\n]*",
    re.DOTALL,
)
# A docstring stands alone on its lines, at the start of a file or after a line that ends in ":".
_DOCSTRING = re.compile(r'(?:\A|(?<=:\n))\s*"""(?:(?!""").)*"""$', re.DOTALL | re.MULTILINE)
_IMPORT = re.compile(
    r"^ *(?:from vllm_neuron([\w.]*) import (\([^)]*|.*)|import vllm_neuron([\w.]*))", re.MULTILINE
)


@functools.cache
def digest(framework: str, package: Path = _PACKAGE) -> str:
    return hashlib.sha256(repr(sorted(code(framework, package).items())).encode()).hexdigest()[:12]


def code(framework: str, package: Path = _PACKAGE) -> dict[str, bytes]:
    """Returns the code of each file that building may run, by the file's path in the package."""
    entry = FRAMEWORKS[framework]
    waiting: list[Path] = []
    for name in entry.graph_code:
        root = package.joinpath("frameworks", entry.folder, *name.split("."))
        waiting += root.rglob("*.py") if root.is_dir() else [root.with_suffix(".py")]
    found: dict[str, bytes] = {}
    while waiting:
        file = waiting.pop()
        if (name := file.relative_to(package).as_posix()) not in found:
            text = without_prose(file.read_text(encoding="utf-8"))
            found[name] = text.encode()
            waiting += _imported(text, package)
    return found


def without_prose(source: str) -> str:
    """Returns the source without its comments, docstrings and blank lines."""
    bare = _STRING_OR_COMMENT.sub(lambda match: "" if match[0][0] == "#" else match[0], source)
    bare = _DOCSTRING.sub("", "\n".join(line.rstrip() for line in bare.split("\n")))
    return "\n".join(filter(None, bare.split("\n")))


def _imported(text: str, package: Path) -> Iterator[Path]:
    """Yields the files of this package that the code imports, inside its functions too."""
    for source, names, whole in _IMPORT.findall(text):
        module = package.joinpath(*(source or whole).split("."))
        for name in re.findall(r"\w+", re.sub(r" as \w+", "", names)) or [""]:
            # An imported name is either a module itself, or is defined in the module before it.
            files = [
                file
                for path in (module / name, module)
                if path != package  # Its __init__.py only registers the plugin with vLLM.
                for file in (path.with_suffix(".py"), path / "__init__.py")
            ]
            # The comparison keeps out a class's name on a file system that ignores case.
            yield from [f for f in files if f.is_file() and f.stem == f.stem.lower()][:1]
