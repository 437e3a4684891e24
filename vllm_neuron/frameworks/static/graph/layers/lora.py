"""LoRA for the static graphs.

Each adapted linear layer holds a table of adapters, from which each batch row gathers its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.static.graph.context import current
from vllm_neuron.frameworks.static.graph.layers import linear
from vllm_neuron.frameworks.static.graph.parallel import stage
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.model.peft import Factors, adaptable, read_adapter


class AdapterTable:
    """Creates the adapter tables and their rows. Row 0 stays zero, and serves the base model."""

    def __init__(self, spec: GraphSpec, plan: Plan) -> None:
        assert spec.lora is not None
        self._spec, self._plan = spec, plan
        self._max_rank, self._rows = spec.lora.max_rank, spec.lora.table_size + 1
        self._adaptable, is_owned = adaptable(spec.model, spec.lora_modules), stage.owns(spec)
        self._layers = {name: sizes for name, sizes in self._adaptable.items() if is_owned(name)}

    def attach(self, decoder: Any) -> None:
        """Adds empty tables to the decoder's layers, and hooks that apply them."""
        for name, by_rank in self.empty():
            owner, _, leaf = name.rpartition(".")
            decoder.get_submodule(owner).register_parameter(
                leaf, torch.nn.Parameter(by_rank[0], False)
            )
        for name in self._layers:
            decoder.model.get_submodule(name).register_forward_hook(_add_adapter)

    def empty(self) -> Iterator[tuple[str, list[Tensor]]]:
        """Yields each table's name, with a table of zeros for each rank."""
        for name, by_rank in self.rows(None):
            yield name, [row.new_zeros(self._rows, *row.shape) for row in by_rank]

    def rows(self, path: str | None) -> Iterator[tuple[str, list[Tensor]]]:
        """Yields each table's name, with each rank's row for the adapter at ``path``."""
        return self.rows_of(read_adapter(path, self._adaptable, self._max_rank) if path else {})

    def rows_of(self, adapter: Mapping[str, Factors]) -> Iterator[tuple[str, list[Tensor]]]:
        dtype, tp = getattr(torch, self._spec.dtype), self._spec.tp
        for name, (inputs, outputs) in self._layers.items():
            down = torch.zeros(inputs, self._max_rank, dtype=dtype)
            up = torch.zeros(self._max_rank, outputs, dtype=dtype)
            if factors := adapter.get(name):
                down[:, : len(factors.down)], up[: len(factors.down)] = factors.down.T, factors.up.T
            cut = (
                None if name in self._plan.joined else self._plan.sharded_dims.get(f"{name}.weight")
            )
            # A weight is [outputs, inputs], and these matrices are its transposed factors.
            for leaf, matrix, dim in ("down", down, 0), ("up", up, 1):
                by_rank = [
                    cut.shard.take(matrix, dim, rank) if cut and cut.dim != dim else matrix
                    for rank in range(tp)
                ]
                yield f"model.{name}.lora_{leaf}", by_rank


def random_adapter(spec: GraphSpec, seed: int) -> dict[str, Factors]:
    """Returns an adapter for a check, which changes every layer that takes one, if any does."""
    if not spec.lora:
        return {}
    chance, rank = torch.Generator().manual_seed(seed), spec.lora.max_rank
    return {
        name: Factors(
            torch.randn(rank, inputs, generator=chance) / inputs**0.5,
            torch.randn(outputs, rank, generator=chance) / rank,
        )
        for name, (inputs, outputs) in adaptable(spec.model, spec.lora_modules).items()
    }


def _add_adapter(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    adapters = current.get().inputs.adapters
    rows = inputs[0].reshape(len(adapters), -1, inputs[0].shape[-1])
    low_rank = linear.summed(layer, rows @ layer.lora_down.index_select(0, adapters))
    change: Tensor = low_rank @ layer.lora_up.index_select(0, adapters)
    return output + change.reshape(output.shape)
