"""Builds and loads in this process."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_neuron import frameworks
from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Part, Spec
from vllm_neuron.frameworks import compilers
from vllm_neuron.frameworks.speculative import SpeculativeDevice
from vllm_neuron.machine import hardware


class LocalFactory:
    def build(self, spec: Spec, folder: str, work: str) -> None:
        compilers.chosen_limit(spec)  # A bad value is refused before the minutes of tracing.
        with _own_environment():
            frameworks.get(spec.framework).build(
                spec, Path(folder).absolute(), Path(work).absolute()
            )

    def quantize(self, spec: Spec, folder: str) -> None:
        with _own_environment():
            frameworks.get(spec.framework).quantize(spec, Path(folder))

    def load(self, spec: Spec, parts: dict[Part, Spec]) -> Device:
        with _sdk_environment():
            devices: dict[Part, Device] = {
                name: frameworks.get(spec.framework).load(part) for name, part in parts.items()
            }
        return SpeculativeDevice(spec, devices) if Part.DRAFT in devices else devices[Part.TARGET]

    def close(self) -> None:
        """This process goes on."""


@contextmanager
def _sdk_environment() -> Iterator[None]:
    """What the SDK expects of its process, from its first import on."""
    # It runs its programs by name, and they lie beside an interpreter that may not be activated.
    programs, path = os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)
    if path.split(os.pathsep)[0] != programs:
        os.environ["PATH"] = os.pathsep.join([programs, path])
    # Without a device the libraries cannot tell the target, and they do not know "inf2" for one.
    with _restored(hardware.TARGET_VARIABLE):
        os.environ[hardware.TARGET_VARIABLE] = hardware.target()
        yield


@contextmanager
def _own_environment() -> Iterator[None]:
    """The libraries set variables as they build, which would change the next build's key.

    Those for the runtime stay, since an import sets them only once.
    """
    with _sdk_environment(), _restored(*hardware.COMPILER_VARIABLES, "BASE_COMPILE_WORK_DIR"):
        yield


@contextmanager
def _restored(*names: str) -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in names:
            if name in before:
                os.environ[name] = before[name]
            else:
                os.environ.pop(name, None)
