"""How much memory a Spec takes on each core.

The tensors are counted exactly: weights, adapters, the cache and other buffers. What the loaded
graphs take beside them is estimated in memory/loaded_graphs.py.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from vllm_neuron import frameworks
from vllm_neuron.device.spec import GraphSpec, Spec
from vllm_neuron.frameworks.memory.estimate import MemoryEstimate
from vllm_neuron.frameworks.memory.loaded_graphs import RUNTIME_BYTES
from vllm_neuron.model.checkpoint import Checkpoint


@dataclass(frozen=True)
class Footprint:
    """The bytes that a Spec takes on each core, or in CPU mode on the host.

    For a whole pipeline, these are the bytes of its fullest stage.
    """

    weights: int
    adapters: int
    cache: int
    buffers: int
    graphs: int  # Their code, their spill rings and their scratchpad, and the runtime's own needs.

    @classmethod
    def of(cls, spec: Spec) -> Footprint:
        return Estimator(spec).footprint(spec)

    @property
    def total(self) -> int:
        """The bytes of all tensors, which ``gpu_memory_utilization`` limits."""
        return self.weights + self.adapters + self.cache + self.buffers

    @property
    def with_graphs(self) -> int:
        return self.total + self.graphs


class Estimator:
    """Reads a Spec's models once, and can then quickly give the Footprint for other sizes."""

    def __init__(self, spec: Spec) -> None:
        framework = frameworks.get(spec.framework)
        self._by_stage = [
            [framework.memory_estimate(model, part) for model, part in _models(stage)]
            for stage in spec.by_stage()
        ]
        self.estimates = self._by_stage[0]
        self.weights = max(sum(each.weights for each in stage) for stage in self._by_stage)
        self._graphs: dict[tuple[object, ...], int] = {}
        self._footprints: dict[tuple[object, ...], list[Footprint]] = {}

    def footprint(self, spec: Spec) -> Footprint:
        return max(self.by_stage(spec), key=lambda each: each.with_graphs)

    def by_stage(self, spec: Spec) -> list[Footprint]:
        """``spec`` may differ from the constructor's only in its length, slots and paging."""
        if (key := (spec.max_len, spec.slots, spec.paging)) not in self._footprints:
            self._footprints[key] = list(map(self._of_stage, self._by_stage, spec.by_stage()))
        return self._footprints[key]

    def _of_stage(self, estimates: list[MemoryEstimate], spec: Spec) -> Footprint:
        estimated = list(zip(estimates, (part for _, part in _models(spec)), strict=True))
        # Listing the graphs is slow, and the number of blocks does not change them.
        paging = spec.paging and replace(spec.paging, num_blocks=0)
        key = spec.stage, spec.max_len, spec.slots, paging
        if key not in self._graphs:
            # One of AWS's builds has buckets of its own, and costs no compile to try.
            self._graphs[key] = 0 if spec.cpu or spec.adopted else _graph_bytes(estimated)
        return Footprint(
            weights=sum(estimate.weights for estimate, _ in estimated),
            adapters=sum(estimate.adapters(part) for estimate, part in estimated),
            cache=sum(estimate.cache(part) for estimate, part in estimated),
            buffers=sum(estimate.buffers(part) for estimate, part in estimated),
            graphs=self._graphs[key],
        )


def most_instructions(spec: Spec) -> int:
    """Returns the estimate for the largest graph whose size follows the length and the slots."""
    framework, most = frameworks.get(spec.framework), 0
    for model, part in (each for stage in spec.by_stage() for each in _models(stage)):
        if not part.is_tower:
            estimate = framework.memory_estimate(model, part)
            most = max(most, *(estimate.instructions(each, part) for each in estimate.graphs(part)))
    return most


def _graph_bytes(estimated: list[tuple[MemoryEstimate, GraphSpec]]) -> int:
    """All the graphs on a core share one scratchpad, even those of different models."""
    code = scratchpad = 0
    for memory_estimate, part in estimated:
        for graph in memory_estimate.graphs(part):
            code += memory_estimate.layers.code_bytes(graph)
            scratchpad = max(scratchpad, memory_estimate.scratchpad(graph, part))
    return RUNTIME_BYTES + code + scratchpad


def _models(spec: Spec) -> Iterator[tuple[Checkpoint, GraphSpec]]:
    """Yields each model with the part that holds it. The fused graph has its own copy of both."""
    for part in (spec.parts() if spec.cpu else spec.compiled_parts()).values():
        yield part.model, part
        if part.is_fused:
            yield part.draft, part


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
