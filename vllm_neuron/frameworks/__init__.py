"""One Device for each framework. Only this package imports a Neuron library; none imports vLLM."""

from __future__ import annotations

import importlib
from types import ModuleType

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import NXDI, STATIC, Spec

_PACKAGES = {NXDI: "nxdi", STATIC: "static"}


def support(framework: str) -> ModuleType:
    """What the framework can run. This module, unlike the others, needs no Neuron package."""
    return importlib.import_module(f"{__name__}.{_PACKAGES[framework]}.support")


def open_device(spec: Spec) -> Device:
    """Compile if need be, and load."""
    module = importlib.import_module(f"{__name__}.{_PACKAGES[spec.framework]}.load")
    device: Device = module.load(spec)
    return device
