"""The table in which a model's graphs leave each slot's latest logits, by position.

A mask is known only after the model's call has begun, so a second call samples from this table.
"""

from __future__ import annotations

import torch
from torch import Tensor

from vllm_neuron.sampling.graph_format import Sizes
from vllm_neuron.sampling.graph_ops import arange, with_slots_written


def zeros(sizes: Sizes, positions: int, width: int) -> Tensor:
    """Returns the table of a core that has ``width`` tokens. Its last slot takes the padding."""
    return torch.zeros((sizes.slots + 1) * positions, width, dtype=torch.float32)


def written(table: Tensor, logits: Tensor, settings: Tensor, sizes: Sizes) -> Tensor:
    """Returns the table with these [B, T, W] logits, of as many positions as it has room for."""
    logits = logits[:, : _positions(table, sizes)]
    places = _places(table, settings, sizes, logits.shape[1])
    return with_slots_written(table, places, logits.flatten(0, 1))


def read(table: Tensor, settings: Tensor, sizes: Sizes, positions: int) -> Tensor:
    """Returns the [B, positions, W] logits of the slots that ``settings`` name."""
    logits = table.index_select(0, _places(table, settings, sizes, positions))
    return logits.reshape(len(settings), positions, -1)


def _positions(table: Tensor, sizes: Sizes) -> int:
    return len(table) // (sizes.slots + 1)


def _places(table: Tensor, settings: Tensor, sizes: Sizes, positions: int) -> Tensor:
    firsts = settings[:, :1] * _positions(table, sizes)
    return (firsts + arange(positions, settings)).flatten().long()
