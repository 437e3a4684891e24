"""Estimates the memory that static graphs take on each core, or in CPU mode on the host."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.memory.estimate import MemoryEstimate, sampler_state_bytes
from vllm_neuron.frameworks.memory.loaded_graphs import CacheRead, Layers
from vllm_neuron.frameworks.runtime import mask_graphs
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket
from vllm_neuron.frameworks.static import support
from vllm_neuron.frameworks.static.graph.attention.layout import PlacedLayer
from vllm_neuron.frameworks.static.graph.layer_caches import cache_layout
from vllm_neuron.frameworks.static.graph.layers import int8
from vllm_neuron.frameworks.static.graph.layers.lora import AdapterTable
from vllm_neuron.frameworks.static.graph.parallel import sharding, stage
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.frameworks.static.graph.pooler_shapes import PoolerShapes
from vllm_neuron.frameworks.static.graph.prepare import prepared_meta_model
from vllm_neuron.frameworks.static.graph.recurrent_states import StateRows
from vllm_neuron.frameworks.static.graph.shapes import GraphShapes, scratch_block
from vllm_neuron.frameworks.static.graph.sizeless import remembered
from vllm_neuron.model.architecture import ModelDims, itemsize


class StaticEstimate(MemoryEstimate):
    def __init__(self, part: GraphSpec) -> None:
        self._model, self._shape = prepared_meta_model(part), ModelDims.of(part.model)
        plan, size = sharding.plan_of(part), itemsize(part.dtype)
        self.weights, self.layers = remembered(part, "held", lambda: _held(part))
        if part.task.generates:
            layout = cache_layout(part)
            layers, reads = layout.layers, tuple(map(_cache_read, layout.attending))
            self.per_token = sum(each.cache.bytes_per_token // each.sharers for each in layers)
        else:  # On a core its activations are in the scratchpad. On the host they count as a layer.
            reads = ()
            self.per_token = self._shape.kv_heads * self._shape.cached_width * size * part.cpu
        self._adapters = AdapterTable(part, plan).bytes_per_core if part.lora else 0
        self.layers = replace(self.layers, reads=reads)

    def cache(self, part: GraphSpec) -> int:
        if not part.task.generates:
            return super().cache(part)
        layout, blocks = cache_layout(part), scratch_block(part) + 1
        scales = 8 * len(layout.layers) if part.cache_dtype else 0
        states = len(StateRows(part)) * layout.bytes_per_slot
        return blocks * layout.bytes_per_block + states + scales

    def adapters(self, part: GraphSpec) -> int:
        return self._adapters

    def buffers(self, part: GraphSpec) -> int:
        """A core is counted with the whole vocabulary, since some models cannot split it."""
        rank = 4 * support.reads_rank(part)
        if not support.has_exact_sampler(part):
            return rank
        vocabulary: int = self._model.config.get_text_config().vocab_size
        kept = mask_graphs.kept_bytes(part, vocabulary)
        return sampler_state_bytes(part, vocabulary) + kept + rank

    def graphs(self, part: GraphSpec) -> list[Bucket]:
        if not part.task.generates:
            return [Bucket("embed", *each) for each in PoolerShapes(part).batches]
        shapes = GraphShapes(part)
        return list(map(Bucket._make, shapes.graphs() + shapes.drafters() + shapes.crosses))

    def slot_cache_positions(self, part: GraphSpec) -> int:
        """Only a pooling model asks, whose activations count as its cache in CPU mode."""
        return max(each.rows * each.width for each in PoolerShapes(part).batches)


def _cache_read(layer: PlacedLayer) -> CacheRead:
    (heads, key), (_, value) = layer.cache.shapes
    window = layer.cache.locality.size if layer.is_local else 0
    return CacheRead(heads, key + value, window, layer.sharers)


def _held(part: GraphSpec) -> tuple[int, Layers]:
    """Returns the bytes of a core's weights, and the sizes of its layers."""
    model, is_owned = prepared_meta_model(part), stage.owns(part)
    weights = _weights(model, sharding.plan_of(part), part)
    held = (pair for pair in model.named_parameters() if is_owned(pair[0]))
    widths = model.config.get_text_config().hidden_size, ModelDims.of(part.model).heads
    return sum(size for name, size in weights if is_owned(name)), Layers.of(held, *widths, part.tp)


def _weights(model: Any, plan: Plan, part: GraphSpec) -> Iterator[tuple[str, int]]:
    """The tracer unties parameters, so on a core a tied output head is a tensor of its own."""
    input_dims = int8.input_dims(model) if part.quantization else {}
    parameters = model.named_parameters(remove_duplicate=part.cpu and not part.stages)
    for name, tensor in *parameters, *model.named_buffers():
        shape = plan.shape(name, tensor)
        count = math.prod(shape)
        if name in input_dims:
            yield name, count + count // shape[input_dims[name]] * tensor.element_size()
        else:
            yield name, count * tensor.element_size()
