"""Builds and loads in this process."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_neuron import frameworks
from vllm_neuron.device import hardware
from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.speculative import SpeculativeDevice


class LocalHost:
    def build(self, spec: Spec, folder: str, work: str) -> None:
        with _own_environment():
            if not hardware.chips():  # The libraries ask the machine, which cannot tell.
                os.environ[hardware.TARGET_VARIABLE] = hardware.target()
            frameworks.module(spec.framework, "load").build(spec, Path(folder), Path(work))

    def quantize(self, spec: Spec, folder: str) -> None:
        with _own_environment():
            frameworks.module(spec.framework, "load").quantize(spec, Path(folder))

    def load(self, spec: Spec, parts: list[Spec]) -> Device:
        devices: list[Device] = [
            frameworks.module(spec.framework, "load").load(each) for each in parts
        ]
        return devices[0] if len(devices) == 1 else SpeculativeDevice(spec, *devices)

    def close(self) -> None:
        """This process goes on."""


@contextmanager
def _own_environment() -> Iterator[None]:
    """The libraries set variables as they build, which would change the next build's key.

    Those for the runtime stay, since an import sets them only once.
    """
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in *hardware.COMPILER_VARIABLES, hardware.TARGET_VARIABLE, "BASE_COMPILE_WORK_DIR":
            if name in before:
                os.environ[name] = before[name]
            else:
                os.environ.pop(name, None)
