"""Makes a decoder take vectors in place of some tokens: an image's, or a prompt's embeddings."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.interface import IS_EMBEDDED, ROTARY
from vllm_neuron.frameworks.static.graph.context import current
from vllm_neuron.towers.base import Tower


def attach(decoder: Any, tower: Tower) -> None:
    """Hooks the decoder. If its layers are split over cores, that must have been done first."""
    base = decoder.model.base_model
    decoder.model.get_input_embeddings().register_forward_hook(partial(_merged, 0))
    for index in range(tower.deep_layers):
        base.layers[index].register_forward_hook(partial(_merged, index + 1))
    if tower.rotary_axes:
        rotary = base.rotary_emb
        rotary.forward = partial(_on_three_axes, rotary.forward, tower.rotary_axes)
    decoder.has_bidirectional_tokens = bool(tower.bidirectional_tokens)


def _merged(index: int, _: Any, inputs: Any, states: Tensor) -> Tensor:
    """The first of a token's vectors replaces its embedding, and later ones are added to layers."""
    given, width = current.get().inputs, states.shape[2]
    if given.draft_positions is not None:  # Drafts are text.
        return states
    assert given.inputs_embeds is not None and given.mm_positions is not None
    vectors = given.inputs_embeds[..., index * width : (index + 1) * width]
    is_embedded = given.mm_positions[..., IS_EMBEDDED, None] > 0
    return torch.where(is_embedded, states + vectors if index else vectors, states)


def _on_three_axes(
    forward: Any, axes: tuple[int, ...], states: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, ...]:
    """Runs the model's RoPE for each axis, and takes each frequency from its own axis."""
    mm_positions = current.get().inputs.mm_positions
    assert mm_positions is not None
    axis = torch.tensor(axes * 2, device=mm_positions.device)
    by_axis = [forward(states, each.long()) for each in mm_positions[..., ROTARY].unbind(2)]
    return tuple(
        torch.where(axis == 0, time, torch.where(axis == 1, row, column))
        for time, row, column in zip(*by_axis, strict=True)
    )
