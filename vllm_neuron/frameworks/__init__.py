"""One Device for each framework. Only this package imports a Neuron library; none imports vLLM."""

from __future__ import annotations

import importlib
from types import ModuleType

from vllm_neuron.device.spec import NXDI, STATIC, TNX

_PACKAGES = {NXDI: "nxdi", TNX: "tnx", STATIC: "static"}


def support(framework: str) -> ModuleType:
    """What the framework can run. This module, unlike the others, needs no Neuron package."""
    return module(framework, "support")


def module(framework: str, name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_PACKAGES[framework]}.{name}")
