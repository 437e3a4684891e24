"""Compiles and loads a model on NxDI."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import tempfile
import time
from typing import Any

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.fixed_batch import FixedBatchDevice
from vllm_neuron.frameworks.nxdi import kv_heads
from vllm_neuron.frameworks.nxdi.config import inference_config, model_class
from vllm_neuron.frameworks.nxdi.contiguous import ContiguousGraphs
from vllm_neuron.frameworks.nxdi.paged import PagedDevice

_WARM_UP_SECONDS = 10


def load(spec: Spec) -> Device:
    os.environ["LOCAL_WORLD_SIZE"] = str(spec.tp)  # NxD for SDK 2.25 needs it at degree 4.
    cls = _private_class(spec)
    model = cls(spec.model.path, inference_config(spec, cls))
    if model.neuron_config.speculation_length:
        model.enable_token_generation()  # NxDI builds its wide graph in place of this one.
    _compile_and_load(model)
    if spec.paging:
        return PagedDevice(model, spec)
    return FixedBatchDevice(ContiguousGraphs(model, spec))


def _private_class(spec: Spec) -> Any:
    """A subclass for this load alone, since NxDI keeps the state of a fused load on the class."""
    base = model_class(spec.model.config["model_type"])

    def convert(weights: dict[str, Any], config: Any) -> Any:
        if kv_heads.needs_copies(spec):
            kv_heads.copy_heads(weights, spec)
        return base.convert_hf_to_neuron_state_dict(weights, config)

    return type(base.__name__, (base,), {"convert_hf_to_neuron_state_dict": staticmethod(convert)})


def _compile_and_load(model: Any) -> None:
    with tempfile.TemporaryDirectory(prefix="vllm-neuron-") as folder:
        # NxD empties this folder, and its default is shared by every process.
        os.environ["BASE_COMPILE_WORK_DIR"] = f"{folder}/work"
        model.compile(f"{folder}/build")
        model.load(f"{folder}/build", skip_warmup=True)
    if not model.neuron_config.skip_warmup:
        _warm_up(model)


def _warm_up(model: Any) -> None:
    """Run each graph once, small ones first. Those that time leaves out start on first use."""
    deadline, config = time.monotonic() + _WARM_UP_SECONDS, model.neuron_config
    runtime = model.traced_model.nxd_model
    by_size = itertools.zip_longest(*(graph.input_generator() for graph in model.models))
    for example in filter(None, itertools.chain.from_iterable(by_size)):
        if time.monotonic() > deadline:
            return
        # The examples hold no real tokens, and the runtime may report their NaNs.
        with contextlib.suppress(RuntimeError):
            if config.async_mode:
                runtime.forward_async([example] * config.tp_degree)[0][0].cpu()
            else:
                runtime.forward(example)


class _Once(logging.Filter):
    """NxDI repeats its warnings for every layer of every graph."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_new = message not in self._seen
        if record.levelno == logging.WARNING:
            self._seen.add(message)
        return is_new


logging.getLogger("Neuron").addFilter(_Once())
