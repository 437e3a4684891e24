"""Writes zeros into a device's state, or into some blocks of a paged cache.

A copy overtakes the calls that are queued on the device, so the caller first waits for those.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby

import torch
from torch import Tensor


def clear(tensor: Tensor) -> None:
    """A device's tensor has no operators of its own, so the zeros are copied from the host."""
    tensor.copy_(torch.zeros(tensor.shape, dtype=tensor.dtype))


def clear_blocks(caches: Iterable[Tensor], blocks: Iterable[int]) -> None:
    """Each cache has its blocks along its first dimension. Neighbouring blocks share one copy."""
    numbered = enumerate(sorted(set(blocks)))
    runs = [[block for _, block in run] for _, run in groupby(numbered, lambda at: at[1] - at[0])]
    for cache in caches:
        for run in runs:
            clear(cache[run[0] : run[-1] + 1])
