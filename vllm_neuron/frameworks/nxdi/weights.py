"""Hands a checkpoint's tensors to NxDI."""

from __future__ import annotations

from typing import Any

import torch

from vllm_neuron.device.spec import Spec
from vllm_neuron.device.weights import Weights
from vllm_neuron.frameworks.nxdi import kv_heads
from vllm_neuron.frameworks.nxdi.config import model_class


def private_class(spec: Spec) -> Any:
    """A subclass for this load alone, since NxDI keeps the state of a fused load on the class."""
    base = model_class(spec.model.config["model_type"])

    def convert(weights: dict[str, Any], config: Any) -> Any:
        is_draft = spec.is_fused and not config.fused_spec_config
        own = spec.for_draft() if is_draft else spec
        if config.neuron_config.is_eagle_draft:
            _complete_eagle(weights, Weights(spec.model.path))
        if kv_heads.needs_copies(own):
            kv_heads.copy_heads(weights, own)
        return base.convert_hf_to_neuron_state_dict(weights, config)

    return type(base.__name__, (base,), {"convert_hf_to_neuron_state_dict": staticmethod(convert)})


def _complete_eagle(weights: dict[str, Any], target: Weights) -> None:
    """Published EAGLE drafts leave out what they share with their target."""
    embedding = "model.embed_tokens.weight"
    head = "lm_head.weight" if "lm_head.weight" in target else embedding
    for own, shared in ("embed_tokens.weight", embedding), ("lm_head.weight", head):
        if own not in weights:
            weights[own] = target[shared]
    weights.setdefault("fc.bias", torch.zeros_like(weights["fc.weight"][:, 0]))
