"""Builds and loads in this process."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from vllm_neuron import frameworks
from vllm_neuron.device.interface import Device, Mode, Pending, Row
from vllm_neuron.device.spec import Build, GraphSpec, Part, Spec
from vllm_neuron.device.wrapper import DeviceWrapper
from vllm_neuron.frameworks.compiler import jobs
from vllm_neuron.frameworks.runtime.speculative import SpeculativeDevice
from vllm_neuron.machine import hardware
from vllm_neuron.machine.interpreter import temporary_variables


class LocalFactory:
    """The DeviceFactory that runs the framework in this process, and not in a child."""

    def build(self, spec: GraphSpec, folder: str, work: str) -> None:
        jobs.chosen_limit(spec)  # A bad value is refused before the minutes of tracing.
        paths = Path(folder).absolute(), Path(work).absolute()
        with _build_environment():
            frameworks.get(spec.framework).build(spec, *paths)

    def quantize(self, spec: GraphSpec, folder: str) -> None:
        with _build_environment():
            frameworks.get(spec.framework).quantize(spec, Path(folder))

    def load(self, spec: Spec, builds: dict[Part, Build]) -> Device:
        with _sdk_environment():
            framework = frameworks.get(spec.framework)
            devices = {name: framework.load(*build) for name, build in builds.items()}
        tower = devices.pop(Part.TOWER, None)
        device = devices[Part.TARGET]
        if Part.DRAFT in devices:
            device = SpeculativeDevice(spec.target, devices)
        return DeviceWithTower(device, tower) if tower else device

    def close(self) -> None:
        """There is nothing to close, because the framework runs in this process."""


def _sdk_environment(*restored: str) -> AbstractContextManager[None]:
    """Sets the environment variables that the SDK needs from its first import on."""
    # The SDK finds its programs on PATH. They are installed beside the interpreter, whose virtual
    # environment may not be activated.
    programs, path = os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)
    if path.split(os.pathsep)[0] != programs:
        os.environ["PATH"] = os.pathsep.join([programs, path])
    # Without a device the libraries cannot detect which chip to compile for, and they do not accept
    # "inf2" as its name.
    return temporary_variables({hardware.TARGET_VARIABLE: hardware.target()}, *restored)


def _build_environment() -> AbstractContextManager[None]:
    """Sets up the SDK's environment for a build, and restores the compiler's variables afterwards.

    The libraries set these variables as they build, which would change the next build's key. The
    runtime's variables are not restored, since the libraries set them only once, on import.
    """
    return _sdk_environment(*hardware.COMPILER_VARIABLES, "BASE_COMPILE_WORK_DIR")


class DeviceWithTower(DeviceWrapper):
    def __init__(self, decoder: Device, tower: Device) -> None:
        super().__init__(decoder)
        self._tower, largest = tower, tower.capabilities.largest_tower_bucket
        self.capabilities = replace(self.capabilities, largest_tower_bucket=largest)

    def submit(self, rows: list[Row]) -> Pending:
        """Media come in calls of their own, while no step is running."""
        if rows[0].mode is not Mode.ENCODE:
            return self.device.submit(rows)
        pending = self._tower.submit(rows)
        self.graph_counts.add(self._tower.graph_counts.take())
        return pending

    def close(self) -> None:
        self.device.close()
        self._tower.close()
