"""The frameworks, with one folder for each Neuron library.

No other part of the package imports a Neuron library, and nothing here imports vLLM.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from vllm_neuron.frameworks.registry import FRAMEWORKS

if TYPE_CHECKING:
    from vllm_neuron.device.spec import GraphSpec
    from vllm_neuron.frameworks.protocol import Description, Framework


def get(name: str) -> Framework:
    """Returns the framework with this name. This works even if its library is not installed."""
    module = importlib.import_module(f"{__name__}.{FRAMEWORKS[name].folder}.framework")
    framework: Framework = module.FRAMEWORK
    return framework


def describe(spec: GraphSpec) -> Description:
    return get(spec.framework).describe(spec)


def returns_logits(spec: GraphSpec) -> bool:
    """Whether the target's graphs can give the host their logits, as many request options need."""
    return spec.adopted.has_logits if spec.adopted else describe(spec.target).returns_logits
