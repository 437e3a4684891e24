"""Three forms of the key/value cache: for running on the host, for tracing and for measuring.

Each layer has one buffer for keys and one for values, of [blocks, block size, heads, head size].
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class HostCache:
    """The cache for running eagerly. The first call creates its buffers.

    It writes in place, which on a CPU is several times faster than making a new tensor.
    """

    def __init__(self, blocks: int, block_size: int) -> None:
        self.buffers: list[Tensor] = []
        self._shape = blocks, block_size

    def exchange(self, index: int, new: Tensor, writes: Tensor, table: Tensor) -> Tensor:
        if index == len(self.buffers):
            self.buffers.append(_zeros((*self._shape, new.shape[1], new.shape[3]), new.dtype))
        buffer = self.buffers[index]
        buffer.flatten(0, 1).index_copy_(0, writes.flatten().long(), _rows(new))
        return _read(buffer, table)


class TracedCache(torch.nn.Module):
    """The cache of the compiled graphs.

    Each write assigns a new tensor to a registered buffer. NxD recognizes such a buffer as state
    that stays on the device between calls.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype) -> None:
        super().__init__()
        for index, shape in enumerate(shapes):
            self.register_buffer(f"kv{index}", _zeros(shape, dtype))

    def exchange(self, index: int, new: Tensor, writes: Tensor, table: Tensor) -> Tensor:
        buffer = getattr(self, f"kv{index}")
        written = buffer.flatten(0, 1).index_copy(0, writes.flatten().long(), _rows(new))
        setattr(self, f"kv{index}", buffer := written.view(buffer.shape))
        return _read(buffer, table)


class MeasuringCache:
    """A cache that stores nothing, and only records each buffer's head count and head size."""

    def __init__(self, block_size: int) -> None:
        self.sizes: list[tuple[int, int]] = []
        self._block_size = block_size

    def exchange(self, index: int, new: Tensor, writes: Tensor, table: Tensor) -> Tensor:
        batch, heads, _, size = new.shape
        self.sizes[index:] = [(heads, size)]
        return new.new_zeros(batch, heads, table.shape[1] * self._block_size, size)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocates zeros through NumPy, whose zeros take no memory until they are written."""
    return torch.from_numpy(np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)).view(
        dtype
    )


def _rows(new: Tensor) -> Tensor:
    return new.transpose(1, 2).flatten(0, 1)


def _read(buffer: Tensor, table: Tensor) -> Tensor:
    held = buffer.index_select(0, table.flatten())
    return held.view(len(table), -1, *buffer.shape[2:]).transpose(1, 2)
