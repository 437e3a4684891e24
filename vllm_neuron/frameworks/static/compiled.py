"""Compiles the static graphs with NxD's ModelBuilder, and runs them on a device.

All the graphs of a model share one copy of the weights and one cache.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from neuronx_distributed import ModelBuilder, NxDModel, NxDParallelState
from neuronx_distributed.trace.mock_torchdist import mock_distributed
from torch import Tensor

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks import nxd_pool
from vllm_neuron.frameworks.static import assembly, parallel, sharding, weights
from vllm_neuron.frameworks.static.lora import AdapterTable
from vllm_neuron.frameworks.static.sharding import Split
from vllm_neuron.model.architecture import Shape

_FILE = "graphs.pt"
_FLAGS = "--enable-saturate-infinity --auto-cast=none --model-type=transformer"


def build(spec: Spec, folder: Path, work: Path) -> None:
    model = weights.fill(weights.hollow(spec), spec)
    splits = sharding.plan(model, Shape.of(spec.model), spec.tp)
    module = assembly.for_tracing(model, spec, splits)
    # NxD reads this variable at a tensor-parallel degree of 4.
    os.environ["LOCAL_WORLD_SIZE"] = str(spec.tp)
    # Without mock_distributed, NxD would use any process group that already exists, such as the one
    # with a single rank that vLLM 0.9.2 creates.
    with mock_distributed(spec.tp), NxDParallelState(spec.tp, tensor_model_parallel_size=spec.tp):
        parallel.split_layers(model, splits, spec.tp)
        if spec.task.generates:
            module.watch_head()
            module.tap(spec.taps)
        if spec.lora:
            AdapterTable(spec, splits).attach(module, parallel.sum_over_cores)
        builder = ModelBuilder(module)
        examples = assembly.examples(spec)
        with torch.no_grad():
            for tag, inputs in examples.items():
                builder.trace(args=inputs, tag=tag)
        flags = f"{_FLAGS} {os.environ.get('NEURON_CC_FLAGS', '')}".strip()

        def describe(*submitted: Any) -> tuple[str, int, Path]:
            tag = submitted[-1]  # A tag starts with the graph's kind, as in prefill_1x128_256.
            return tag.partition("_")[0], sum(each.numel() for each in examples[tag]), work / tag

        with nxd_pool.scheduled(sys.modules[ModelBuilder.__module__], spec, describe):
            graphs = builder.compile(compiler_workdir=work, compiler_args=flags)
    graphs.save(str(folder / _FILE))


def load(spec: Spec) -> Device:
    model = weights.hollow(spec)
    splits = sharding.plan(model, Shape.of(spec.model), spec.tp)
    shards: list[dict[str, Tensor]] = [{} for _ in range(spec.tp)]
    for name, by_rank in _shards(model, spec, splits):
        for shard, tensor in zip(shards, by_rank, strict=True):
            shard[name] = tensor
    graphs = NxDModel.load(str(Path(str(spec.build), _FILE)))
    graphs.set_weights(shards)
    graphs.to_neuron()
    return assembly.device(_Compiled(graphs, spec.tp), spec, splits)


def _shards(model: Any, spec: Spec, splits: dict[str, Split]) -> Iterator[tuple[str, list[Tensor]]]:
    """Yields each weight's name, with the tensor that each rank gets.

    If a weight is not split, all ranks share one tensor on the host.
    """
    stored = model.state_dict()
    computed = [([name], each) for name, each in model.named_buffers() if name not in stored]
    for names, tensor in itertools.chain(weights.stream(model, spec, splits), computed):
        for name in names if splits else names[:1]:
            layer, _, leaf = name.rpartition(".")
            split = splits.get(layer)
            if split and (leaf == "weight" or (leaf == "bias" and split.dim == 0)):
                yield (
                    f"model.{name}",
                    [split.shard(tensor, split.dim, rank, spec.tp) for rank in range(spec.tp)],
                )
            else:
                yield f"model.{name}", [tensor] * spec.tp
    if spec.lora:
        yield from AdapterTable(spec, splits).empty()


class _Compiled:
    """The Runtime for compiled graphs on a device."""

    def __init__(self, graphs: Any, tp: int) -> None:
        self._graphs = graphs
        self._tp = tp

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Runs the graph that fits the inputs. NxD's "ranked" mode leaves outputs on the device."""
        outputs = self._graphs(*([each] * self._tp for each in inputs), forward_mode="ranked")
        return [by_rank[0] for by_rank in outputs]

    def write(self, name: str, row: int, by_rank: Sequence[Tensor]) -> None:
        for rank, values in enumerate(by_rank):
            table = self._graphs.read_from_neuron_buffer(name, rank)
            table[row] = values
            self._graphs.write_to_neuron_buffer(table, name, rank)

    def clear_cache(self) -> None:
        for rank, state in enumerate(self._graphs.states):
            for name, buffer in state.items():
                zeros = torch.zeros(buffer.shape, dtype=buffer.dtype)
                self._graphs.write_to_neuron_buffer(zeros, name, rank)

    def close(self) -> None:
        self._graphs = None
