"""Latent attention, as in DeepSeek, with only the latent in the cache.

All heads' keys and values are a linear function of one latent for each token. The model's own code
still makes the queries and the latent, but hands the latent to our attention without expanding it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Mix = Callable[[Tensor, Tensor, Tensor], Tensor]

_PARTS = {"kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"}
_QUERY_PARTS = {"q_proj", "q_a_proj", "q_a_layernorm", "q_b_proj"}
# From this many new tokens on, expanding the cache takes less work than widening every query.
_SHORTEST_EXPANDED = 128


def is_latent(layer: Any) -> bool:
    """Only transformers 5 expands the latent in a method that we can replace."""
    return hasattr(layer, "expand_kv") and set(layer._modules) - _QUERY_PARTS == _PARTS


def patch(model: Any) -> None:
    for layer in filter(is_latent, model.modules()):
        layer.expand_kv = lambda latent, rotated: (latent, rotated)
        layer.caches_latent = True


def attend(layer: Any, query: Tensor, latent: Tensor, rotated: Tensor, mix: Mix) -> Tensor:
    """Attends to the cached ``latent`` and ``rotated`` keys, both [B, 1, L, size].

    ``mix`` is plain attention. It takes and returns tensors of [B, heads, positions, size].
    """
    heads, plain = query.shape[1], layer.qk_nope_head_dim
    # An adapter changes the expansion for each row, so it cannot be folded into the queries.
    if query.shape[2] >= _SHORTEST_EXPANDED or hasattr(layer.kv_b_proj, "lora_down"):
        expanded = layer.kv_b_proj(latent[:, 0]).unflatten(2, (heads, -1)).transpose(1, 2)
        keys = torch.cat([expanded[..., :plain], rotated.expand(-1, heads, -1, -1)], 3)
        return mix(query, keys, expanded[..., plain:])
    return attend_folded(layer, query, latent, rotated, mix)


def attend_folded(layer: Any, query: Tensor, latent: Tensor, rotated: Tensor, mix: Mix) -> Tensor:
    """Folds the expansion into the queries and the results, so that the latent serves as it is."""
    heads, plain = query.shape[1], layer.qk_nope_head_dim
    expansion = layer.kv_b_proj.weight.unflatten(0, (heads, -1))
    folded = torch.einsum("bhtd,hdc->bhtc", query[..., :plain], expansion[:, :plain])
    query = torch.cat([folded, query[..., plain:]], 3)
    mixed = mix(query, torch.cat([latent, rotated], 3), latent)
    return torch.einsum("bhtc,hdc->bhtd", mixed, expansion[:, plain:])
