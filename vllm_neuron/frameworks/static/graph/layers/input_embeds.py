"""Makes a model take vectors in place of some tokens: a tower's, or a prompt's embeddings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.device.interface import IS_EMBEDDED, ROTARY, Row, text_positions
from vllm_neuron.towers.base import Tower

_given: ContextVar[tuple[Any, Any]] = ContextVar("vllm_neuron_vectors")


def attach(model: Any, tower: Tower) -> None:
    """Hooks the model. If its layers are split over cores, that must have been done first."""
    base = model.base_model
    model.get_input_embeddings().register_forward_hook(partial(_merged, 0))
    for index in range(tower.deep_layers):
        base.layers[index].register_forward_hook(partial(_merged, index + 1))
    if tower.has_rotary_axes:
        base.rotary_emb.forward = partial(_on_three_axes, base.rotary_emb.forward, tower)


def inputs(
    rows: Sequence[Row], input_ids: Tensor, embeddings: Tensor, tower: Tower
) -> dict[str, Tensor]:
    """Returns the graph's two inputs for vectors, and replaces their tokens in ``input_ids``."""
    shape, dtype = input_ids.shape, embeddings.dtype
    embeds = torch.zeros(*shape, embeddings.shape[1] * (1 + tower.deep_layers), dtype=dtype)
    positions = np.zeros((*shape, ROTARY.stop), np.int32)
    for index, row in enumerate(rows):
        shift, own, vectors = row.embedded or (0, None, None)
        positions[index, : len(row.tokens)] = text_positions(row.start, row.end, shift)
        if own is not None:
            positions[index, : len(own)] = own
        if vectors is not None:
            at = torch.from_numpy(np.flatnonzero(positions[index, :, IS_EMBEDDED]))
            embeds[index, at, : vectors.shape[1]] = torch.tensor(vectors, dtype=dtype)
            input_ids[index, at] = tower.placeholder_id  # Theirs may lie outside the vocabulary.
    return {"inputs_embeds": embeds, "mm_positions": torch.from_numpy(positions)}


@contextmanager
def given(inputs_embeds: Tensor | None, mm_positions: Tensor | None) -> Iterator[None]:
    """Hands those two inputs to the hooks, for one call of the model."""
    token = _given.set((inputs_embeds, mm_positions))
    try:
        yield
    finally:
        _given.reset(token)


def _merged(index: int, _: Any, inputs: Any, states: Tensor) -> Tensor:
    """The first of a token's vectors replaces its embedding, and later ones are added to layers."""
    (inputs_embeds, mm_positions), width = _given.get(), states.shape[2]
    if inputs_embeds is None:  # Drafts are text.
        return states
    vectors = inputs_embeds[..., index * width : (index + 1) * width]
    is_embedded = mm_positions[..., IS_EMBEDDED, None] > 0
    return torch.where(is_embedded, states + vectors if index else vectors, states)


def _on_three_axes(
    forward: Any, tower: Tower, states: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, ...]:
    """Runs the model's RoPE for each axis, and takes each frequency from its own axis."""
    by_axis = [forward(states, each.long()) for each in _given.get()[1][..., ROTARY].unbind(2)]
    axes = tower.rotary_axes(by_axis[0][0].shape[-1] // 2)
    axis = torch.tensor(axes * 2, device=states.device)
    return tuple(
        torch.where(axis == 0, time, torch.where(axis == 1, row, column))
        for time, row, column in zip(*by_axis, strict=True)
    )
