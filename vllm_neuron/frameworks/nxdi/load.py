"""Compiles and loads a model on NxDI."""

from __future__ import annotations

import gc
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from neuronx_distributed.parallel_layers import parallel_state
from neuronx_distributed.quantization import quantize as nxd_quantize
from neuronx_distributed.quantization.quantization_layers import (
    QuantizedParallelLinearLayerStateDictAdaptor,
)

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import GraphError
from vllm_neuron.frameworks.compiler import cc_flags
from vllm_neuron.frameworks.nxdi import compiling, fp8_cache, masking, support, warm_up, weights
from vllm_neuron.frameworks.nxdi.config import inference_config, model_class
from vllm_neuron.frameworks.nxdi.contiguous import ContiguousGraphs
from vllm_neuron.frameworks.nxdi.fused import FusedGraphs, fused_config
from vllm_neuron.frameworks.nxdi.paged import PagedDevice
from vllm_neuron.frameworks.nxdi.weights import private_class
from vllm_neuron.frameworks.runtime.fixed_batch import FixedBatchDevice


def build(spec: GraphSpec, folder: Path, work: Path) -> None:
    # NxD empties this folder, and by default all processes share the same one.
    os.environ["BASE_COMPILE_WORK_DIR"] = str(work)
    has_fp8_cache = fp8_cache.is_on(spec) or spec.overrides.get("kv_cache_quant")
    if has_fp8_cache or "f8" in spec.overrides.get("quantization_dtype", ""):
        cc_flags.allow_fp8_casts()
    with compiling.undone_on_failure(), weights.as_floats(spec):
        compiling.compile_model(_create(spec), spec, folder, work)


def quantize(spec: GraphSpec, folder: Path) -> None:
    spec = replace(spec, overrides=spec.overrides | {"quantized_checkpoints_path": str(folder)})
    cls = weights.for_quantizing(model_class(spec.model.config["model_type"]), spec.model)
    cls.save_quantized_state_dict(spec.model.path, inference_config(spec, cls))


def load(spec: GraphSpec, folder: str) -> Device:
    with compiling.undone_on_failure(), weights.as_floats(spec):
        model = _adopt(spec, folder) if spec.adopted else _create(spec)
        model.load(folder, skip_warmup=True)
    if not model.neuron_config.skip_warmup and (failure := warm_up.first_failure(model)):
        # Otherwise the error's traceback would keep the model alive, and the next attempt would
        # find the device's memory still in use.
        del model
        gc.collect()
        raise GraphError(failure)
    if spec.paging:
        return PagedDevice(model, spec)
    return FixedBatchDevice((FusedGraphs if spec.is_fused else ContiguousGraphs)(model, spec))


def _create(spec: GraphSpec) -> Any:
    # The NxD of SDK 2.25 needs this variable at a tensor-parallel degree of 4.
    os.environ["LOCAL_WORLD_SIZE"] = str(spec.tp)
    cls = private_class(spec)
    if spec.is_fused:
        # NxD would otherwise keep the process group of the previous fused model.
        parallel_state._SPECULATIVE_DRAFT_GROUP = None
        return cls(spec.model.path, fused_config(spec, cls))
    model = cls(spec.model.path, inference_config(spec, cls))
    if spec.verify_width:
        # NxDI builds the verify graph in place of the plain decode graph, and we need both.
        model.enable_token_generation()
        # The priority graph chooses the layout of the weights for all graphs, so only one graph may
        # have priority.
        model.speculation_model.priority_model_idx = None
    if spec.lora and support.release() < (0, 8):
        # We write adapters into their tables in the checkpoint's layout, so the compiler must not
        # change it. This release can exempt weights only by the tracer's internal names, so we give
        # no graph priority, and all weights keep their layout.
        model.token_generation_model.priority_model_idx = None
    if support.applies_masks(spec):
        masking.add_to(model, spec)
    return model


def _adopt(spec: GraphSpec, folder: str) -> Any:
    """Creates the model for a build by one of AWS's backends.

    It has the settings that were saved with the build, and the weights of the model being served.
    """
    os.environ["LOCAL_WORLD_SIZE"] = str(spec.tp)
    cls = model_class(spec.model.config["model_type"])
    config = cls.get_config_cls().load(folder)
    config._name_or_path = spec.model.path
    if config.neuron_config.quantized:
        config.tie_word_embeddings = False
    for key in "quantized_checkpoints_path", "skip_warmup":
        if key in spec.overrides:
            setattr(config.neuron_config, key, spec.overrides[key])
    return cls(spec.model.path, config)


def _set_bias(prefix: str, tensor: torch.Tensor, state_dict: dict[str, Any]) -> None:
    """NxD leaves this method unimplemented, and so cannot load 8-bit attention that has biases."""
    state_dict[f"{prefix}bias"] = tensor


class _Once(logging.Filter):
    """Lets each warning through once. NxDI repeats them for every layer of every graph."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_new = message not in self._seen
        if record.levelno == logging.WARNING:
            self._seen.add(message)
        return is_new


QuantizedParallelLinearLayerStateDictAdaptor.set_bias_to_state_dict = staticmethod(_set_bias)
if support.release() < (0, 8):
    nxd_quantize.direct_cast_quantize = fp8_cache.saturating_cast
logging.getLogger("Neuron").addFilter(_Once())
