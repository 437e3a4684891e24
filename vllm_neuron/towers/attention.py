"""Attention within a tower, which has no cache. Its tensors are [tokens, heads, size]."""

from __future__ import annotations

import torch
from torch import Tensor

_QUERIES_AT_ONCE = 1024  # This bounds the memory of the attention scores.


def by_head(states: Tensor, heads: int) -> Tensor:
    return states.reshape(*states.shape[:-1], heads, -1)


def rope_frequencies(base: float, size: int, beside: Tensor) -> Tensor:
    frequencies: Tensor = base ** -(torch.arange(0, size, 2, device=beside.device).float() / size)
    return frequencies


def rotated(states: Tensor, angles: Tensor) -> Tensor:
    """Applies RoPE to the two halves of each head. ``angles`` are [tokens, half of the size]."""
    (first, second), angles = states.float().chunk(2, -1), angles[:, None]
    cos, sin = angles.cos(), angles.sin()
    turned = first * cos - second * sin, second * cos + first * sin
    return torch.cat(turned, -1).to(states.dtype)


def attended(
    query: Tensor, key: Tensor, value: Tensor, groups: Tensor | None, scale: float | None = None
) -> Tensor:
    """Returns [tokens, heads x size]. A token sees those with its own value in ``groups``."""
    query, key, value = (each.transpose(0, 1) for each in (query, key, value))
    mixed = []
    for first in range(0, query.shape[1], _QUERIES_AT_ONCE):
        own = slice(first, first + _QUERIES_AT_ONCE)
        scores = (query[:, own] @ key.mT).float() * (scale or query.shape[2] ** -0.5)
        if groups is not None:
            scores = torch.where(groups[own, None] == groups, scores, -torch.inf)
        mixed.append(scores.softmax(-1).to(value.dtype) @ value)
    return torch.cat(mixed, 1).transpose(0, 1).flatten(1)
