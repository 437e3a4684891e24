"""Three forms of the cache: for running on the host, for tracing and for measuring.

An attention layer has one buffer for keys and one for values, of [blocks, block size, heads, head
size]. A recurrent layer has buffers with a state for each slot, and a spare one for padding rows.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.sampling.graph_ops import with_slots_written

Buffer = tuple[tuple[int, ...], torch.dtype]  # A buffer's shape and type.


class HostCache:
    """The cache for running eagerly. The first call creates its buffers.

    It writes in place, which on a CPU is several times faster than making a new tensor.
    """

    def __init__(self, blocks: int, block_size: int, slots: int = 1) -> None:
        self.buffers: list[Tensor] = []
        self._shape, self._slots = (blocks, block_size), slots

    def store(self, index: int, new: Tensor, slot_mapping: Tensor) -> None:
        if index == len(self.buffers):
            self.buffers.append(_zeros((*self._shape, new.shape[1], new.shape[3]), new.dtype))
        self.buffers[index].flatten(0, 1).index_copy_(0, slot_mapping.flatten().long(), _rows(new))

    def held(self, index: int, block_table: Tensor) -> Tensor:
        return _read(self.buffers[index], block_table)

    def read(self, index: int, slots: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if index == len(self.buffers):
            self.buffers.append(_zeros((self._slots, *shape), dtype))
        return self.buffers[index].index_select(0, slots)

    def write(self, index: int, slots: Tensor, states: Tensor) -> None:
        self.buffers[index].index_copy_(0, slots, states)


class TracedCache(torch.nn.Module):
    """The cache of the compiled graphs.

    Each write assigns a new tensor to a registered buffer. NxD recognizes such a buffer as state
    that stays on the device between calls.
    """

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        super().__init__()
        for index, (shape, dtype) in enumerate(buffers):
            self.register_buffer(f"kv{index}", _zeros(shape, dtype))

    def store(self, index: int, new: Tensor, slot_mapping: Tensor) -> None:
        buffer = self.get_buffer(f"kv{index}")
        written = buffer.flatten(0, 1).index_copy(0, slot_mapping.flatten().long(), _rows(new))
        setattr(self, f"kv{index}", written.view(buffer.shape))

    def held(self, index: int, block_table: Tensor) -> Tensor:
        return _read(self.get_buffer(f"kv{index}"), block_table)

    def read(self, index: int, slots: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.get_buffer(f"kv{index}").index_select(0, slots)

    def write(self, index: int, slots: Tensor, states: Tensor) -> None:
        setattr(
            self, f"kv{index}", with_slots_written(self.get_buffer(f"kv{index}"), slots, states)
        )


class MeasuringCache:
    """A cache that stores nothing, and only records the buffers that a call needs."""

    def __init__(self, blocks: int, block_size: int, slots: int) -> None:
        self.needed: list[Buffer] = []
        self._shape, self._slots = (blocks, block_size), slots

    def store(self, index: int, new: Tensor, slot_mapping: Tensor) -> None:
        self.needed[index:] = [((*self._shape, new.shape[1], new.shape[3]), new.dtype)]

    def held(self, index: int, block_table: Tensor) -> Tensor:
        (_, block_size, heads, size), dtype = self.needed[index]
        return torch.zeros(
            len(block_table), heads, block_table.shape[1] * block_size, size, dtype=dtype
        )

    def read(self, index: int, slots: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self.needed[index:] = [((self._slots, *shape), dtype)]
        return torch.zeros(len(slots), *shape, dtype=dtype)

    def write(self, index: int, slots: Tensor, states: Tensor) -> None:
        pass


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocates zeros through NumPy, whose zeros take no memory until they are written."""
    return torch.from_numpy(np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)).view(
        dtype
    )


def _rows(new: Tensor) -> Tensor:
    return new.transpose(1, 2).flatten(0, 1)


def _read(buffer: Tensor, block_table: Tensor) -> Tensor:
    held = buffer.index_select(0, block_table.flatten())
    return held.view(len(block_table), -1, *buffer.shape[2:]).transpose(1, 2)
