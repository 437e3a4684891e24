"""LoRA for the static graphs.

Each adapted layer holds a table of adapters, from which each batch row gathers its own.
layers/expert_lora.py applies the tables of routed experts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import AdapterError
from vllm_neuron.frameworks.static.graph.context import current
from vllm_neuron.frameworks.static.graph.layers import linear
from vllm_neuron.frameworks.static.graph.parallel import stage
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan, ShardedDim
from vllm_neuron.model.peft import EMBEDDING, HEAD, Factors, adaptable, read_adapter


class _Table(NamedTuple):
    """The table of one of a layer's two factors. It holds them transposed."""

    name: str
    layer: str
    side: int  # The factor's index in Factors.
    shape: list[int]  # That of a whole row, which ``cut`` may divide among the cores.
    cut: ShardedDim | None


class AdapterTable:
    """Creates the adapter tables and their rows. Row 0 stays zero, and serves the base model."""

    def __init__(self, spec: GraphSpec, plan: Plan) -> None:
        assert spec.lora is not None
        self._plan, self._dtype = plan, getattr(torch, spec.dtype)
        self._max_ranks, self._rows = spec.lora.max_ranks, spec.lora.table_size + 1
        self._adaptable = adaptable(spec.model, spec.lora_modules)
        self._layers = list(filter(stage.owns(spec), self._adaptable))
        self._tables = [each for layer in self._layers for each in self._tables_of(layer)]

    def _tables_of(self, layer: str) -> Iterator[_Table]:
        """The factor on the side by which the layer is split is split too. The other is whole."""
        if stack := self._adaptable.stacks.get(layer):
            prefix, cut = f"{layer}_", self._plan.sharded_dims.get(layer)
            inputs_dim = 1 if stack.is_transposed else 2
        else:
            prefix, cut = f"{layer}.", self._plan.sharded_dims.get(f"{layer}.weight")
            inputs_dim = 0 if self._adaptable.kinds[layer] == EMBEDDING else 1
        for side, shape in enumerate(self._adaptable.shapes(layer, *self._max_ranks)):
            own = None
            if cut and side == (cut.dim != inputs_dim):
                own = ShardedDim(len(shape) - 2 + side, cut.shard)
            name = f"model.{prefix}lora_{Factors._fields[side]}"
            yield _Table(name, layer, side, [*shape[:-2], shape[-1], shape[-2]], own)

    @property
    def bytes_per_core(self) -> int:
        values = sum(math.prod(_share(each)) for each in self._tables)
        return int(self._rows * values * self._dtype.itemsize)

    def attach(self, decoder: Any) -> None:
        """Adds empty tables to the decoder's layers, and hooks that apply them."""
        for name, by_rank in self.empty():
            owner, _, leaf = name.rpartition(".")
            decoder.get_submodule(owner).register_parameter(
                leaf, torch.nn.Parameter(by_rank[0], False)
            )
        layers = self._adaptable
        for name in (each for each in self._layers if each not in layers.stacks):
            layer, kind = decoder.model.get_submodule(name), layers.kinds[name]
            if name in layers.optional and kind not in (EMBEDDING, HEAD):
                layer.forward = MethodType(_route, layer)
            else:  # It must come before the hooks that join the cores' shares or put in an image.
                hook = _add_to_embeddings if kind == EMBEDDING else _add_adapter
                layer.register_forward_hook(hook, prepend=True)

    def empty(self) -> Iterator[tuple[str, list[Tensor]]]:
        """Yields each table's name, with a table of zeros for each rank."""
        for table in self._tables:
            count = self._plan.tp if table.cut else 1  # The ranks share a whole one on the host.
            made = [
                torch.zeros(self._rows, *_share(table), dtype=self._dtype) for _ in range(count)
            ]
            yield table.name, made * (self._plan.tp // count)

    def rows(self, path: str | None) -> Iterator[tuple[str, list[Tensor]]]:
        """Yields each table's name, with each rank's row for the adapter at ``path``."""
        adapter = read_adapter(path, self._adaptable, *self._max_ranks) if path else {}
        # Other requests multiply an expert's tables by zero, which would not cancel an infinity.
        largest = torch.finfo(self._dtype).max
        if any(each.abs().max() > largest for factors in adapter.values() for each in factors):
            raise AdapterError(
                f"The LoRA adapter at {path} cannot be used: its weights overflow {self._dtype}. "
                "Pass --dtype bfloat16."
            )
        return self.rows_of(adapter)

    def rows_of(self, adapter: Mapping[str, Factors]) -> Iterator[tuple[str, list[Tensor]]]:
        for name, layer, side, shape, cut in self._tables:
            row, ranks = torch.zeros(shape, dtype=self._dtype), range(self._plan.tp)
            if factors := adapter.get(layer):
                values = factors[side].mT
                row[..., : values.shape[-2], : values.shape[-1]] = values
            yield name, [cut.shard.take(row, cut.dim, rank) if cut else row for rank in ranks]


def random_adapter(spec: GraphSpec, seed: int) -> dict[str, Factors]:
    """Returns an adapter for a check, which changes every layer that takes one, if any does."""
    if not spec.lora:
        return {}
    chance, adapter = torch.Generator().manual_seed(seed), {}
    for name in (layers := adaptable(spec.model, spec.lora_modules)):
        shapes = layers.shapes(name, *spec.lora.max_ranks)
        down, up = (torch.randn(shape, generator=chance) for shape in shapes)
        adapter[name] = Factors(down / down.shape[-1] ** 0.5, up / up.shape[-1])
    return adapter


def _share(table: _Table) -> list[int]:
    """Returns the shape that a row has on each core."""
    shape = list(table.shape)
    if table.cut:
        shape[table.cut.dim] = table.cut.shard.width
    return shape


def _add_adapter(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    adapters = current.get().inputs.adapters
    rows = inputs[0].reshape(len(adapters), -1, inputs[0].shape[-1]).to(layer.lora_down.dtype)
    low_rank = linear.summed(layer, rows @ layer.lora_down.index_select(0, adapters))
    change: Tensor = low_rank @ layer.lora_up.index_select(0, adapters)
    return output + change.reshape(output.shape)


def _add_to_embeddings(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    adapters, (_, vocabulary, rank) = current.get().inputs.adapters, layer.lora_down.shape
    places = inputs[0].reshape(len(adapters), -1) + adapters.long()[:, None] * vocabulary
    low_rank = layer.lora_down.reshape(-1, rank).index_select(0, places.flatten())
    low_rank = low_rank.reshape(*places.shape, rank)
    change: Tensor = low_rank @ layer.lora_up.index_select(0, adapters)
    if hasattr(layer, "embed_scale"):  # Gemma's embedding scales its own output.
        change = (change * layer.embed_scale).to(output.dtype)
    return output + change.reshape(output.shape)


class _InRouter(TorchFunctionMode):
    """A router returns its picks, so its adapter must be added to the product within it."""

    def __init__(self, router: Any) -> None:
        super().__init__()
        self._router = router

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        is_product = func is torch.nn.functional.linear
        return _add_adapter(self._router, args, output) if is_product else output


def _route(router: Any, *inputs: Any, **named: Any) -> Any:
    with _InRouter(router):
        return type(router).forward(router, *inputs, **named)
