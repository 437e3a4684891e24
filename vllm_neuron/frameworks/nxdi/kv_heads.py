"""Lets NxDI pad the heads of a model with grouped-query attention.

When the ranks can neither split nor evenly replicate the key/value heads, NxDI gives each query
head its own copy. If NxDI must then pad the heads too, as for 9 heads on 2 cores, it pads to the
wrong size and cannot load the model. So we make the copies here, and NxDI sees a plain multi-head
model, which it pads correctly.
"""

from __future__ import annotations

import re
from typing import Any

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError

_KEY_OR_VALUE = re.compile(r"\.[kv]_proj\.(weight|bias|scale)$")


def needs_copies(spec: GraphSpec) -> bool:
    """Whether NxDI would have to both copy this model's key/value heads and pad its heads."""
    heads = spec.model.config.get("num_attention_heads", 0)
    kv_heads = spec.model.config.get("num_key_value_heads") or heads
    return bool(kv_heads < heads and heads % spec.tp and spec.tp % kv_heads)


def copy_heads(weights: dict[str, Any], spec: GraphSpec) -> None:
    """Changes ``weights`` in place, so that each query head has its own key and value head."""
    config = spec.model.config
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    names = [name for name in weights if _KEY_OR_VALUE.search(name)]
    if not names:
        raise UnsupportedError(
            f"NxDI cannot pad this model's {heads} heads for a tensor_parallel_size of {spec.tp}, "
            f"since its checkpoint has no separate k_proj and v_proj. Choose a divisor of {heads}."
        )
    for name in names:
        if weights[name].numel() > 1:
            by_head = weights[name].unflatten(0, (kv_heads, -1))
            weights[name] = by_head.repeat_interleave(heads // kv_heads, 0).flatten(0, 1)
