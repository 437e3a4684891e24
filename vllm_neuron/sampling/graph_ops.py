"""Indexing and masks for traced graphs, in the forms that are quick on a NeuronCore.

The core builds a descriptor in software for each piece that a gather or a scatter moves, so these
functions compare and multiply where PyTorch would index. frameworks/static/checks/lowering/rules.py
has the measurements.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BELOW_ALL = -3e38  # It is finite, so that a product with zero is zero.


def arange(length: int, beside: Tensor) -> Tensor:
    """Returns 0 to ``length`` - 1 as floats, on the same device as ``beside``.

    Indices are floats throughout, because that is what the chips compare and add fastest.
    """
    return torch.arange(length, device=beside.device, dtype=torch.float32)


def constant(values: NDArray[Any], beside: Tensor) -> Tensor:
    """Hands an array to the graph. A mask that the graph builds itself is built at every call."""
    return torch.from_numpy(np.ascontiguousarray(values)).to(beside.device)


def split(values: Tensor, sizes: Sequence[int], dim: int = -1) -> tuple[Tensor, ...]:
    """Does what ``Tensor.split`` does with a list of sizes.

    Under the Neuron SDK's settings, torch-xla gives that method's pieces the wrong values in every
    row but the first (pytorch/xla issue 8640).
    """
    if sum(sizes) != values.shape[dim]:
        raise RuntimeError(f"The sizes {list(sizes)} do not add up to {values.shape[dim]}.")
    starts = accumulate(sizes, initial=0)
    return tuple(values.narrow(dim, at, size) for at, size in zip(starts, sizes, strict=False))


def in_groups(values: Tensor, size: int, padding: float) -> Tensor:
    """Splits the last dimension into groups of ``size``, and pads the last group."""
    if missing := -values.shape[-1] % size:
        values = torch.nn.functional.pad(values, (0, missing), value=padding)
    return values.reshape(*values.shape[:-1], -1, size)


def one_hot(indices: Tensor, length: int) -> Tensor:
    """Returns a boolean [..., length] that marks each index."""
    return indices.float()[..., None] == arange(length, indices)


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Returns [..., indices] from the short last dimension of ``values``."""
    return torch.where(one_hot(indices, values.shape[-1]), values[..., None, :], 0).sum(-1)


def take_groups(groups: Tensor, indices: Tensor) -> Tensor:
    """Returns [..., indices, size] from [..., groups, size], whose values must all be finite."""
    return one_hot(indices, groups.shape[-2]).to(groups.dtype) @ groups


def take_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Returns [B, indices, size] from [B, rows, size]. It copies each row as one piece."""
    batch, count, size = values.shape
    firsts = torch.arange(0, batch * count, count, device=values.device)[:, None]
    flat = values.reshape(-1, size).index_select(0, (indices.long() + firsts).flatten())
    return flat.reshape(batch, -1, size)


def with_slots_written(table: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    """Returns ``table`` with new rows for those slots. Its last row is a spare one.

    Writing one large row takes about 60 times as long as writing two, so a lone row is written to
    the spare one as well.
    """
    if len(slots) == 1:
        slots = torch.where(arange(2, slots) == 0, slots, len(table) - 1)
        rows = rows.expand(2, *rows.shape[1:])
    return table.index_copy(0, slots, rows)
