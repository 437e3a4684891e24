"""An 8-bit cache, whose keys and values are divided by their layer's scale and then rounded."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_neuron.machine.hardware import LARGEST_E4M3
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.layers import LayerCache
from vllm_neuron.model.miniature import layer_of
from vllm_neuron.model.weights import cache_scales


def scales(checkpoint: Checkpoint, caches: Sequence[LayerCache]) -> Tensor:
    """Returns [caches, 2] with the scales of the keys and of the values, or 1 if none is stored.

    A latent and its rotated key both take the keys' scale, as they do in vLLM.
    """
    stored = cache_scales.for_the_chip(checkpoint)

    def of(cache: LayerCache) -> list[float]:
        if cache.is_of_draft_head:
            return [1.0, 1.0]
        owner = cache if cache.shares_with is None else caches[cache.shares_with]
        sides = "kk" if cache.kind == "latent" else "kv"
        return [stored.get((layer_of(owner.module) or 0, side), 1.0) for side in sides]

    return torch.tensor(list(map(of, caches)), dtype=torch.float32)


def narrowed(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """A value beyond the format's range saturates. A plain cast would make it NaN or infinite."""
    largest = LARGEST_E4M3 if dtype == torch.float8_e4m3fn else torch.finfo(dtype).max
    return (values.float() / scale).clamp(-largest, largest).to(dtype)


def widened(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype) * scale.to(dtype)
