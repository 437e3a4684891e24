"""Reads --kv-offloading-size, and refuses it where blocks cannot be kept in host memory."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import Any

from vllm_neuron.checks.block_copies import BLOCKS_PER_GROUP
from vllm_neuron.compat import versions
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.memory.footprint import Footprint, gib
from vllm_neuron.frameworks.static.graph.layer_caches import cache_layout
from vllm_neuron.machine import hardware
from vllm_neuron.model.architecture import is_recurrent
from vllm_neuron.settings.paging import HOST_SHARE

_FLAG = "--kv-offloading-size"
_GIB = 1 << 30
_RELEASES = (0, 16), (0, 35)  # Nearly every release has changed what the connector sends.


def read(spec: Spec, config: Any) -> Spec:
    """Returns the Spec with the size of its cache in host memory."""
    size = getattr(config.cache_config, "kv_offloading_size", None)
    if size is None:
        return spec
    if size == 0:
        config.cache_config.kv_offloading_size = None  # vLLM would make a connector, and fail.
        return spec
    if not 0 < size < math.inf:
        raise UnsupportedError(f"{_FLAG} takes a positive number of GiB, not {size}.")
    if objection := _objection(spec):
        raise UnsupportedError(f"{_FLAG} {objection}")
    return replace(spec, offload_bytes=math.ceil(size * _GIB))


def require_possible(spec: Spec, config: Any) -> None:
    """Checks the Spec once it is sized, and ``config`` once it has been made to match."""
    if not spec.offload_bytes:
        return
    if not (spec.paging and config.cache_config.enable_prefix_caching):
        raise UnsupportedError(
            f"{_FLAG} keeps blocks of the prefix cache, which is off. Pass "
            "--enable-prefix-caching, or remove the flag."
        )
    if spec.offload_bytes < (
        least := BLOCKS_PER_GROUP * len(spec.cache_groups) * block_bytes(spec)
    ):
        raise UnsupportedError(
            f"{_FLAG} is too small to hold {BLOCKS_PER_GROUP} blocks of each layer. Raise it to "
            f"{math.ceil(least / _GIB * 1000) / 1000:g} or more."
        )
    parallel, footprint = config.parallel_config, Footprint.of(spec)
    replicas = max(parallel.data_parallel_size_local, (parallel.data_parallel_rank_local or 0) + 1)
    # The weights pass through the host again after a crash or a sleep, when its cache is full.
    model = footprint.total if spec.cpu else footprint.weights * spec.tp
    room = HOST_SHARE * hardware.host_bytes() / replicas - model
    if spec.offload_bytes > room:
        most = math.floor(room / _GIB * 10) / 10
        each = f" for each of its {replicas} replicas" * (replicas > 1)
        remedy = f"Lower it to {most:g}" if most > 0 else "Remove the flag"
        raise UnsupportedError(
            f"{_FLAG} {spec.offload_bytes / _GIB:g} does not fit. This host or container has "
            f"{gib(hardware.host_bytes())} of memory, and must also hold vLLM's processes and "
            f"{gib(model)} of the model{each}. {remedy}, or give it more memory."
        )


def block_bytes(spec: Spec) -> int:
    """Returns what one block takes on the host, which keeps every core's share of it."""
    layout = cache_layout(spec.target, is_split=not spec.cpu)
    return layout.bytes_per_block * (1 if spec.cpu else spec.tp)


def _objection(spec: Spec) -> str | None:
    if versions.RELEASE[:2] not in _RELEASES:
        return "needs vLLM 0.16 or 0.35. Install one of them, or remove the flag."
    if not spec.task.generates:
        return "needs a model that generates text, since no other has a cache. Remove the flag."
    if is_recurrent(spec.model):
        return "cannot keep this model's recurrent states, which are in no block. Remove the flag."
    if spec.stages:
        return "does not work with --pipeline-parallel-size. Remove one of the two."
    if os.environ.get("VLLM_USE_SIMPLE_KV_OFFLOAD", "0") != "0":
        return "needs vLLM's OffloadingConnector. Unset VLLM_USE_SIMPLE_KV_OFFLOAD."
    return None
