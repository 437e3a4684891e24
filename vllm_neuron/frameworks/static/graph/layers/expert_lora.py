"""Adds LoRA adapters to the products of layers/moe.py. layers/lora.py makes their tables.

A stack ``name`` has ``name_lora_down`` [N, E, inputs, rank] and ``name_lora_up`` [N, E, rank,
outputs], for N rows of adapters and E experts. Both kinds of change are linear in each core's
share, so they go into the sum that the experts already need.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vllm_neuron.frameworks.static.graph.context import current
from vllm_neuron.sampling.graph_ops import one_hot


def places(experts: Any, indices: Tensor) -> Tensor:
    """Returns each pick's place [T, k] among all pairs of an adapter and an expert."""
    if not any(name.endswith("_lora_down") for name in experts._parameters):
        return indices
    adapters = current.get().inputs.adapters.to(indices.dtype)
    by_row: Tensor = indices.reshape(len(adapters), -1) + adapters[:, None] * experts.num_experts
    return by_row.reshape(indices.shape)


def add_for_picked(experts: Any, name: str, blocks: Tensor, at: Tensor, output: Tensor) -> Tensor:
    """Adds the change for each block of rows, which has one of those places."""
    if not (tables := _tables(experts, name)):
        return output
    down, up = (each.flatten(0, 1).index_select(0, at) for each in tables)
    return output + blocks @ down @ up


def add_for_all(experts: Any, name: str, states: Tensor, output: Tensor) -> Tensor:
    """Adds the change for every expert. Each of the two tensors is [T, width] or [T, E, width].

    A copy of its adapter for each row of a batch would be larger than the table. So every token
    goes through every adapter's first factor, and keeps only its own adapter's result.
    """
    if not (tables := _tables(experts, name)):
        return output
    adapters = current.get().inputs.adapters
    is_alone = len(adapters) == 1
    down, up = (each.index_select(0, adapters) if is_alone else each[1:] for each in tables)
    low_rank = torch.einsum(f"{'tei' if states.dim() == 3 else 'ti'},neir->tner", states, down)
    if not is_alone:
        is_own = one_hot(adapters - 1, len(down))[:, None, :, None, None]
        by_row = low_rank.reshape(len(adapters), -1, *low_rank.shape[1:])
        low_rank = torch.where(is_own, by_row, 0).reshape(low_rank.shape)
    return output + torch.einsum(f"tner,nero->{'teo' if output.dim() == 3 else 'to'}", low_rank, up)


def _tables(experts: Any, name: str) -> list[Tensor]:
    names = f"{name}_lora_down", f"{name}_lora_up"
    return [getattr(experts, each) for each in names if hasattr(experts, each)]
