"""Which frameworks this interpreter has, found without importing them."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import importlib.util
from pathlib import Path

from vllm_neuron.device.spec import NXDI, STATIC, TNX

INDEX = "https://pip.repos.neuron.amazonaws.com"
EXTRAS = {NXDI: "nxdi", TNX: "tnx", STATIC: "torch-neuronx"}

# A file that the real package has. The placeholders on PyPI have only the name.
_LANDMARKS = {
    NXDI: "neuronx_distributed_inference/models/application_base.py",
    TNX: "transformers_neuronx/decoder.py",
    STATIC: "neuronx_distributed/trace/model_builder.py",
}


def package_folder(package: str) -> Path | None:
    found = importlib.util.find_spec(package)
    if found and not found.submodule_search_locations:  # An import hook answered first.
        found = importlib.machinery.PathFinder.find_spec(package)
    locations = found.submodule_search_locations if found else None
    return Path(next(iter(locations))) if locations else None


def is_installed(framework: str) -> bool:
    package, _, landmark = _LANDMARKS[framework].partition("/")
    folder = package_folder(package)
    return folder is not None and (folder / landmark).is_file()


def version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def torch_conflict() -> str | None:
    """torch-neuronx is built for one torch release, and its version starts with that one's."""
    built_for, torch = version("torch-neuronx"), version("torch")
    if not built_for or not torch or built_for.count(".") < 3:
        return None
    if built_for.split(".")[:2] == torch.split(".")[:2]:
        return None
    return f"torch-neuronx {built_for} was built for another torch than the installed {torch}."
