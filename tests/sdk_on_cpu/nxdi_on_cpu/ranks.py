"""Collectives between ranks, each of which is a thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

this_rank = threading.local()  # .index, .exchange and .rng of the rank being run


class Exchange:
    def __init__(self, size: int) -> None:
        self.barrier = threading.Barrier(size)
        self._posted: dict[int, Tensor] = {}

    def share(self, value: Tensor, groups: list[list[int]] | None) -> dict[int, Tensor]:
        """Post ``value``; return what each rank in the caller's group posted."""
        self._posted[this_rank.index] = value.clone()
        self.barrier.wait()
        group = next(g for g in groups or [sorted(self._posted)] if this_rank.index in g)
        values = {peer: self._posted[peer] for peer in group}
        self.barrier.wait()
        return values


REDUCE: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


def all_gather(value: Tensor, dim: int = 0, groups: Any = None, **_: Any) -> Tensor:
    if recorder := getattr(this_rank, "recorder", None):
        made = torch.cat([value] * len(groups[0]), dim)
        return recorder.note("all_gather", (value, dim, groups), {}, made)
    return torch.cat(list(this_rank.exchange.share(value, groups).values()), dim)


def all_reduce(reduce_type: str, inputs: Any, groups: Any = None, **_: Any) -> Any:
    if isinstance(inputs, Tensor):
        if recorder := getattr(this_rank, "recorder", None):
            return recorder.note("all_reduce", (reduce_type, inputs, groups), {}, inputs.clone())
        parts = list(this_rank.exchange.share(inputs, groups).values())
        return REDUCE[reduce_type](torch.stack(parts), 0).to(inputs.dtype)
    return [each.copy_(all_reduce(reduce_type, each, groups)) for each in inputs]  # In place.


def reduce_scatter(
    reduce_type: str,
    input: Tensor,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Any = None,
    output: Tensor | None = None,
    **_: Any,
) -> Tensor:
    parts = this_rank.exchange.share(input, groups)
    total = REDUCE[reduce_type](torch.stack(list(parts.values())), 0) * scale
    mine = total.chunk(shard_count, scatter_dim)[list(parts).index(this_rank.index)]
    return mine if output is None else output.copy_(mine)
