"""Adapter tables on a static model's linear layers. Each batch row gathers its own adapter."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.peft import adaptable, read_adapter
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.static.attention import current


class AdapterTable:
    """Row 0 stays zero: the base model."""

    def __init__(self, model: Any, spec: Spec) -> None:
        assert spec.lora is not None
        self._model = model
        self._max_rank = rank = spec.lora.max_rank
        self._layers = adaptable(spec)
        rows, dtype = spec.lora.table_size + 1, getattr(torch, spec.dtype)
        for name, (inputs, outputs) in self._layers.items():
            layer = model.get_submodule(name)
            layer.register_buffer("lora_down", torch.zeros(rows, inputs, rank, dtype=dtype), False)
            layer.register_buffer("lora_up", torch.zeros(rows, rank, outputs, dtype=dtype), False)
            layer.register_forward_hook(_add_adapter)

    def write(self, row: int, path: str | None) -> None:
        adapter = read_adapter(path, self._layers, self._max_rank) if path else {}
        for name in self._layers:
            layer = self._model.get_submodule(name)
            layer.lora_down[row] = layer.lora_up[row] = 0
            if name in adapter:
                down, up = adapter[name]
                layer.lora_down[row, :, : len(down)] = down.T
                layer.lora_up[row, : len(down)] = up.T


def _add_adapter(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    adapters = current.get().adapters
    rows = inputs[0].reshape(len(adapters), -1, inputs[0].shape[-1])
    change: Tensor = rows @ layer.lora_down[adapters] @ layer.lora_up[adapters]
    return output + change.reshape(output.shape)
