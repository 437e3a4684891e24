"""Imports NxD, under transformers 4 or 5.

NxD's pipeline trainer subclasses a tracer that transformers 5 has dropped. We never use that
trainer, so an empty class can stand in for the tracer.
"""

# ruff: noqa: E402
import importlib.util
import sys
from types import ModuleType

_TRACERS = "transformers.utils.fx"
if _TRACERS not in sys.modules and not importlib.util.find_spec(_TRACERS):
    sys.modules[_TRACERS] = ModuleType(_TRACERS)
    vars(sys.modules[_TRACERS])["HFTracer"] = type("HFTracer", (), {})

from neuronx_distributed import ModelBuilder, NxDModel, NxDParallelState
from neuronx_distributed.parallel_layers import mappings
from neuronx_distributed.trace.mock_torchdist import mock_distributed
from torch_xla.core import xla_model

__all__ = [
    "ModelBuilder",
    "NxDModel",
    "NxDParallelState",
    "mappings",
    "mock_distributed",
    "xla_model",
]
