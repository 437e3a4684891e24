"""Gives NxD's graphs a device's timing on the simulated clock, to measure what the host adds.

The graphs really run, so their tokens are real. The figures below are assumptions, and not
measurements of a device.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import simulated_clock
from nxdi_on_cpu.runtime import AsyncQueue, Call, DeviceTensor, Runtime
from nxdi_on_cpu.spmd import SPMDModel
from torch import Tensor

CALL_SECONDS = float(os.environ.get("SDK_ON_CPU_CALL_MS", 6)) / 1e3
# A graph that only samples takes about as long as its barrier. This is that of one chip.
SAMPLER_SECONDS = 0.15e-3
# Computing a graph empties the CPU's caches, which slows the host down as no device would. With
# this set, each graph runs only once, and then repeats its outputs.
REPEATS = bool(os.environ.get("SDK_ON_CPU_REPEATS"))
KIND_MS = json.loads(os.environ.get("SDK_ON_CPU_KIND_MS", "{}"))
POSITION_SECONDS = 0.02e-3  # For each position of a prefill, padding included.
BYTES_PER_SECOND = 8e9  # From the device to the host.
_WIDEST_DECODE = 16  # A graph that takes more tokens in a row than this is a prefill.
_SAMPLER_INPUTS = 3  # A model's graphs have more.
_OVERSLEEP = 3e-4  # A sleep may take this much longer than asked, so the rest is spent spinning.


class _Device:
    """One device, which runs its calls in order."""

    def __init__(self) -> None:
        self.free_at = 0.0
        self._repeated: dict[Any, Any] = {}
        self.kind = ""  # That of the static graph which is about to run.
        self._log = Path(os.environ[simulated_clock.VARIABLE], "calls").open("a", buffering=1)  # noqa: SIM115

    def run(self, compute: Callable[..., Any], graphs: Any, ranked: Sequence[Any]) -> Any:
        with simulated_clock.stopped():
            ids, shapes = ranked[0][0], (id(graphs), *(each.shape for each in ranked[0]))
            outputs = self._repeated.get(shapes) or compute(graphs, ranked)
            if REPEATS:
                self._repeated[shapes] = outputs
            seconds = CALL_SECONDS + POSITION_SECONDS * ids.numel() * (
                ids.shape[1] > _WIDEST_DECODE
            )
            if len(ranked[0]) == _SAMPLER_INPUTS:
                seconds = SAMPLER_SECONDS
            seconds = KIND_MS.get(self.kind, seconds * 1e3) / 1e3
            print(os.getpid(), seconds, file=self._log)
        self.free_at = max(self.free_at, simulated_clock.now()) + seconds
        return outputs


def _fetch(tensors: Sequence[Tensor], ready_at: float) -> None:
    """Waits for the device, and then for the copy of ``tensors`` to the host."""
    copy = sum(tensor.nbytes for tensor in tensors) / BYTES_PER_SECOND
    end = max(ready_at, simulated_clock.now()) + copy
    while (long_wait := end - simulated_clock.now() - _OVERSLEEP) > 0:
        time.sleep(long_wait)
    while simulated_clock.now() < end:
        pass


def install() -> None:
    from neuronx_distributed import NxDModel

    time.perf_counter = simulated_clock.now  # A pipeline's stage times its calls with this.
    device = _Device()
    for graphs in Runtime, SPMDModel:
        graphs._run = _timed(device, graphs._run)
    forward, forward_ranked, add, cpu = (
        Runtime.forward,
        SPMDModel.forward_ranked,
        AsyncQueue.add,
        DeviceTensor.cpu,
    )

    route = NxDModel.router

    def route_and_note(self: Any, *arguments: Any) -> Any:
        tags = route(self, *arguments)
        device.kind = tags[0].partition("_")[0]
        return tags

    def forward_and_copy(self: Any, inputs: Any) -> Any:
        outputs = forward(self, inputs)
        _fetch([outputs] if isinstance(outputs, Tensor) else outputs, device.free_at)
        return outputs

    def forward_and_wait(self: Any, ranked: Any) -> Any:
        outputs = forward_ranked(self, ranked)
        _fetch([], device.free_at)
        return outputs

    def add_when_ready(self: Any, outputs: Any) -> Any:
        on_device = add(self, outputs)
        on_device[0][0].call.ready_at = device.free_at
        return on_device

    def copy(self: Any, *_: Any, **__: Any) -> Tensor:
        _fetch([self], (self.call or Call()).ready_at)
        return cpu(self)

    Runtime.forward, SPMDModel.forward_ranked = forward_and_copy, forward_and_wait
    AsyncQueue.add, DeviceTensor.cpu, NxDModel.router = add_when_ready, copy, route_and_note


def _timed(device: _Device, compute: Callable[..., Any]) -> Callable[..., Any]:
    return lambda graphs, ranked: device.run(compute, graphs, ranked)
