"""Compiles the static graphs with NxD's ModelBuilder, and runs them on a device.

All the graphs of a model share one copy of the weights and one cache.
"""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.compiler import cc_flags, host_memory, nxd_pool
from vllm_neuron.frameworks.runtime import clearing
from vllm_neuron.frameworks.runtime.call_queue import ASYNC_CALLS
from vllm_neuron.frameworks.static import support
from vllm_neuron.frameworks.static.graph import builder, encoder
from vllm_neuron.frameworks.static.graph.layers import moe
from vllm_neuron.frameworks.static.graph.parallel.collectives import Collectives
from vllm_neuron.frameworks.static.runtime import core_weights
from vllm_neuron.frameworks.static.runtime.devices import device_for
from vllm_neuron.frameworks.static.runtime.nxd import (
    ModelBuilder,
    NxDModel,
    NxDParallelState,
    mappings,
    mock_distributed,
    xla_model,
)

_FILE = "graphs.pt"
_FLAGS = "--enable-saturate-infinity --auto-cast=none --model-type=transformer"
# NxDI compiles its own decode graphs like this. NxD's default for the others is -O1.
_DECODE_FLAGS = (
    "-O2 --tensorizer-options='--enable-ccop-compute-overlap --cc-pipeline-tiling-factor=1'"
)
# NxDI compiles its mixtures of experts with this flag, which concerns the offsets of gathers.
_EXPERT_FLAGS = "--internal-enable-dge-levels vector_dynamic_offsets"
# As NxDI does, this has the compiler take PyTorch's E4M3 for the chip's, which ends at 240.
_FP8_FLAGS = (
    "--internal-hlo2tensorizer-options="
    "'--experimental-unsafe-fp8e4m3fn-as-fp8e4m3 --verify-hlo=true'"
)


def build(spec: GraphSpec, folder: Path, work: Path) -> None:
    if spec.cache_dtype:
        cc_flags.allow_fp8_casts()
    cores, is_tuned = Collectives(spec.tp), support.is_tuned(spec)
    module = builder.to_trace(spec, cores)
    cores.gather = mappings.gather_from_tensor_model_parallel_region
    cores.sum = mappings.reduce_from_tensor_model_parallel_region
    cores.gather_among = lambda share, dim, size: xla_model.all_gather(
        share, dim, groups=cores.groups(size), pin_layout=False
    )
    cores.sum_among = lambda part, size: xla_model.all_reduce(
        "sum", part, groups=cores.groups(size), pin_layout=False
    )
    # NxD reads this variable at a tensor-parallel degree of 4.
    os.environ["LOCAL_WORLD_SIZE"] = str(spec.tp)
    # Without mock_distributed, NxD would use any process group that already exists, such as the one
    # with a single rank that vLLM 0.9.2 creates.
    with mock_distributed(spec.tp), NxDParallelState(spec.tp, tensor_model_parallel_size=spec.tp):
        model_builder = ModelBuilder(module)
        examples = builder.examples(spec, module)
        with torch.no_grad():
            for tag, inputs in examples.items():
                model_builder.trace(kwargs=inputs, tag=tag)
        has_experts = any(map(moe.is_stacked, module.modules()))
        flags = {tag: _flags(spec, tag, has_experts) for tag in examples}
        # The first graph, which is a decode, chooses the layout of the weights for all of them.
        priority = next(iter(examples)) if is_tuned else None
        if priority:
            _exempt_adapters(model_builder.trace_artifacts_collection[priority])

        def describe(*submitted: Any) -> tuple[str, int, Path, int]:
            tag = submitted[-1]  # A tag starts with the graph's kind, as in prefill_1x128_256.
            size = sum(each.numel() for each in examples[tag].values())
            memory = _compiler_bytes(spec, module, tag, next(iter(examples[tag].values())))
            return tag.partition("_")[0], size, work / tag, memory

        with nxd_pool.scheduled(sys.modules[ModelBuilder.__module__], spec, describe):
            graphs = model_builder.compile(priority, compiler_workdir=work, compiler_args=flags)
    graphs.save(str(folder / _FILE))


def _compiler_bytes(spec: GraphSpec, module: Any, tag: str, first_input: Tensor) -> int:
    if spec.is_tower:
        weights = sum(each.numel() for each in module.parameters())
        patches = math.prod(module.tower.attention_shape(encoder.graphs(spec)[tag]))
        return host_memory.for_weights(weights, patches)
    context_len = int(re.split("[_x]", tag)[-1])
    return host_memory.for_text(spec, first_input.numel(), context_len)


def _flags(spec: GraphSpec, tag: str, has_experts: bool) -> str:
    flags, chosen = [_FLAGS], os.environ.get("NEURON_CC_FLAGS", "")
    is_left_to_us = not (cc_flags.LEVEL.search(chosen) or "--tensorizer-options" in chosen)
    if is_left_to_us and support.is_tuned(spec) and tag.startswith(("decode", "verify", "draft")):
        flags.append(_DECODE_FLAGS)
    if spec.cache_dtype:
        flags.append(_FP8_FLAGS)
    if has_experts and support.is_tuned(spec):
        flags.append(_EXPERT_FLAGS)
    return cc_flags.with_instruction_limit(" ".join(filter(None, (*flags, chosen))), spec)


def _exempt_adapters(traced: Any) -> None:
    """Keeps the adapter tables in their layout, since we write adapters into them later."""
    traced.weight_names_to_skip |= {name for name in traced.weight_name_to_idx if "lora_" in name}


def load(spec: GraphSpec, folder: str) -> Device:
    is_async = support.is_tuned(spec)
    if is_async:  # NxDI sets the same for its asynchronous mode.
        os.environ["NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS"] = str(ASYNC_CALLS)
        os.environ["NEURON_RT_IO_RING_CACHE_SIZE"] = str(ASYNC_CALLS)
    plan, shards = core_weights.read(spec)
    graphs = NxDModel.load(str(Path(folder, _FILE)))
    graphs.set_weights(shards)
    _add_missing_weights(graphs, shards)
    graphs.to_neuron()
    return device_for(_Compiled(graphs, spec.tp, "async" if is_async else "ranked"), spec, plan)


def _add_missing_weights(graphs: Any, shards: list[dict[str, Tensor]]) -> None:
    """Loads the weights that only other graphs than the first one read, such as a draft head's.

    NxD loads the weights through a program that changes their layout, and describes only the first
    graph's to it. The others keep their layout, but nothing says that this program passes them on.
    """
    if missing := shards[0].keys() - graphs.weights[0].keys():
        rest = torch.ops.neuron._parallel_load([{n: each[n] for n in missing} for each in shards])
        graphs.weights = [one | other for one, other in zip(graphs.weights, rest, strict=True)]


class _Compiled:
    """The Runtime for compiled graphs on a device."""

    def __init__(self, graphs: Any, tp: int, mode: str) -> None:
        self._graphs = graphs
        self._tp = tp
        self._mode = mode  # Both of NxD's "ranked" and "async" modes leave outputs on the device.

    @property
    def states(self) -> list[dict[str, Tensor]]:
        return list(self._graphs.states)

    def run(self, *inputs: Mapping[str, Tensor]) -> Sequence[Sequence[Tensor]]:
        by_rank = inputs * (self._tp // len(inputs))
        ranked = {name: [each[name] for each in by_rank] for name in inputs[0]}
        return list(self._graphs(**ranked, forward_mode=self._mode))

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

    def clear_blocks(self, blocks: list[int]) -> None:
        named = (each for state in self._graphs.states for each in state.items())
        clearing.clear_blocks((each for name, each in named if name.startswith("cache.")), blocks)

    def close(self) -> None:
        self._graphs = None
