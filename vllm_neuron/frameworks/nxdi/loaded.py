"""The base class for a loaded NxDI model, with either a slot cache or a paged cache."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from neuronx_distributed_inference.modules.async_execution import AsyncTensorWrapper

from vllm_neuron.device.interface import Capabilities, GraphCounts, Pending, Row
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.nxdi import fp8_cache, masking, warm_up
from vllm_neuron.frameworks.nxdi.calls import Calls, Output
from vllm_neuron.frameworks.nxdi.lora import AdapterTable
from vllm_neuron.frameworks.runtime import clearing, exact_sampler, mask_graphs
from vllm_neuron.frameworks.runtime.call_queue import ASYNC_CALLS, CallQueue
from vllm_neuron.frameworks.runtime.rows import StepCalls, take
from vllm_neuron.model.architecture import ModelDims

KEYS_AND_VALUES = "past_key_values"  # The name of each layer's cache in NxDI's state has this.


class Loaded:
    """Takes its capabilities from the model's NeuronConfig, which says what was really built."""

    calls_class = Calls

    def __init__(self, model: Any, spec: GraphSpec, cached_tokens: int, verifies: bool) -> None:
        config = model.neuron_config
        sampler = config.on_device_sampling_config
        top_k = 0
        if sampler:
            samples_randomly = sampler.dynamic and not sampler.deterministic and sampler.global_topk
            top_k = sampler.global_topk if samples_randomly else 1
        self.graph_counts = GraphCounts()
        self._calls = self.calls_class(model, spec, self.graph_counts)
        self.queue = CallQueue(ASYNC_CALLS if config.async_mode else 1)
        self._choice = warm_up.bucket_choice(model)
        self._masking = masking.of(model)
        has_exact_sampler = self._calls.layout.has_exact_sampler
        has_8_bit_cache = fp8_cache.is_set_by(vars(config))
        cache_dtype = "int8" if has_8_bit_cache else spec.dtype
        self.capabilities = Capabilities(
            cache_bytes=ModelDims.of(spec.model).cache_bytes(cache_dtype, spec.tp, cached_tokens),
            max_top_k=top_k,
            returns_logits=self._calls.layout.has_logits,
            feeds_back_tokens=config.async_mode,
            keeps_last_tokens=config.async_mode and has_exact_sampler,
            has_exact_sampler=has_exact_sampler,
            applies_masks=self._masking is not None,
            verifies_drafts=verifies,
            can_choose_graphs=self._choice.has_several_sizes,
            has_8_bit_weights=bool(config.quantized),
            has_8_bit_cache=has_8_bit_cache,
        )
        self.slots: int = config.batch_size
        self._model = model
        self._adapters = AdapterTable(model, spec) if spec.lora else None

    def prepare(self, rows: Sequence[Row]) -> None:
        if sizes := self._calls.sizes:
            state = self._model.traced_model.nxd_model.state
            exact_sampler.restart_counts(rows, state, sizes, self.queue.wait)

    def sample(self, rows: list[Row]) -> Pending:
        assert self._masking
        graphs, step = self._masking, StepCalls(self.queue)
        bucket = mask_graphs.choose(graphs.spec, rows, self._choice, self.graph_counts)
        indices = {row.slot: index for index, row in enumerate(rows)}

        def launch() -> Output:
            raw = AsyncTensorWrapper(graphs.launch(bucket, rows), batch_padded=False, on_cpu=False)
            return Output(raw, self._calls.layout)

        step.start(rows, launch, lambda output, row: take(output, indices[row.slot], row))
        return partial(step.results, rows)

    def set_adapter(self, index: int, path: str | None) -> None:
        if self._adapters is None:
            raise UnsupportedError("LoRA is not enabled. Start with --enable-lora.")
        self.queue.wait()
        self._adapters.write(index + 1, path)

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        self.queue.abandon()
        self._calls.forget()
        for state in self._model.traced_model.nxd_model.state:
            for name, tensor in state.items():
                if blocks is not None and KEYS_AND_VALUES in name:  # The last block takes padding.
                    clearing.clear_blocks([tensor], [*blocks, len(tensor) - 1])
                else:
                    clearing.clear(tensor)

    def close(self) -> None:
        self.queue.abandon()
        self._calls.forget()
        self._model.traced_model = None
        for graph in self._model.models:
            graph.model = None
