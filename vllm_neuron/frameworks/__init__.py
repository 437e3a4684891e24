"""The frameworks, with one folder for each Neuron library.

No other part of the package imports a Neuron library, and nothing here imports vLLM.
"""

from __future__ import annotations

import importlib
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_neuron.frameworks.registry import FRAMEWORKS

if TYPE_CHECKING:
    from vllm_neuron.device.spec import Spec
    from vllm_neuron.frameworks.protocol import Description, Framework


def get(name: str) -> Framework:
    """Returns the framework with this name. This works even if its library is not installed."""
    module = importlib.import_module(f"{__name__}.{FRAMEWORKS[name].folder}.framework")
    framework: Framework = module.FRAMEWORK
    return framework


def describe(spec: Spec) -> Description:
    """Returns what the Spec's framework can do for its target."""
    return get(spec.framework).describe(spec.target)


def returns_logits(spec: Spec) -> bool:
    """Whether the target's graphs can give the host their logits, as many request options need."""
    return spec.adopted.has_logits if spec.adopted else describe(spec).returns_logits


def with_own_settings(spec: Spec) -> Spec:
    """Returns the Spec with what its framework derives from vLLM's flags and from the models."""
    derive = get(spec.framework).with_own_settings
    spec = spec.adjusted(derive)
    # One process loads all parts, so it needs the newer transformers if the draft model does.
    if spec.has_draft_model and derive(spec.for_draft()).newer_transformers:
        return replace(spec, newer_transformers=True)
    return spec
