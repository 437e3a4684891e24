"""Counts the bytes of weights and state that the stand-in holds for each rank.

A device also needs room for its programs and their activations, which the stand-in cannot know.
"""

from __future__ import annotations

import gc
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor


class Allocations:
    """What was put on the cores. A tensor no longer counts once its owner has dropped it."""

    def __init__(self) -> None:
        self.programs: weakref.WeakSet[Any] = weakref.WeakSet()  # NxDI's loaded models.
        self.graphs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # NxD's.
        self.uploads: list[weakref.ref[Any]] = []  # TNX's tensors.

    def by_name(self) -> list[Counter[str]]:
        """For each rank, the bytes of each tensor. Those that several graphs share count once."""
        ranks: dict[int, Counter[str]] = defaultdict(Counter)
        for rank, name, size in self._tensors():
            ranks[rank][name] += size
        return [ranks[rank] for rank in sorted(ranks)]

    def by_rank(self) -> list[int]:
        return [sum(sizes.values()) for sizes in self.by_name()]

    def _tensors(self) -> Iterator[tuple[int, str, int]]:
        tables = [table for each in self.programs for table in (each.weights, each.state)]
        tables += [table for pair in self.graphs.values() for table in pair]
        for table in {id(each): each for each in tables}.values():
            for rank, tensors in enumerate(table):
                for name, tensor in tensors.items():
                    yield rank, name, _size(tensor)
        alive = [tensor.ranks for each in self.uploads if (tensor := each()) is not None]
        for ranks in {each.untyped_storage().data_ptr(): each for each in alive}.values():
            for rank in range(len(ranks)):
                name = f"{ranks.dtype}{list(ranks.shape[1:])}"
                yield rank, name, ranks.untyped_storage().nbytes() // len(ranks)


def _size(tensor: Tensor) -> int:
    return 0 if tensor.is_meta else tensor.numel() * tensor.element_size()


@contextmanager
def counting(is_tnx: bool) -> Iterator[Allocations]:
    """Watches the models that are loaded within this block."""
    allocations = Allocations()
    with ExitStack() as patches:
        for owner, name, watcher in (_tnx if is_tnx else _nxd)(allocations):
            patches.enter_context(mock.patch.object(owner, name, watcher))
        yield allocations
    if is_tnx:
        gc.collect()  # TNX drops some of the tensors that it uploads.


def _nxd(allocations: Allocations) -> list[tuple[Any, str, Any]]:
    from nxdi_on_cpu.runtime import Runtime
    from nxdi_on_cpu.spmd import SPMDModel

    load_program, load_graph = Runtime.initialize, SPMDModel.initialize

    def program(self: Any, *arguments: Any, **options: Any) -> None:
        load_program(self, *arguments, **options)
        allocations.programs.add(self)

    def graph(self: Any, states: Any, weights: Any, *arguments: Any) -> None:
        load_graph(self, states, weights, *arguments)
        allocations.graphs[self] = states, weights

    return [(Runtime, "initialize", program), (SPMDModel, "initialize", graph)]


def _tnx(allocations: Allocations) -> list[tuple[Any, str, Any]]:
    from tnx_on_cpu.runtime import _DeviceTensor

    original = _DeviceTensor.holding

    def holding(ranks: Tensor) -> Any:
        tensor = original(ranks)
        allocations.uploads.append(weakref.ref(tensor))
        return tensor

    return [(_DeviceTensor, "holding", staticmethod(holding))]
