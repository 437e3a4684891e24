"""Tensors whose shapes are known, and whose values are read only when someone asks for them.

Each writes its values straight into its place in the result. So stacking a layer's experts, or
transposing them, needs no memory beside the result.
"""

from __future__ import annotations

import functools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.weights.files import Weights

# Repeating one run of numbers is as fast as a copy. Its length is prime, so that rows differ.
_RUN = 1_000_003


class Lazy(ABC):
    shape: tuple[int, ...]

    @abstractmethod
    def fill(self, out: Tensor) -> None:
        """Writes the values into ``out``, which has this shape and may be a view."""

    def read(self, dtype: torch.dtype) -> Tensor:
        out = torch.empty(self.shape, dtype=dtype)
        self.fill(out)
        return out

    def header(self) -> Tensor:
        """Returns a tensor of this shape, without reading any value."""
        return torch.empty(self.shape, device="meta")

    def at(self, index: int) -> Lazy:
        """Returns one entry along the first dimension, such as one expert's matrix."""
        raise NotImplementedError(f"{type(self).__name__} cannot be taken apart.")


class Stored(Lazy):
    """A tensor as it lies in a file, or the entry of one at ``index``."""

    def __init__(self, weights: Weights, name: str, index: tuple[int, ...] = ()) -> None:
        self._weights, self._name, self._index = weights, name, index
        self.shape = tuple(self.header().shape)

    def header(self) -> Tensor:
        return self._entry(self._weights.header(self._name))

    def mapped(self) -> Tensor:
        """Returns a view of the file's lasting mapping, whose pages are read when touched."""
        return self._entry(self._weights[self._name])

    def apart(self) -> Tensor:
        """Returns a view whose pages leave this process's memory when it is dropped."""
        return self._entry(self._weights.apart(self._name))

    def fill(self, out: Tensor) -> None:
        out.copy_(self.apart())

    def at(self, index: int) -> Stored:
        return Stored(self._weights, self._name, (*self._index, index))

    def _entry(self, tensor: Tensor) -> Tensor:
        return tensor[self._index] if self._index else tensor


class Transposed(Lazy):
    """Another tensor with its last two dimensions exchanged."""

    def __init__(self, inner: Lazy) -> None:
        self._inner = inner
        self.shape = (*inner.shape[:-2], inner.shape[-1], inner.shape[-2])

    def fill(self, out: Tensor) -> None:
        self._inner.fill(out.mT)

    def header(self) -> Tensor:
        return self._inner.header().mT


class Rows(Lazy):
    """Some rows of another matrix."""

    def __init__(self, inner: Lazy, start: int, stop: int) -> None:
        self._inner, self._rows = inner, slice(start, stop)
        self.shape = (stop - start, *inner.shape[1:])

    def fill(self, out: Tensor) -> None:
        out.copy_(self._inner.read(out.dtype)[self._rows])

    def header(self) -> Tensor:
        return self._inner.header()[self._rows]


class Stacked(Lazy):
    """Tensors of one shape along a new first dimension. ``name`` is for messages."""

    def __init__(self, parts: Sequence[Lazy], name: str) -> None:
        _require_alike({part.shape for part in parts}, name)
        self._parts = parts
        self.shape = (len(parts), *parts[0].shape)

    def fill(self, out: Tensor) -> None:
        for part, place in zip(self._parts, out, strict=True):
            part.fill(place)

    def header(self) -> Tensor:
        return _like_narrowest(self.shape, self._parts)

    def at(self, index: int) -> Lazy:
        return self._parts[index]


class Joined(Lazy):
    """Tensors one after another along ``dim``. ``name`` is for messages."""

    def __init__(self, parts: Sequence[Lazy], dim: int, name: str) -> None:
        _require_alike({part.shape[:dim] + part.shape[dim + 1 :] for part in parts}, name)
        self._parts, self._dim = parts, dim
        self._sizes = [part.shape[dim] for part in parts]
        self.shape = (*parts[0].shape[:dim], sum(self._sizes), *parts[0].shape[dim + 1 :])

    def fill(self, out: Tensor) -> None:
        for part, place in zip(self._parts, out.split(self._sizes, self._dim), strict=True):
            part.fill(place)

    def header(self) -> Tensor:
        return _like_narrowest(self.shape, self._parts)


def _like_narrowest(shape: tuple[int, ...], parts: Sequence[Lazy]) -> Tensor:
    """Returns a header whose type lets the audit see an 8-bit part that nothing would unpack."""
    dtypes = {part.header().dtype for part in parts}
    dtype = min(dtypes, key=lambda each: (each.is_floating_point, each.itemsize))
    return torch.empty(shape, dtype=dtype, device="meta")


def _require_alike(shapes: set[tuple[int, ...]], name: str) -> None:
    if len(shapes) != 1:
        raise UnsupportedError(
            f"The stored parts of {name} differ in shape, so use the files of one revision."
        )


class Random(Lazy):
    """Its values follow from its name, so every stage, replica and restart has the same ones."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self._name, self.shape = name, tuple(shape)

    def fill(self, out: Tensor) -> None:
        start = -zlib.crc32(self._name.encode()) % _RUN
        run = _normal_numbers()[start : start + min(out.numel(), _RUN)]
        if len(self.shape) > 1:  # At this scale a layer keeps its input's size, in float16 too.
            run = run * max(self.shape[-2:]) ** -0.5
        else:
            run = 0.02 * run + self._name.endswith("weight")
        repeats = -(-out.numel() // _RUN)
        out.copy_(run.to(out.dtype).repeat(repeats)[: out.numel()].view(self.shape))


@functools.cache
def _normal_numbers() -> Tensor:
    """Returns the run twice over, so that a slice can begin anywhere in it."""
    return torch.randn(_RUN, generator=torch.Generator().manual_seed(0)).repeat(2)
