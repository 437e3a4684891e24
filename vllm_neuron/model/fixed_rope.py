"""Gives rotary position embeddings (RoPE) fixed frequencies, which a static graph needs."""

from __future__ import annotations

import math
from typing import Any

import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vllm_neuron.model.rope import kind_of


def base_length(config: dict[str, Any], kind: str) -> int | None:
    """If the model has RoPE of this kind, returns the length at which its frequencies change."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if kind_of(rope) != kind:
        return None
    key = "original_max_position_embeddings"
    original = (config.get(key) or rope.get(key)) if kind == "longrope" else None
    length: int | None = original or config.get("max_position_embeddings")
    return length


def fix(model: Any, config: dict[str, Any], max_len: int) -> None:
    """Changes the model in place. ``config`` is its config.json.

    transformers switches to LongRoPE's long factors when a batch passes the base length, and then
    computes its cache again. Like vLLM, we use them at every position if any may lie past it.
    """
    base = base_length(config, "longrope")
    for module in model.modules():
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            if base and max_len > base:
                module.inv_freq, module.attention_scaling = ROPE_INIT_FUNCTIONS["longrope"](
                    module.config, module.inv_freq.device, seq_len=base + 1
                )
            module.rope_type = "default"
        elif type(module).__name__ == "DeepseekV2Attention":
            _scale_for_yarn(module)


def _scale_for_yarn(layer: Any) -> None:
    """transformers 4 leaves YaRN's ``mscale_all_dim`` out of DeepSeek-V2's softmax scale."""
    rope = layer.config.rope_scaling or {}
    if transformers.__version__.startswith("4.") and rope.get("factor", 1) > 1:
        magnitude = 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])
        layer.scaling = layer.qk_head_dim**-0.5 * magnitude**2
