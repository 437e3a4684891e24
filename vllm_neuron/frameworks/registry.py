"""The table of all frameworks.

Other interpreters import this module too, so it must need neither torch nor NumPy.
"""

from __future__ import annotations

from typing import NamedTuple

# These names are the values of VLLM_NEURON_FRAMEWORK, and they are part of each build's key.
NXDI = "neuronx-distributed-inference"
TNX = "transformers-neuronx"
STATIC = "torch-neuronx"

NXD = "neuronx-distributed"
MAIN_SDK = "2.28"  # This is the last SDK whose NxDI supports Inf2 and Trn1.
_COMPILER = "torch-neuronx", "neuronx-cc", "libneuronxla"
_TRACER = "torch", "torch-xla", "transformers", NXD


class Entry(NamedTuple):
    """Where one framework's code is, and how its library is detected and installed."""

    folder: str  # Its package in frameworks/, whose framework.py defines FRAMEWORK.
    distribution: str  # AWS's library, as pip names it.
    # A file that only the real library has. PyPI has empty placeholders with the same names.
    marker_file: str
    sdk: str  # The SDK release to install it from. requirements/ has a constraints file for each.
    keyed_versions: tuple[str, ...]  # The distributions whose versions are part of a build's key.
    needs_transformers_4: bool
    # The modules and packages in its folder from which building starts. Their code, with all that
    # they import from this project, is part of a build's key.
    graph_code: tuple[str, ...]


# The frameworks are listed in order of preference, which the fallback chain follows too.
FRAMEWORKS = {
    NXDI: Entry(
        folder="nxdi",
        distribution=NXDI,
        marker_file="neuronx_distributed_inference/models/application_base.py",
        sdk=MAIN_SDK,
        keyed_versions=(NXDI, *_TRACER, *_COMPILER),
        needs_transformers_4=True,
        graph_code=("load", "models"),
    ),
    TNX: Entry(
        folder="tnx",
        distribution=TNX,
        marker_file="transformers_neuronx/decoder.py",
        sdk="2.25",
        keyed_versions=(TNX, *_COMPILER),
        needs_transformers_4=True,
        graph_code=("load",),
    ),
    STATIC: Entry(
        folder="static",
        distribution=NXD,
        marker_file="neuronx_distributed/trace/model_builder_v2.py",
        sdk=MAIN_SDK,
        keyed_versions=(*_TRACER, *_COMPILER),
        needs_transformers_4=False,
        graph_code=("graph", "runtime.compiled"),
    ),
}
