"""Patches NNsight in the user's process, where it lists the modules and starts the engine."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from vllm_neuron import integrations
from vllm_neuron.compat import versions
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.architecture import meta_model
from vllm_neuron.patches.wrapping import around, set_to
from vllm_neuron.settings import nnsight, resolve

_CUDA_GRAPHS = "vllm.compilation.breakable_cudagraph"


@functools.cache
def install() -> None:
    integrations.require("nnsight", "0.8")
    if versions.IS_V0:
        raise UnsupportedError("NNsight needs vLLM 0.13 or later. Upgrade vLLM.")
    from nnsight.modeling.vllm import VLLM
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    @around(DummyModelLoader, "load_model")
    def _(original: Any, loader: Any, vllm_config: Any, *_: Any, **__: Any) -> Any:
        """Returns Hugging Face's modules in the place of vLLM's, as the worker has those."""
        return meta_model(resolve.spec_of(vllm_config).model)

    for name in "_load_sync", "_load_async":
        around(VLLM, name)(_start_engine)
    if not importlib.util.find_spec(_CUDA_GRAPHS):  # NNsight takes taps only if this imports.
        sys.modules[_CUDA_GRAPHS] = ModuleType(_CUDA_GRAPHS)


def _start_engine(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    for name in "VLLM_USE_V2_MODEL_RUNNER", "VLLM_USE_BREAKABLE_CUDAGRAPH":
        os.environ.pop(name, None)  # NNsight has just set them, and 0.35 refuses the first.
    with set_to(nnsight.is_starting, True):
        return original(model, *args, **kwargs)
