"""How to find and start the Neuron SDK's interpreter, and to set this one's variables."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from vllm_neuron.errors import UnsupportedError

VARIABLE = "VLLM_NEURON_PYTHON"
# install.sh puts the SDK's environment here, or a link to it.
SDK_FOLDER = os.path.join(sys.prefix, "neuron-sdk")
# The folder, in the SDK's environment, that install.sh puts transformers 5 in. NxDI needs
# transformers 4, so that stays the environment's own.
NEWER_TRANSFORMERS = "transformers-5"
_BOOTSTRAP = Path(__file__).parents[1] / "_bootstrap.py"
_OF_THIS_INTERPRETER = (VARIABLE, "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")


def is_cpu_mode() -> bool:
    """Never raises, since vLLM asks while it looks for plugins. A start refuses a bad value."""
    return os.environ.get("VLLM_NEURON_CPU_MODE", "").strip().lower() not in ("", "0", "false")


def chosen() -> str | None:
    """Returns the absolute path of the interpreter, or None if this process runs the framework.

    It is the one that the variable names, or else the one that install.sh has set up. A link to it
    is not resolved, because a virtual environment's python is such a link.
    """
    if not (text := os.environ.get(VARIABLE, "").strip()):
        return _installed()
    if not (program := shutil.which(os.path.expanduser(text))):
        raise UnsupportedError(
            f"{VARIABLE} is {text}, which is not a program. Give the python of the environment "
            "that has the Neuron SDK, as in /opt/neuron/bin/python."
        )
    return os.path.abspath(program)


def _installed() -> str | None:
    if is_cpu_mode() or not os.path.lexists(SDK_FOLDER):
        return None
    python = os.path.join(os.path.realpath(SDK_FOLDER), "bin", "python")
    if not shutil.which(python):
        raise UnsupportedError(
            f"The Neuron SDK was installed with {python}, which is no longer a program. "
            f"Run install.sh again, or name the SDK's python in {VARIABLE}."
        )
    return python


def command(python: str, module: str, *arguments: object) -> list[str]:
    """Returns the command line that runs the ``main`` of one of our modules under ``python``."""
    return [python, "-I", "-u", str(_BOOTSTRAP), module, *map(str, arguments)]


def environment(python: str, newer_transformers: bool = False) -> dict[str, str]:
    """Returns the environment variables to start ``python`` with.

    Its own folder comes first on PATH, so that it finds its own neuronx-cc. Whatever points to the
    current interpreter's packages is removed.
    """
    values = {name: value for name, value in os.environ.items() if name not in _OF_THIS_INTERPRETER}
    values["PATH"] = os.pathsep.join([os.path.dirname(python), values.get("PATH", os.defpath)])
    values["_VLLM_NEURON_FIRST_ON_PATH"] = NEWER_TRANSFORMERS if newer_transformers else ""
    # Packages such as OpenCV add their own folders to this path when they are imported.
    if libraries := values.get("LD_LIBRARY_PATH"):
        site_packages = tuple(each for each in sys.path if each.endswith("-packages"))
        kept = (each for each in libraries.split(os.pathsep) if not each.startswith(site_packages))
        values["LD_LIBRARY_PATH"] = os.pathsep.join(kept)
    return values


@contextmanager
def temporary_variables(values: Mapping[str, str], *others: str) -> Iterator[None]:
    """Sets variables until the block ends, and then restores them and the ``others``.

    ``mock.patch.dict`` would also undo what a library sets in the block and reads later.
    """
    before = {name: os.environ.get(name) for name in (*values, *others)}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in before:
            os.environ.pop(name, None)
        os.environ.update({name: value for name, value in before.items() if value is not None})
