"""Puts the stand-ins under the names of the closed packages."""

from __future__ import annotations

import functools
import re
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import compile_hooks
import machine
import neff_cache
import torch

from tnx_on_cpu.recording import Attrs, NkiKernel, Scribe, Value
from tnx_on_cpu.runtime import Executor, Model, TensorSet, download, upload, view, write


class _Names(type):
    """A protobuf enum whose values are their own names."""

    def __getattr__(cls, name: str) -> str:
        if not name.isupper():
            raise AttributeError(name)
        return name


class _Enum(metaclass=_Names):
    Name = str


def install() -> None:
    """Register the stand-ins. Refuses to shadow Neuron packages that are already imported."""
    if loaded := sys.modules.get("torch_neuronx"):
        if getattr(loaded, "STAND_IN", False):
            return
        raise RuntimeError("another torch_neuronx is already imported")
    machine.require_program("libneuronpjrt-path")
    modules: dict[str, Attrs] = {
        "torch_neuronx": {"STAND_IN": True},
        "torch_neuronx.proto.metaneff_pb2": {"MetaTensor": SimpleNamespace(DataType=_Enum)},
        "torch_neuronx.pyhlo.xla_data_pb2": {"PrimitiveType": _Enum},
        "torch_neuronx.pyhlo.scribe": {"HloScribe": Scribe, "HloShape": Value},
        "torch_neuronx.pyhlo.constant.serialize_torch": {"serialize_torch": None},
        "libneuronxla": {"neuron_xla_compile": _compile},
        "libneuronxla.neuron_cc_cache": {
            "CacheUrl": SimpleNamespace(get_cache_url=lambda: None),
            "create_compile_cache": lambda url: None,
        },
        "neuronxcc": {"__version__": "0+cpu"},
        "neuronxcc.nki": {"FrameworkKernel": NkiKernel, "trace": None},
        "neuronxcc.nki.language": {},
        "neuronxcc.nki.kernels.attention": {"flash_fwd": None, "attention_isa_kernel": None},
        "neuronxcc.nki.kernels.cumsum": {"cumsum": None},
    }
    for name, members in modules.items():
        vars(_module(name)).update(members)
    vars(torch.classes.neuron).update(
        ParallelModel=Model, ParallelTensorSet=TensorSet, ParallelExecutor=Executor
    )
    vars(torch.ops.neuron).update(
        _init_neuron=lambda: None,
        _parallel_to_neuron=upload,
        _parallel_from_neuron=download,
        _parallel_write_neuron=write,
        _parallel_slice_neuron=view,
        _parallel_run_neuron=Model.run,
        _parallel_executor_run=Executor.run,
    )


def _compile(graph: bytes, flags: str, retry_failed_compilation: bool, **_: object) -> bytes:
    machine.require_program("neuronx-cc")
    compile_hooks.started()
    if log := re.search(r"--logfile=(\S+)", flags):
        folder = Path(log[1]).parent
        has_sampler = b"TopK" in graph and not folder.name.startswith("context")
        traits = ["sampler"] if has_sampler else []
        run = functools.partial(compile_hooks.compile_graph, folder, traits)
        neff_cache.compile_once(graph, flags, retry_failed_compilation, run)
    return graph


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(_module(parent), child, module)
    return sys.modules[name]
