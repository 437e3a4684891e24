"""The base class for a loaded NxDI model, with either a slot cache or a paged cache."""

from __future__ import annotations

from typing import Any

import torch

from vllm_neuron.device.interface import Capabilities, GraphCounts
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.nxdi.calls import Calls
from vllm_neuron.frameworks.nxdi.lora import AdapterTable
from vllm_neuron.model.architecture import Shape
from vllm_neuron.model.config import load_config


class Loaded:
    """Takes its capabilities from the model's NeuronConfig, which says what was really built."""

    calls_class = Calls

    def __init__(self, model: Any, spec: Spec, cached_tokens: int, verifies: bool) -> None:
        config = model.neuron_config
        sampler = config.on_device_sampling_config
        top_k = 0
        if sampler:
            samples_randomly = sampler.dynamic and not sampler.deterministic and sampler.global_topk
            top_k = sampler.global_topk if samples_randomly else 1
        self.capabilities = Capabilities(
            cache_bytes=Shape.of(spec.model).cache_bytes(spec.dtype, spec.tp, cached_tokens),
            max_top_k=top_k,
            returns_logits=not sampler or config.output_logits,
            feeds_back_tokens=config.async_mode,
            verifies_drafts=verifies,
            has_8_bit_weights=bool(config.quantized),
            has_8_bit_cache=bool(spec.overrides.get("kv_cache_quant")),
        )
        self.slots: int = config.batch_size
        self._model = model
        self.graph_counts = GraphCounts()
        self._calls = self.calls_class(model, load_config(spec.model).vocab_size, self.graph_counts)
        self._adapters = AdapterTable(model, spec) if spec.lora else None

    def set_adapter(self, index: int, path: str | None) -> None:
        if self._adapters is None:
            raise UnsupportedError("LoRA is not enabled. Start with --enable-lora.")
        self._calls.wait()
        self._adapters.write(index + 1, path)

    def clear_cache(self) -> None:
        self._calls.forget()
        for state in self._model.traced_model.nxd_model.state:
            for tensor in state.values():
                tensor.copy_(torch.zeros(tensor.shape, dtype=tensor.dtype))

    def close(self) -> None:
        self._calls.forget()
        self._model.traced_model = None
        for graph in self._model.models:
            graph.model = None
