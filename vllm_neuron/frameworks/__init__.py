"""One Device for each framework. Only this package imports a Neuron library; none imports vLLM."""

from __future__ import annotations

import importlib
import tempfile
from pathlib import Path
from types import ModuleType

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import NXDI, STATIC, TNX, Spec
from vllm_neuron.frameworks.speculative import SpeculativeDevice

_PACKAGES = {NXDI: "nxdi", TNX: "tnx", STATIC: "static"}


def support(framework: str) -> ModuleType:
    """What the framework can run. This module, unlike the others, needs no Neuron package."""
    return importlib.import_module(f"{__name__}.{_PACKAGES[framework]}.support")


def open_device(spec: Spec) -> Device:
    """Compile if need be, and load."""
    devices = [_open(part) for part in spec.parts()]
    return devices[0] if len(devices) == 1 else SpeculativeDevice(spec, *devices)


def _open(spec: Spec) -> Device:
    module = importlib.import_module(f"{__name__}.{_PACKAGES[spec.framework]}.load")
    if spec.cpu:
        return module.load(spec)
    with tempfile.TemporaryDirectory(prefix="vllm-neuron-") as folder:
        module.build(spec, Path(folder))
        device: Device = module.load(spec, Path(folder))
    return device
