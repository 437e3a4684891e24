"""Runs a module directly, with nothing compiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.frameworks.runtime import clearing


class Eager:
    """The Runtime of CPU mode."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @property
    def states(self) -> list[dict[str, Tensor]]:
        return [dict(self.module.named_buffers())]

    @torch.no_grad()
    def run(self, *inputs: Mapping[str, Tensor]) -> Sequence[Sequence[Tensor]]:
        return [[each] for each in self.module(**inputs[0])]

    def write(self, name: str, row: int, by_rank: Sequence[Tensor]) -> None:
        self.module.get_parameter(name).data[row] = by_rank[0]

    def clear_cache(self) -> None:
        self.module.cache.clear()

    def clear_blocks(self, blocks: list[int]) -> None:
        clearing.clear_blocks(self.module.cache.buffers(), blocks)

    def close(self) -> None:
        self.module = None
