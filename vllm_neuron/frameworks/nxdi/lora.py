"""Writes LoRA adapters into the rows of NxDI's adapter table, with no recompile.

NxDI's own calls for this do nothing in release 0.8 and are missing in 0.5. So we write a row of the
loaded weights, which is also how NxDI's dynamic mode swaps adapters.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.model.architecture import ModelDims
from vllm_neuron.model.peft import Factors, adaptable, read_adapter

_LAYER = re.compile(r"layers\.(\d+)\..*?(\w+)$")
_TABLE = re.compile(r"(.*)\.lora_([AB])\.weight")


class AdapterTable:
    def __init__(self, model: Any, spec: GraphSpec) -> None:
        assert spec.lora is not None
        self._max_rank = spec.lora.max_rank
        self._layers = adaptable(spec.model, spec.lora_modules)
        self._head_dim = ModelDims.of(spec.model).head_dim
        self._ranks = model.traced_model.nxd_model.weights
        names = {_layer_and_projection(name): name for name in self._layers}
        self._tables = {
            table: (names[_layer_and_projection(match[1])], match[2])
            for table in self._ranks[0]
            if (match := _TABLE.fullmatch(table))
        }

    def write(self, row: int, path: str | None) -> None:
        """Writes the PEFT adapter at ``path`` into a row of every table. None clears the row."""
        adapter = read_adapter(path, self._layers, self._max_rank) if path else {}
        for table, (layer, side) in self._tables.items():
            whole = self._matrix(adapter.get(layer), layer, side)
            for rank, weights in enumerate(self._ranks):
                target = weights[table]
                target[row] = self._shard(whole, target.shape[1:], rank).to(target.dtype)

    def _matrix(self, factors: Factors | None, layer: str, side: str) -> torch.Tensor:
        """Returns LoRA matrix A or B in NxDI's [input, output] layout, padded to the max rank."""
        inputs, outputs = self._layers[layer]
        shape = (inputs, self._max_rank) if side == "A" else (self._max_rank, outputs)
        matrix = torch.zeros(shape)
        if factors:
            values = (factors.down if side == "A" else factors.up).T
            matrix[: values.shape[0], : values.shape[1]] = values
        return matrix

    def _shard(self, matrix: torch.Tensor, shape: torch.Size, rank: int) -> torch.Tensor:
        """Returns the shard of ``matrix``, of this ``shape``, that a tensor-parallel rank holds."""
        for dim, size in enumerate(shape):
            if size == matrix.shape[dim]:
                continue
            copies = size * len(self._ranks) // matrix.shape[dim]
            if copies > 1:  # Key and value heads are copied when the ranks cannot split them.
                heads = matrix.unflatten(dim, (-1, self._head_dim))
                matrix = heads.repeat_interleave(copies, dim).flatten(dim, dim + 1)
            matrix = matrix.narrow(dim, rank * size, size)
        return matrix.contiguous()


def _layer_and_projection(name: str) -> tuple[str, ...]:
    """Returns the layer number and the projection that a module's name contains.

    These are all that NxDI's module names have in common with Hugging Face's.
    """
    match = _LAYER.search(name)
    return match.groups() if match else (name,)
