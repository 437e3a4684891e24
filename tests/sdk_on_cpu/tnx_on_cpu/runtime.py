"""Stands in for `torch.ops.neuron`: device tensors, and graphs run by XLA's CPU back end."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Sequence

import faults
import jax
import jax.numpy as jnp
import numpy as np
import torch

from tnx_on_cpu.lowering import RANKS, evaluate


class _DeviceTensor(torch.Tensor):
    """Looks like one rank's shard and cannot be read; the data is `ranks[rank]`."""

    ranks: torch.Tensor
    device = torch.device("xla")  # type: ignore[assignment]

    @staticmethod
    def holding(ranks: torch.Tensor) -> _DeviceTensor:
        tensor = torch.empty_like(ranks[0], device="meta").as_subclass(_DeviceTensor)
        tensor.ranks = ranks
        return tensor


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Goes through bytes, since torch cannot hand bfloat16 or float8 to NumPy."""
    raw = tensor.contiguous().view(-1).view(torch.uint8).numpy()
    return raw.view(jnp.dtype(str(tensor.dtype).removeprefix("torch."))).reshape(tensor.shape)


def write(tensor: _DeviceTensor, shards: Sequence[torch.Tensor]) -> None:
    for target, shard in zip(tensor.ranks, shards, strict=True):
        if (shard.shape, shard.dtype) != (target.shape, target.dtype):
            raise RuntimeError(f"cannot write {shard.dtype}{list(shard.shape)} to {tensor!r}")
        target.copy_(shard.detach())


def upload(shards: Sequence[torch.Tensor]) -> _DeviceTensor:
    with torch.inference_mode(False):  # Must stay writable whatever mode the caller is in.
        return _DeviceTensor.holding(torch.stack([shard.detach() for shard in shards]))


def download(tensor: _DeviceTensor) -> list[torch.Tensor]:
    return [shard.clone() for shard in tensor.ranks]


def view(tensor: _DeviceTensor, dim: int, start: int, end: int, step: int) -> _DeviceTensor:
    """Shares memory: this is how every bucket sees one KV cache."""
    index = (slice(None),) * (dim + 1) + (slice(start, end, step),)
    return _DeviceTensor.holding(tensor.ranks[index])


class TensorSet(dict[int, _DeviceTensor]):
    def __init__(self, names: Sequence[str], tp_degree: int) -> None:
        super().__init__()

    init = dict.clear
    add = dict.__setitem__


class Model:
    def __init__(self, neff: bytes, *placement: int) -> None:
        self.neff = neff

    def load(self) -> None:
        faults.reached("load")
        graph = json.loads(self.neff)
        self.declared = {
            each["attrs"]["parameter_number"]: each["type"]["dimensions"]
            for each in graph
            if each["op"] == "Parameter"
        }
        per_rank = functools.partial(evaluate, graph)
        self.function = jax.jit(jax.vmap(per_rank, (0, None), axis_name=RANKS))

    def run(self, inputs: TensorSet, outputs: TensorSet) -> None:
        faults.reached("graph")
        # TNX binds the whole KV cache to the fused graph of every bucket, as an input and as the
        # output that aliases it. A graph sees only an address, so it uses the start of the buffer.
        # That is right only if the first axis alone is longer. Any other mismatch still fails.
        written = {id(tensor) for tensor in outputs.values()}
        in_place = {
            id(tensor): tensor.ranks[:, : self.declared[i][0]]
            for i, tensor in inputs.items()
            if id(tensor) in written and self.declared[i]
        }

        def buffer(tensor: _DeviceTensor) -> torch.Tensor:
            return in_place.get(id(tensor), tensor.ranks)

        arrays = [_to_numpy(buffer(inputs[i])) for i in range(len(inputs))]
        key = jax.random.key(int(torch.randint(2**31, ())))  # Follows torch.manual_seed.
        results = jax.tree.leaves(jax.block_until_ready(self.function(arrays, key)))
        for i, result in enumerate(results):
            target = buffer(outputs[i])
            staging = torch.empty(result.shape, dtype=target.dtype)
            _to_numpy(staging)[...] = result
            target.copy_(staging.view(target.shape))


@dataclasses.dataclass
class Executor:
    model: Model
    all_inputs: TensorSet
    all_outputs: TensorSet
    inputs: Sequence[_DeviceTensor]
    outputs: Sequence[_DeviceTensor]

    def run(self, values: Sequence[torch.Tensor], return_ranks: int) -> list[list[torch.Tensor]]:
        for buffer, value in zip(self.inputs, values, strict=False):  # TNX omits unused ones.
            write(buffer, [value] * len(buffer.ranks))
        self.model.run(self.all_inputs, self.all_outputs)
        if return_ranks == 0:
            return []
        return [download(out)[: return_ranks if return_ranks > 0 else None] for out in self.outputs]
