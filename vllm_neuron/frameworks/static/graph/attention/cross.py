"""Whisper's decoder, which attends to its encoder's vectors as well as to its own tokens.

The vectors' keys and values do not change while a sequence runs. So one graph computes them for all
layers and stores them by slot, and the other graphs only read them.
"""

from __future__ import annotations

from types import MethodType, SimpleNamespace
from typing import Any

from torch import Tensor

from vllm_neuron.frameworks.static.graph.attention.kv_cache import KVCache
from vllm_neuron.frameworks.static.graph.context import current
from vllm_neuron.towers.attention import by_head

KIND = "cross"  # That of the graph which stores them.


def patch(model: Any) -> None:
    """Other models than Whisper are unchanged."""
    if model.config.model_type == "whisper":
        model.forward = MethodType(_logits, model)
        for layer in model.model.decoder.layers:
            layer.encoder_attn.forward = MethodType(_attend, layer.encoder_attn)


def store(model: Any, cache: KVCache, encoder_states: Tensor, rows: Tensor) -> Tensor:
    """Takes [1, positions, width]. It returns a few of the values, as a graph needs an output."""
    for layer in (each for each in cache.layout.layers if each.cache.kind == "cross"):
        module = model.get_submodule(layer.cache.module)
        projections = module.k_proj, module.v_proj
        for projection, placement in zip(projections, layer.placements, strict=True):
            heads = _by_head(module, projection(encoder_states))
            cache.write_state(placement.buffer, rows.long(), heads)
    return heads[:, :, 0].float()


def _logits(model: Any, input_ids: Tensor, position_ids: Tensor, **_: Any) -> Any:
    """In transformers 4 the model takes no positions, and only its decoder does."""
    # A layer leaves its cross-attention out unless it is given some tensor.
    inputs = {"position_ids": position_ids, "encoder_hidden_states": input_ids}
    states = model.model.decoder(input_ids=input_ids, use_cache=False, **inputs)[0]
    return SimpleNamespace(logits=model.proj_out(states))


def _attend(module: Any, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
    context = current.get()
    assert context.inputs.encoder_rows is not None
    shape = module.num_heads, module.config.max_source_positions, module.head_dim
    key, value = context.cache.read_cross(context.next_layer(), shape, context.inputs.encoder_rows)
    query = _by_head(module, module.q_proj(hidden_states) * module.scaling)
    # The compiler has crashed on scores of four dimensions (NCC_INLA001), so heads become rows.
    scores = query.flatten(0, 1) @ key.flatten(0, 1).mT
    mixed = scores.float().softmax(-1).to(value.dtype) @ value.flatten(0, 1)
    return module.out_proj(mixed.view(query.shape).transpose(1, 2).flatten(2)), None


def _by_head(module: Any, states: Tensor) -> Tensor:
    """Returns [B, heads, positions, size]."""
    return by_head(states, module.num_heads).transpose(1, 2)
