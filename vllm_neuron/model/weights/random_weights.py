"""Weights that stand in for a checkpoint's under --load-format dummy."""

from __future__ import annotations

import functools
import zlib

import torch
from torch import Tensor

from vllm_neuron.model.weights.lazy import Lazy

# Repeating one run of numbers is as fast as a copy. Its length is prime, so that rows differ.
_RUN = 1_000_003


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
