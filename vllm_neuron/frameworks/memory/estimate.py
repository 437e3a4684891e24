"""What each core holds of one model, in bytes: its weights, adapters, cache and graphs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.memory.loaded_graphs import CacheRead, Layers
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket
from vllm_neuron.model.architecture import ModelDims, is_recurrent, itemsize


class MemoryEstimate(ABC):
    """An estimate of the bytes that one model takes on each core.

    It reads the model once, so that many sizes can then be tried quickly. The methods take the
    part again, with whatever length, number of slots and paging are being tried.
    """

    weights: int
    per_token: int  # The bytes of one position's keys and values.
    layers: Layers

    def cache(self, part: GraphSpec) -> int:
        if part.paging:  # There is one extra block, to which padding is written.
            return self.per_token * (part.paging.num_blocks + 1) * part.paging.block_size
        return self.per_token * self.slot_cache_positions(part)

    @abstractmethod
    def slot_cache_positions(self, part: GraphSpec) -> int:
        """Returns how many positions a core holds if the part has a slot cache."""

    def adapters(self, part: GraphSpec) -> int:
        return 0

    def buffers(self, part: GraphSpec) -> int:
        """Returns the bytes of the other tensors that stay on a core between calls."""
        return 0

    def graphs(self, part: GraphSpec) -> list[Bucket]:
        """Returns the graphs that are loaded for this model."""
        return []

    def instructions(self, graph: Bucket, part: GraphSpec) -> int:
        """Without ``layers.reads``, every layer is taken to attend to the whole context."""
        layers = self.layers
        if not (layers.reads or is_recurrent(part.model)):
            shape = ModelDims.of(part.model)
            read = CacheRead(shape.kv_heads_per_core(part.tp), shape.cached_width, 0, 1)
            layers = replace(layers, reads=(read,) * (layers.dense + layers.with_experts))
            graph = graph._replace(context_len=max(graph.context_len, graph.width))
        return layers.instructions(graph)

    def scratchpad(self, graph: Bucket, part: GraphSpec) -> int:
        """Returns the bytes of scratchpad that one of those graphs needs."""
        tokens = graph.batch * graph.width
        return self.layers.scratchpad_bytes(graph, itemsize(part.dtype), self.per_token, tokens)


def sampler_state_bytes(part: GraphSpec, width: int) -> int:
    """Returns the bytes of the exact sampler's state, on a core that has ``width`` tokens."""
    return (part.slots + 1) * (width + 1) * 4
