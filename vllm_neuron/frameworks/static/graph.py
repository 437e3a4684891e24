"""A Hugging Face model as one function of tensors whose shapes alone pick the graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.frameworks.static.attention import Call, current


class BlockCache:
    """A key and a value buffer for each layer, of [blocks, block size, heads, head size].

    The first call reveals each layer's heads and head size.
    """

    def __init__(self, blocks: int, block_size: int) -> None:
        self.buffers: list[Tensor] = []
        self._shape = blocks, block_size

    def exchange(self, index: int, new: Tensor, writes: Tensor, table: Tensor) -> Tensor:
        heads, size = new.shape[1], new.shape[3]
        if index == len(self.buffers):
            # NumPy's zeros take no memory until they are written.
            zeros = np.zeros((*self._shape, heads, size * new.element_size()), np.uint8)
            self.buffers.append(torch.from_numpy(zeros).view(new.dtype))
        buffer = self.buffers[index]
        rows = new.transpose(1, 2).reshape(-1, heads, size)
        buffer.view(-1, heads, size).index_copy_(0, writes.flatten(), rows)
        held = buffer.index_select(0, table.flatten())
        return held.view(len(table), -1, heads, size).transpose(1, 2)


class StaticModel(torch.nn.Module):
    def __init__(self, model: Any, cache: BlockCache) -> None:
        super().__init__()
        self.model = model
        self.cache = cache
        # Picking here, not after the model, keeps its own scaling and capping of logits.
        model.get_output_embeddings().register_forward_pre_hook(_pick_positions)

    def forward(
        self,
        ids: Tensor,
        positions: Tensor,
        writes: Tensor,
        table: Tensor,
        adapters: Tensor,
        picks: Tensor | None,
    ) -> Tensor:
        """Logits [B, 1, vocabulary] at ``picks``, or [B, T, vocabulary] without them."""
        token = current.set(Call(self.cache, positions, writes, table, picks, adapters))
        try:
            output = self.model(input_ids=ids, position_ids=positions, use_cache=False)
        finally:
            current.reset(token)
        logits: Tensor = output.logits.float()
        return logits


def _pick_positions(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    call, hidden = current.get(None), inputs[0]
    if call is None or call.picks is None or hidden.shape[1] == 1:
        return None
    return (hidden.gather(1, call.picks[:, None, None].expand(-1, 1, hidden.shape[2])),)
