"""Llama 4's attention, in a form that a static graph can run.

In transformers, its layers without RoPE scale their queries by a position that they count from the
cache's length, which is one number for the whole batch. Its other layers rotate with complex
numbers, which torch-xla cannot lower.
"""

from __future__ import annotations

from types import MethodType
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.frameworks.static.graph.attention.hugging_face import attend
from vllm_neuron.frameworks.static.graph.context import current


def patch(model: Any) -> None:
    """Replaces the forward methods of Llama 4's attention and RoPE. Other models are unchanged."""
    forwards: dict[str, Any] = {
        "Llama4TextRotaryEmbedding": _cosines_and_sines,
        "Llama4TextAttention": _attention,
    }
    for module in model.modules():
        if forward := forwards.get(type(module).__name__):
            module.forward = MethodType(forward, module)


def _cosines_and_sines(rotary: Any, _: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns RoPE's cosines and sines, each as [batch, tokens, 1, half the head size]."""
    angles = position_ids[:, :, None, None].float() * rotary.inv_freq.float()
    return angles.cos() * rotary.attention_scaling, angles.sin() * rotary.attention_scaling


def _rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Llama 4 pairs neighbouring values, where other models pair the two halves of a head."""
    even, odd = states.float().reshape(*states.shape[:-1], -1, 2).unbind(-1)
    rotated = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
    return rotated.flatten(-2).to(states.dtype)


def _attention(
    layer: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
) -> tuple[Tensor, None]:
    batch, width = hidden_states.shape[:2]
    query, key, value = (
        projection(hidden_states).view(batch, width, -1, layer.head_dim)
        for projection in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    if layer.use_rope:
        query, key = _rotate(query, *position_embeddings), _rotate(key, *position_embeddings)
    if hasattr(layer, "qk_norm"):
        query, key = layer.qk_norm(query), layer.qk_norm(key)
    if layer.attn_temperature_tuning and not layer.use_rope:
        # The further half keeps a whole quotient from being rounded down on the chip.
        steps = torch.floor((current.get().inputs.positions.float() + 1.5) / layer.floor_scale)
        scales = torch.log1p(steps) * layer.attn_scale + 1
        query = (query * scales[:, :, None, None]).to(query.dtype)
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    mixed = attend(layer, query, key, value, None, layer.scaling)[0]
    return layer.o_proj(mixed.reshape(batch, width, -1)), None
