"""Runs a program's modules eagerly, a thread for each rank."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock

import faults
import torch
from torch import Tensor

from nxdi_on_cpu import wrong
from nxdi_on_cpu.layout import RelaidWeight
from nxdi_on_cpu.operators import XlaTypes
from nxdi_on_cpu.program import Program, shapes_of
from nxdi_on_cpu.ranks import Exchange, this_rank
from nxdi_on_cpu.tracing import LoneRank, ShapesOnly
from nxdi_on_cpu.world import World


class DeviceTensor(Tensor):
    """An asynchronous result; NxDI recognises these by their device type."""

    device = torch.device("privateuseone")

    call: Call | None = None

    def cpu(self, *_: Any, **__: Any) -> Tensor:
        if self.call and self.call.is_overwritten:
            raise RuntimeError("Two later calls have been launched, and have reused this buffer")
        if self.call:
            self.call.is_awaited = True
        return self.as_subclass(Tensor)

    def __getitem__(self, index: Any) -> Tensor:
        part = super().__getitem__(index)
        part.call = self.call
        return part


class Call:
    is_overwritten = is_awaited = False
    ready_at = 0.0  # Only the simulated clock sets this.


class AsyncQueue:
    """The runtime holds two asynchronous calls, so a third takes the first's buffers."""

    def __init__(self) -> None:
        self._calls: list[Call] = []

    @property
    def is_busy(self) -> bool:
        """Calls end in order, and the host knows of that only by reading an output."""
        return bool(self._calls) and not self._calls[-1].is_awaited

    def add(self, outputs: list[list[Tensor]]) -> list[list[Tensor]]:
        self._calls.append(call := Call())
        if len(self._calls) > 2:
            self._calls.pop(0).is_overwritten = True
        on_device = [[each.as_subclass(DeviceTensor) for each in rank] for rank in outputs]
        for rank in on_device:
            for tensor in rank:
                tensor.call = call
        return on_device


class Runtime:
    """A loaded program, found at ``model.traced_model``."""

    def __init__(self, program: Program) -> None:
        from neuronx_distributed.parallel_layers import parallel_state
        from neuronx_distributed.utils.model_utils import init_on_device

        self.nxd_model = self
        self.weights: list[dict[str, Tensor]] = []
        self.state: list[dict[str, Tensor]] = []  # KV cache and other aliased tensors
        self.last_graph: tuple[str, int] | None = None  # Tag and bucket index, for tests.
        self.output_counts: dict[str, int] = {}  # Of the graphs that were traced, by tag.
        self._program = program
        self._queue = AsyncQueue()
        self._calls: Counter[int] = Counter()
        self._groups = dict(vars(parallel_state))
        self._ranks = [copy.deepcopy(program.recipes) for _ in range(program.world_size)]
        with self._parallel(), init_on_device(torch.device("meta"), False, True):
            parallel_state.initialize_model_parallel(**program.layout, skip_collective_init=True)
            parallel_state.set_aot_mode(True)
            if program.extra_groups:
                program.extra_groups()
            for graphs in self._ranks:
                for graph in graphs.values():
                    graph.load_module()
            self._groups = dict(vars(parallel_state))

    @contextmanager
    def _parallel(self) -> Iterator[None]:
        """Swap in this program's process groups; the caller's own stay untouched."""
        from neuronx_distributed.parallel_layers import parallel_state

        outside = dict(vars(parallel_state))
        vars(parallel_state).update(self._groups)
        try:
            with mock.patch.object(torch, "distributed", World(self._program.world_size)):
                yield
        finally:
            vars(parallel_state).update(outside)

    def module(self, tag: str) -> Any:
        return self._ranks[0][tag].module

    def parameters(self, tag: str) -> dict[str, Tensor]:
        return dict(self.module(tag).named_parameters())

    def trace(self, tag: str, bucket: int, example: Sequence[Tensor]) -> set[str]:
        """Runs a graph on shapes alone, before any weights. Returns the kinds of its kernels."""
        from neuronx_distributed.parallel_layers import parallel_state

        def run() -> set[str]:
            this_rank.index, this_rank.exchange = 0, LoneRank(len(self._ranks))
            this_rank.rng, this_rank.launched = None, set()
            module, aliases = self._ranks[0][tag].get(bucket)
            with torch.no_grad(), XlaTypes(), ShapesOnly(), _autocast_anywhere():
                outputs = module(*(each.to("meta") for each in example))
            _check_aliases(outputs, aliases)
            count = 1 if isinstance(outputs, Tensor) else len(outputs)
            self.output_counts[tag] = count - len(aliases)
            return this_rank.launched

        try:
            with self._parallel(), ThreadPoolExecutor(1) as pool:
                return pool.submit(run).result()
        except Exception:  # NxD leaves its process groups set up when a trace fails.
            vars(parallel_state).update(self._groups)
            raise

    def initialize(self, checkpoints: list[dict[str, Tensor]], start_rank: Tensor) -> None:
        """Bind each rank's weights and zeroed state, by name, to all of its graphs."""
        faults.reached("load")
        self.weights = [{k: v.detach().clone() for k, v in c.items()} for c in checkpoints]
        self.state = [{} for _ in checkpoints]
        for graphs, weights, state in zip(self._ranks, self.weights, self.state, strict=True):
            for index, graph in enumerate(graphs.values()):
                module, aliases = graph.get(0)
                for name, param in list(module.named_parameters()):
                    if param in aliases:
                        if index and name not in state:
                            raise RuntimeError(f"NxD makes only the first graph's state: no {name}")
                        value = state.setdefault(name, torch.zeros_like(param, device="cpu"))
                    elif name in weights and not weights[name].is_meta:
                        value = weights[name]
                    elif name.endswith(".rank"):
                        continue  # Models that never read a rank table do not ship one.
                    else:
                        raise RuntimeError(f"The checkpoint has no data for {name}")
                    if (value.shape, value.dtype) != (param.shape, param.dtype):
                        raise RuntimeError(f"{name} does not fit the compiled shape or dtype")
                    bound = torch.nn.Parameter(value, requires_grad=False)
                    vars(bound).update(vars(param))
                    owner, _, leaf = name.rpartition(".")
                    module.get_submodule(owner)._parameters[leaf] = bound
            for name in self._program.relaid & weights.keys():
                weights[name] = weights[name].as_subclass(RelaidWeight)

    def __call__(self, *inputs: Tensor) -> Tensor | list[Tensor]:
        return self.forward(inputs)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor | list[Tensor]:
        outputs = self._run([inputs] * len(self._ranks))[0]
        return outputs[0] if len(outputs) == 1 else outputs

    def forward_async(self, ranked: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
        """Same results as on a device, but finished by the time it returns."""
        return self._queue.add(self._run(ranked))

    forward_ranked = forward_async

    def _run(self, ranked: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
        shapes = shapes_of(ranked[0])
        if shapes not in self._program.routes:
            raise ValueError(f"No graph was compiled for input shapes {shapes}")
        tag, bucket, dtypes = self._program.routes[shapes]
        if [t.dtype for t in ranked[0]] != dtypes:
            raise TypeError(f"{tag} was compiled for {dtypes}, not {[t.dtype for t in ranked[0]]}")
        if [shapes_of(each) for each in ranked] != [shapes] * len(self._ranks):
            raise ValueError(f"{tag} needs inputs of the same shapes for each of its ranks")
        self.last_graph = tag, bucket
        faults.reached(f"graph {tag}")
        seed = self._seed(ranked[0][0])

        def run_rank(index: int) -> list[Tensor]:
            this_rank.rng = torch.Generator().manual_seed(seed)
            this_rank.target = self._program.target
            module, aliases = self._ranks[index][tag].get(bucket)
            inputs = wrong.inputs(tag, ranked[index])
            outputs = _execute(module, aliases, inputs)
            return wrong.outputs(tag, self._program.recipes[tag].config, inputs, outputs)

        with self._parallel():
            return Exchange(len(ranked)).run(run_rank)

    def _seed(self, ids: Tensor) -> int:
        """Callers cannot seed a device, but a test must draw the same numbers in every run.

        Only calls with the same tokens affect each other, since the number of calls in the warm-up
        depends on the clock.
        """
        tokens = hash(tuple(ids.as_subclass(Tensor).flatten().tolist()))
        self._calls[tokens] += 1
        return hash((tokens, self._calls[tokens]))


def _execute(module: Any, aliases: dict[Tensor, int], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run one graph. Aliased outputs overwrite their state; the rest are returned."""
    with torch.inference_mode():
        with XlaTypes():
            outputs = module(*(t.as_subclass(Tensor).clone() for t in inputs))
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        _check_aliases(outputs, aliases)
        for state, index in aliases.items():
            state.copy_(outputs[index])
    return [t.clone() for index, t in enumerate(outputs) if index not in aliases.values()]


def _check_aliases(outputs: Sequence[Tensor], aliases: dict[Tensor, int]) -> None:
    for state, index in aliases.items():
        if outputs[index].shape != state.shape:
            raise ValueError(f"Output {index} does not fit the state that it aliases")


def _autocast_anywhere() -> Any:
    """Rotary embeddings switch autocast off for their input's device, which "meta" refuses."""
    real = torch.autocast

    def autocast(device_type: str, *args: Any, **kwargs: Any) -> Any:
        return real("cpu" if device_type == "meta" else device_type, *args, **kwargs)

    return mock.patch.object(torch, "autocast", autocast)
