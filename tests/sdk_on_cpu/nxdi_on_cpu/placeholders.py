"""Modules that take the closed packages' place at import."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
from types import ModuleType
from typing import Any

from torch import Tensor

from nxdi_on_cpu.kernels import Kernel

REPLACED = (
    "torch_neuronx",
    "neuronxcc",
    "nki",
    "nkilib",
    "libneuronxla",
    "torch_xla",
    "neuronx_distributed.kernels.topk",  # An NKI kernel; would pull in scipy.
    "neuronx_distributed.trainer",  # Training only; would pull in boto3.
)


class Placeholder:
    """Absorbs import-time use (decorator, annotation, base class); refuses tensors."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attr: str) -> Placeholder:
        if attr.startswith("__"):
            raise AttributeError(attr)
        return Placeholder(f"{self._name}.{attr}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(arg, Tensor) for arg in (*args, *kwargs.values())):
            raise NotImplementedError(f"{self._name} needs the Neuron SDK")
        if args and isinstance(args[0], Kernel):  # Being wrapped by a jit decorator.
            return args[0]
        if args and isinstance(args[0], Placeholder):
            return args[0]
        return self

    def __getitem__(self, _: Any) -> Placeholder:
        return self

    __or__ = __ror__ = __getitem__

    def __mro_entries__(self, _: Any) -> tuple[type, ...]:
        return (object,)

    def __repr__(self) -> str:
        return self._name


class _PlaceholderModule(ModuleType):
    def __getattr__(self, attr: str) -> Any:
        if attr.startswith("__"):
            raise AttributeError(attr)
        return Placeholder(f"{self.__name__}.{attr}")


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves every module under ``REPLACED``, with ``members`` filled in."""

    def __init__(self, members: dict[str, dict[str, Any]]) -> None:
        self._members = members

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if any(name == root or name.startswith(f"{root}.") for root in REPLACED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _PlaceholderModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._members.get(module.__name__, {}))
