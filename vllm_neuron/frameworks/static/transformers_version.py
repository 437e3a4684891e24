"""Decides whether a model needs transformers 5, which AWS's SDK does not come with."""

from __future__ import annotations

import transformers

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.static.graph.layers import moe, moe_weights
from vllm_neuron.frameworks.static.graph.prepare import prepared_meta_model
from vllm_neuron.model.architecture import has_recurrent_layers
from vllm_neuron.model.config import with_classic_rope


def wants_newer(spec: GraphSpec) -> bool:
    """Whether to trace with the transformers 5 that is installed beside the SDK's own.

    A model that the SDK's own can run stays on it, so that its stored builds keep their keys.
    """
    if not installed.current().newer_transformers or transformers.__version__.startswith("4."):
        return False
    # A tower should be of the same release as the processor that prepares its images.
    return spec.takes_media or bool(_what_needs_5(spec))


def why_lacking(spec: GraphSpec) -> str | None:
    """Says what is missing if the model needs transformers 5 and cannot have it."""
    if not (cause := _what_needs_5(spec)):
        return None
    if installed.current().newer_transformers and not transformers.__version__.startswith("4."):
        return None
    return f"it needs transformers 5 for {cause}; use vLLM 0.35, as install.sh sets it up"


def _what_needs_5(spec: GraphSpec) -> str | None:
    survey, config = installed.current(), spec.model.config
    is_4_here = transformers.__version__.startswith("4.")
    if not is_4_here and (survey.release("transformers") or (5, 0)) >= (5, 0):
        return None
    model, model_type = prepared_meta_model(spec), config["model_type"]
    has_own_code = spec.model.trust_remote_code and "auto_map" in config
    if model_type not in survey.model_types and not (is_4_here or has_own_code):
        return f"the model type {model_type}"
    if spec.task.generates and has_recurrent_layers(model):
        return "its recurrent layers"
    if model_type == "granitemoehybrid" and not spec.cpu:  # Under 4 it branches on its position.
        return "its masks"
    has_experts = moe_weights.unknown_experts(model) or any(map(moe.is_stacked, model.modules()))
    if has_experts and not spec.cpu and model_type not in moe_weights.TYPES_UNDER_TRANSFORMERS_4:
        return "its experts"
    try:
        with_classic_rope(config)
    except UnsupportedError:
        return "its RoPE settings"
    return None
