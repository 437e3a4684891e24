"""Copies blocks of a paged cache between a device and the host's memory.

A copy overtakes the calls that are queued on the device, so the caller first waits for those.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_neuron.device.interface import BlockCopies
from vllm_neuron.machine import shared_memory


class BlockCopier:
    """A block on the host is the bytes of that block in every buffer, one after the other."""

    def __init__(self) -> None:
        # The memory stays mapped, because a new mapping would fault at each of its pages again.
        self._mapped: dict[str, NDArray[np.uint8]] = {}

    def copy(self, buffers: Sequence[Tensor], copies: BlockCopies) -> None:
        """Each buffer has its blocks along its first dimension."""
        if copies.path not in self._mapped:
            self._mapped[copies.path] = shared_memory.mapped(copies.path)
        sizes = [each.shape[1:].numel() * each.element_size() for each in buffers]
        host = self._mapped[copies.path].reshape(-1, sum(sizes))
        columns = [host[:, first:last] for first, last in pairwise(accumulate(sizes, initial=0))]
        for run, on_host in _runs(copies.saves):
            for buffer, column in zip(buffers, columns, strict=True):
                column[on_host] = buffer[run].cpu().flatten(1).view(torch.uint8).numpy()
        for run, on_host in _runs(copies.loads):
            for buffer, column in zip(buffers, columns, strict=True):
                values = torch.from_numpy(column[on_host]).view(buffer.dtype)
                buffer[run].copy_(values.view(-1, *buffer.shape[1:]))


def _runs(pairs: Sequence[tuple[int, int]]) -> Iterator[tuple[slice, list[int]]]:
    """Yields each run of neighbours on the device, which share a copy, with the host's blocks."""
    for _, run in groupby(enumerate(sorted(pairs)), lambda at: at[1][0] - at[0]):
        on_device, on_host = zip(*(pair for _, pair in run), strict=True)
        yield slice(on_device[0], on_device[-1] + 1), list(on_host)
