"""One folder for each Neuron library. Nothing else imports one, and nothing here imports vLLM."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from vllm_neuron.frameworks.table import FRAMEWORKS

if TYPE_CHECKING:
    from vllm_neuron.device.spec import Spec
    from vllm_neuron.frameworks.protocol import Description, Framework


def get(name: str) -> Framework:
    """The framework of this name. Getting it needs no Neuron package."""
    module = importlib.import_module(f"{__name__}.{FRAMEWORKS[name].folder}.framework")
    framework: Framework = module.FRAMEWORK
    return framework


def describe(spec: Spec) -> Description:
    return get(spec.framework).describe(spec)


def returns_logits(spec: Spec) -> bool:
    """Whether the target's graphs can give the host their logits, as many request options need."""
    return spec.adopted.has_logits if spec.adopted else describe(spec.target).returns_logits
