"""Runs one traced module as every core would, in a single XLA computation on the CPU."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch_xla
from torch import Tensor

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.static.graph import builder
from vllm_neuron.frameworks.static.graph.parallel.collectives import Collectives
from vllm_neuron.frameworks.static.runtime import core_weights


class XlaCores:
    """Each core has a thread, and the weights and states that it would have on a device.

    The threads share the module and take turns with it, always in the same order, so that equal
    calls make equal computations. A turn ends at each collective.
    """

    def __init__(self, spec: GraphSpec) -> None:
        cores = Collectives(spec.tp)
        self._module = module = builder.to_trace(spec, cores).to("meta")
        cores.sum = lambda part: torch.stack(self._exchange(part)).sum(0)
        cores.gather = lambda share: torch.cat(self._exchange(share), -1)
        cores.sum_among = lambda part, size: torch.stack(self._exchange(part, size)).sum(0)
        cores.gather_among = lambda share, dim, size: torch.cat(self._exchange(share, size), dim)
        self.plan, self.weights = core_weights.read(spec)
        self.shapes_of_states = {name: each.shape for name, each in module.named_buffers()}
        self._places = [
            (table, leaf, f"{owner}.{leaf}".lstrip("."))
            for owner, each in module.named_modules()
            for table in (each._parameters, each._buffers)
            for leaf in table
        ]
        self._tensors: list[dict[str, Tensor]] = []
        self._turns = [threading.Semaphore(0) for _ in range(spec.tp)]
        self._posted: list[list[Tensor]] = []  # What each core has given to each collective.
        self._errors: list[Exception] = []
        self._rank = 0

    def load(self) -> None:
        """Moves ``weights`` to XLA, and gives each core states of zeros."""
        while self.weights:
            states = self._module.named_buffers()
            tensors = {name: torch.zeros_like(each, device="cpu") for name, each in states}
            tensors |= self.weights.pop(0)
            self._tensors.append({name: each.to("xla") for name, each in tensors.items()})
        torch_xla.sync(wait=True)

    def run(self, *inputs: dict[str, Tensor]) -> list[list[Tensor]]:
        """Takes all cores' inputs or each core's own. Returns each output for each core."""
        moved = [{name: each.to("xla") for name, each in given.items()} for given in inputs]
        moved *= len(self._turns) // len(moved)
        self._posted = [[] for _ in self._tensors]
        self._turns[0].release()
        with ThreadPoolExecutor(len(self._turns)) as pool:
            by_core = list(pool.map(self._run, moved, range(len(self._turns))))
        self._turns[0].acquire()
        if self._errors:
            raise self._errors[0]
        self._posted = []
        torch_xla.sync(wait=True)
        return [[each.cpu() for each in output] for output in zip(*by_core, strict=True)]

    @torch.no_grad()
    def _run(self, inputs: dict[str, Tensor], rank: int) -> Any:
        self._begin_turn(rank)
        try:
            return self._module(**inputs)
        except Exception as error:
            self._errors.append(error)
        finally:
            self._end_turn()

    def _exchange(self, tensor: Tensor, size: int = 0) -> list[Tensor]:
        """Returns what every core gave, or every one in this core's group of that size."""
        rank, index = self._rank, len(self._posted[self._rank])
        self._posted[rank].append(tensor)
        self._end_turn()
        self._begin_turn(rank)
        if self._errors:
            raise RuntimeError("Another core has failed.")
        first = rank - rank % size if size else 0
        return [each[index] for each in self._posted[first : first + size or None]]

    def _begin_turn(self, rank: int) -> None:
        self._turns[rank].acquire()
        self._rank, tensors = rank, self._tensors[rank]
        for table, leaf, name in self._places:
            table[leaf] = tensors.get(name, table[leaf])

    def _end_turn(self) -> None:
        self._tensors[self._rank].update(self._module.named_buffers())
        # After a failure, all the cores that wait are let go.
        following = self._turns[(self._rank + 1) % len(self._turns)]
        for turn in self._turns if self._errors else [following]:
            turn.release()
