"""How to start the interpreter that VLLM_NEURON_PYTHON names."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from vllm_neuron.errors import UnsupportedError

VARIABLE = "VLLM_NEURON_PYTHON"
_BOOTSTRAP = Path(__file__).parents[1] / "_bootstrap.py"
_OF_THIS_INTERPRETER = (VARIABLE, "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")


def chosen() -> str | None:
    """Its absolute path. Links are kept, since a virtual environment's python is one."""
    if not (text := os.environ.get(VARIABLE, "").strip()):
        return None
    if not (found := shutil.which(os.path.expanduser(text))):
        raise UnsupportedError(
            f"{VARIABLE} is {text}, which is not a program. Give the python of the environment "
            "that has the Neuron SDK, as in /opt/neuron/bin/python."
        )
    return os.path.abspath(found)


def command(python: str, module: str, *arguments: object) -> list[str]:
    return [python, "-I", "-u", str(_BOOTSTRAP), module, *map(str, arguments)]


def environment(python: str) -> dict[str, str]:
    """With its own neuronx-cc first on the path, and with nothing of this interpreter's."""
    values = {name: value for name, value in os.environ.items() if name not in _OF_THIS_INTERPRETER}
    values["PATH"] = os.pathsep.join([os.path.dirname(python), values.get("PATH", os.defpath)])
    if libraries := values.get("LD_LIBRARY_PATH"):  # OpenCV, for one, adds its own at import.
        ours = tuple(each for each in sys.path if each.endswith("-packages"))
        kept = (each for each in libraries.split(os.pathsep) if not each.startswith(ours))
        values["LD_LIBRARY_PATH"] = os.pathsep.join(kept)
    return values
