"""What NxD's second ModelBuilder and its NxDModel ask of the closed SDK."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import faults
import torch
from torch import Tensor

from nxdi_on_cpu import layout, protos, wrong, xla_faults
from nxdi_on_cpu.layout import Ranked
from nxdi_on_cpu.ranks import Exchange
from nxdi_on_cpu.recording import record
from nxdi_on_cpu.runtime import AsyncQueue, DeviceTensor

_queues: dict[int, AsyncQueue] = {}  # The graphs that share weights share a queue.


class State(Tensor):
    """A tensor that stays on a core. A copy to or from it does not wait for the queued calls."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    queue: AsyncQueue

    @classmethod
    def of(cls, tensor: Tensor, queue: AsyncQueue) -> State:
        state = tensor.as_subclass(cls)
        state.queue = queue
        return state

    def __getitem__(self, index: Any) -> Tensor:
        return State.of(super().__getitem__(wrong.state_index(index)), self.queue)

    def cpu(self, *_: Any, **__: Any) -> Tensor:
        return self._when_idle().clone()

    def copy_(self, source: Tensor, *_: Any, **__: Any) -> Tensor:
        return self._when_idle().copy_(source)

    def _when_idle(self) -> Tensor:
        faults.reached("copy")
        if self.queue.is_busy:
            raise RuntimeError("This copy would overtake a call that is still queued")
        return self.as_subclass(Tensor)


class Flat:
    """A flattener or a packer, for inputs and outputs that are flat already."""

    layout: Sequence[int] = ()
    exclude = None

    def __call__(self, tensors: Any) -> Any:
        return tensors


def generate_hlo(module: Any, inputs: dict[str, Tensor], **_: Any) -> Any:
    with xla_faults.untied(module):
        recording = record(module, inputs)
    content = pickle.dumps(recording)
    traits = {
        "static": True,
        "exact": b"exact_sampler" in content,
        "sampler": any(step[0] == xla_faults.SDK_TOP_K for step in recording.steps),
    }
    weights = [name for name in recording.named if name not in recording.new_states]
    traced = protos.graph(weights, filter(traits.get, traits), content)
    traced.metaneff, traced.flattener, traced.packer = protos.Message(), Flat(), Flat()
    return traced


class SPMDModel:
    def __init__(self, neff: bytes, metaneff: bytes, local_ranks: int, world_size: int) -> None:
        hlo = pickle.loads(neff)
        self._recording = pickle.loads(hlo.recording)
        self._rewrites = {name: hlo.rewrites.get(name, 0) for name in hlo.weights}

    def initialize(self, states: Ranked, weights: Ranked, start_rank: int) -> None:
        faults.reached("load")
        for table in weights:
            if missing := self._rewrites.keys() - table.keys():
                raise RuntimeError(f"The graph reads {min(missing)}, which was not supplied")
        self._states, self._weights = states, weights
        self._queue = _queues.setdefault(id(weights), AsyncQueue())
        if not any(states):  # NxD's own initializer puts them on a device. This list is its own.
            forms = {name: self._recording.named[name][1:] for name in self._recording.new_states}
            states[:] = [
                {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in forms.items()}
                for _ in weights
            ]
        if missing := self._recording.new_states.keys() - states[0].keys():
            raise RuntimeError(f"NxD makes only the first graph's states, and not {min(missing)}")
        self._guard_states()

    def forward_ranked(self, ranked: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
        return [[each.as_subclass(DeviceTensor) for each in rank] for rank in self._run(ranked)]

    def forward_async(self, ranked: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
        return self._queue.add(self._run(ranked))

    def _run(self, ranked: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
        faults.reached("graph")
        made = Exchange(len(ranked)).run(
            lambda rank: self._recording.replay(ranked[rank], self._read(rank), self._states[rank])
        )
        self._guard_states()
        return [wrong.tower_outputs(self._recording.named, each) for each in made]

    def _guard_states(self) -> None:
        for state in self._states:
            state.update({name: State.of(each, self._queue) for name, each in state.items()})

    def _read(self, rank: int) -> dict[str, Tensor]:
        table = self._weights[rank]
        return {name: layout.as_read(table[name], count) for name, count in self._rewrites.items()}


def install() -> None:
    """Saving goes through TorchScript and the SDK's C++ classes, so here it is a pickle."""
    from neuronx_distributed import NxDModel

    torch.classes.neuron.LayoutTransformation = layout.LayoutTransformation
    torch.classes.neuron.SPMDModel = SPMDModel
    torch.ops.neuron._parallel_load = list
    NxDModel.save = lambda self, path: Path(path).write_bytes(pickle.dumps(self))
    NxDModel.load = staticmethod(lambda path: pickle.loads(Path(path).read_bytes()))
