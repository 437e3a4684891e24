"""The buffers that hold what a model's layers cache.

An attention layer has one for keys and one for values, of [blocks, block size, heads, head size].
A recurrent state's buffer has a row for each slot, and a spare one for padding rows.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.model.layers import LayerCache
from vllm_neuron.sampling.graph_ops import with_slots_written


class KVCache(torch.nn.Module):
    """A traced write assigns a new tensor to the buffer, which NxD then keeps on the device.

    On the host it writes in place, which is several times faster.
    """

    def __init__(
        self, layers: Sequence[LayerCache], blocks: int, block_size: int, slots: int
    ) -> None:
        super().__init__()
        self.layers, self.block_size, self.is_traced = layers, block_size, False
        for index, layer in enumerate(layers):
            rows = (slots,) if layer.kind == "recurrent" else (blocks, block_size)
            for part, shape in enumerate(layer.shapes if layer.shares_with is None else ()):
                self.register_buffer(f"kv{index}_{part}", zeros((*rows, *shape), layer.dtype))

    def store(self, index: int, key: Tensor, value: Tensor, slot_mapping: Tensor) -> None:
        """Stores a layer's new keys and values, each of [B, heads, T, size]."""
        if self.layers[index].shares_with is not None:
            return
        slots = slot_mapping.flatten().long()
        for part, new in enumerate((key, value)):
            name, rows = f"kv{index}_{part}", new.transpose(1, 2).flatten(0, 1)
            buffer = self.get_buffer(name)
            if self.is_traced:
                written = buffer.flatten(0, 1).index_copy(0, slots, rows)
                setattr(self, name, written.view(buffer.shape))
            else:
                buffer.flatten(0, 1).index_copy_(0, slots, rows)

    def gather(self, index: int, block_table: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the keys and the values in those blocks, each as [B, heads, positions, size]."""
        owner = self.layers[index].shares_with

        def read(part: int) -> Tensor:
            buffer = self.get_buffer(f"kv{index if owner is None else owner}_{part}")
            held = buffer.index_select(0, block_table.flatten())
            return held.view(len(block_table), -1, *buffer.shape[2:]).transpose(1, 2)

        return read(0), read(1)

    def read_state(
        self, index: int, slots: Tensor, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        """``shape`` and ``dtype`` are the state's, which layer_caches.py learns from this call."""
        return self.get_buffer(f"kv{index}_0").index_select(0, slots)

    def write_state(self, index: int, slots: Tensor, states: Tensor) -> None:
        buffer = self.get_buffer(name := f"kv{index}_0")
        if self.is_traced:
            setattr(self, name, with_slots_written(buffer, slots, states))
        else:
            buffer.index_copy_(0, slots, states)

    def clear(self) -> None:
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, zeros(tuple(buffer.shape), buffer.dtype))


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocates zeros through NumPy, whose zeros take no memory until they are written."""
    as_bytes = np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
    return torch.from_numpy(as_bytes).view(dtype)
