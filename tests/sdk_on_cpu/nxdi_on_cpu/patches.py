"""Puts the stand-in where the libraries look for the SDK."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import pickle
import sys
from types import SimpleNamespace
from typing import Any

import machine
import torch

from nxdi_on_cpu import kernels, layout, protos, spmd, xla_faults
from nxdi_on_cpu.compiler import neuron_xla_compile, neuron_xla_wlo_compile, trace
from nxdi_on_cpu.operators import MARKERS, hlo_call, rms_norm
from nxdi_on_cpu.placeholders import REPLACED, Finder, Placeholder
from nxdi_on_cpu.program import MAGIC
from nxdi_on_cpu.ranks import REDUCE, all_gather, all_reduce, reduce_scatter, this_rank
from nxdi_on_cpu.runtime import Runtime


def install() -> None:
    """Stand in for the Neuron SDK in this process. Further calls do nothing."""
    if any(isinstance(finder, Finder) for finder in sys.meta_path):
        return
    if loaded := [name for name in REPLACED if name in sys.modules]:
        raise RuntimeError(f"install() must run before {loaded[0]} is imported")
    machine.require_program("libneuronpjrt-path")

    os.environ["USE_TORCH_XLA"] = "0"  # Keeps transformers and accelerate off the placeholder.
    target = {"get_platform_target": _platform_target}
    members: dict[str, dict[str, Any]] = {
        "torch_neuronx": {"__version__": f"{torch.__version__}.cpu"},
        "torch_neuronx.utils": target,
        "torch_neuronx.utils.utils": target,
        "torch_neuronx.xla_impl.ops": {
            "Argmax": SimpleNamespace(apply=torch.argmax),
            "RmsNorm": SimpleNamespace(apply=rms_norm),
            "TopK": SimpleNamespace(apply=torch.topk),
            "xla_hlo_call": hlo_call,
        },
        "torch_neuronx.xla_impl.trace": {
            "generate_hlo": spmd.generate_hlo,
            **protos.HELPERS,
            **target,
        },
        **protos.MODULES,
        "libneuronxla": {
            "neuron_xla_compile": neuron_xla_compile,
            "neuron_xla_wlo_compile": neuron_xla_wlo_compile,
        },
        "torch_neuronx.xla_impl.base": {"xla_hlo_call": hlo_call},
        "torch_neuronx.xla_impl.custom_call_targets": {name: name for name in MARKERS},
        **kernels.MEMBERS,
        "torch_xla.core.xla_model": {
            **{f"REDUCE_{name.upper()}": name for name in REDUCE},
            "all_gather": all_gather,
            "all_reduce": all_reduce,
            "reduce_scatter": reduce_scatter,
            "xla_device": lambda: torch.device("cpu"),
        },
    }
    sys.meta_path.insert(0, Finder(members))
    xla_faults.wrap_topk()
    torch.classes.neuron = Placeholder("torch.classes.neuron")  # type: ignore[attr-defined]

    for name in "torch_neuronx.xla_impl.trace", *protos.MODULES:
        importlib.import_module(name)  # Or its package would hand out a Placeholder for it.

    from neuronx_distributed.trace import hlo_utils
    from neuronx_distributed.trace.model_builder import ModelBuilder

    hlo_utils.convert_inputs_to_optimal_shape = layout.convert_inputs_to_optimal_shape
    if hasattr(sys.modules["neuronx_distributed"], "ModelBuilder"):
        spmd.install()
    if not importlib.metadata.version("transformers").startswith("4."):
        return  # NxDI cannot be imported under transformers 5.
    from neuronx_distributed_inference.models.model_wrapper import ModelWrapper

    kernels.install()
    jit_load = torch.jit.load

    def load(path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path, (str, os.PathLike)) and os.path.isfile(path):
            with open(path, "rb") as file:
                if file.read(len(MAGIC)) == MAGIC:
                    return Runtime(pickle.load(file))
        return jit_load(path, *args, **kwargs)

    torch.jit.load = load  # type: ignore[assignment]
    ModelBuilder.trace = trace
    ModelWrapper.is_neuron = lambda self: isinstance(self.model, Runtime)


def _platform_target(*_: Any) -> str:
    """A running graph keeps the target that it was traced for."""
    return getattr(this_rank, "target", None) or machine.platform_target()
