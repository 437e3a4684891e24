"""Computes a mixture of experts with static shapes, no sort and no dropped token.

A NeuronCore gathers weights far more slowly than it reads them in a product. So a graph runs every
token through every expert, unless it has so few tokens that gathering their experts is quicker.

The experts' weights are stacked as [experts, ...], as transformers 5 holds them.
layers/moe_weights.py gives other layouts that form. Below, T is the number of tokens, k the experts
that each one picks, and E the number of experts.
"""

from __future__ import annotations

from enum import Enum
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.frameworks.static.graph.layers import expert_lora, linear
from vllm_neuron.sampling.graph_ops import one_hot

# The rates, in GB/s, at which a Trn1 core gathered bfloat16 experts, and read weights in a chain of
# products. lowering/rules.py has their source.
_GATHER_RATE, _READ_RATE = 60, 227


class Method(Enum):
    """How a block reaches the experts that are picked."""

    LOOP = "loop"  # On the host, where shapes may follow the routing.
    FASTEST = "fastest"  # It gathers them if ``gathering_wins``, and otherwise computes them all.
    ALL = "all"  # It never gathers.


def is_stacked(module: Any) -> bool:
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def first_projection(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def gathering_wins(picks: int, count: int) -> bool:
    """Whether gathering that many of ``count`` experts takes less time than reading them all."""
    return picks * _READ_RATE < count * _GATHER_RATE


def forward(experts: Any, hidden: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    """Takes [T, width] states, and the [T, k] indices and weights that the router gave."""
    indices, weights = *routing, *named.values()
    return mixed(experts, hidden, indices, weights)


def mixed(
    experts: Any, hidden: Tensor, indices: Tensor, weights: Tensor, scales: Tensor | None = None
) -> Tensor:
    """Returns the weighted sum of the picked experts' outputs for ``hidden`` [T, width].

    ``scales`` [T, k] multiply a token before it enters each of its experts.
    """
    count, has_norm = experts.num_experts, getattr(experts, "has_post_expert_norm", False)
    indices = indices.clamp(0, count - 1)  # A token that holds NaN must not index out of range.
    marks, weights = one_hot(indices, count), weights.float()
    if experts.method is Method.LOOP or (
        experts.method is Method.FASTEST and gathering_wins(indices.numel(), count)
    ):
        outputs = _of_picked(experts, hidden, indices, scales)
        if not has_norm:
            outputs = (outputs * weights[..., None]).sum(1).to(hidden.dtype)
    else:
        outputs = _of_all(experts, hidden, marks, None if has_norm else weights, scales)
    outputs = linear.summed(experts, outputs)
    if experts.has_bias:  # Every core holds the whole bias, so it is added after their sum.
        shares = marks if has_norm else _by_expert(marks, weights)
        outputs = outputs + shares.to(hidden.dtype) @ experts.down_proj_bias
    if has_norm:
        outputs = (experts.post_expert_norm(outputs) * weights[..., None]).sum(1)
    return outputs.to(hidden.dtype)


def _of_all(
    experts: Any, hidden: Tensor, marks: Tensor, weights: Tensor | None, scales: Tensor | None
) -> Tensor:
    """Returns the weighted sum [T, width], or without ``weights`` each pick's [T, k, width]."""
    name, stack = first_projection(experts), "eio" if experts.is_transposed else "eoi"
    states = torch.einsum(f"ti,{stack}->teo", hidden, linear.weight_of(experts, name))
    states = expert_lora.add_for_all(experts, name, hidden, states)
    if scales is not None:
        states = states * _by_expert(marks, scales)[..., None]
    if experts.has_bias:
        states = states + getattr(experts, f"{name}_bias")
    # An expert that was not picked may overflow, and a product with zero would keep that.
    states = torch.where(marks.any(1)[..., None], _activated(experts, states), 0)
    down = linear.weight_of(experts, "down_proj")
    if weights is not None:
        states = (states * _by_expert(marks, weights)[..., None]).to(hidden.dtype)
    outputs = torch.einsum(f"tei,{stack}->{'teo' if weights is None else 'to'}", states, down)
    outputs = expert_lora.add_for_all(experts, "down_proj", states, outputs)
    return marks.to(states.dtype) @ outputs if weights is None else outputs


def _of_picked(experts: Any, hidden: Tensor, indices: Tensor, scales: Tensor | None) -> Tensor:
    """Returns each pick's output [T, k, width]."""
    rows = hidden[:, None].expand(-1, indices.shape[1], -1)
    rows = rows if scales is None else rows * scales[..., None]
    places = expert_lora.places(experts, indices)
    if experts.method is not Method.LOOP:
        blocks = rows.flatten(0, 1)[:, None]
        return _through(experts, blocks, indices.flatten(), places.flatten()).reshape(rows.shape)
    outputs = rows.new_empty(rows.shape)
    for place in places.unique():
        is_its = places == place
        outputs[is_its] = _through(experts, rows[is_its][None], indices[is_its][:1], place[None])[0]
    return outputs


def _through(experts: Any, blocks: Tensor, owners: Tensor, places: Tensor) -> Tensor:
    """Runs each block of rows through its own expert and adapter, without the last bias."""

    def product(states: Tensor, name: str) -> Tensor:
        weights = linear.weight_of(experts, name, owners)
        output = states @ (weights if experts.is_transposed else weights.mT)
        return expert_lora.add_for_picked(experts, name, states, places, output)

    states = product(blocks, name := first_projection(experts))
    if experts.has_bias:
        states = states + getattr(experts, f"{name}_bias").index_select(0, owners)[:, None]
    return product(_activated(experts, states), "down_proj")


def _activated(experts: Any, states: Tensor) -> Tensor:
    activated: Tensor = experts._apply_gate(states) if experts.has_gate else experts.act_fn(states)
    return activated


def _by_expert(marks: Tensor, values: Tensor) -> Tensor:
    """Turns a value for each pick [T, k] into one for each expert [T, E]."""
    return torch.where(marks, values[..., None], 0).sum(1)
