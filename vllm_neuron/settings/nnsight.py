"""Settings for an engine that runs NNsight's traces.

A trace is pickled code, so only an engine that NNsight itself starts may accept one.
"""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from vllm_neuron.device.buckets import geometric_buckets
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.machine import interpreter

WORKER = "vllm_neuron.integrations.nnsight.worker.TracingWorker"
# This key of additional_config says whether the engine accepts traces. ``resolve`` always
# overwrites it, so that no flag can turn it on.
KEY = "neuron_traces"
_LOAD_META_CALLER = "nnsight.modeling.vllm.vllm", "_load_meta"

# True while NNsight itself starts an engine.
is_starting: ContextVar[bool] = ContextVar("vllm_neuron_nnsight", default=False)


def is_describing() -> bool:
    """Whether NNsight is making this configuration only to list the model's modules.

    We search the call stack, because this is NNsight's first call into vLLM, and so we have had no
    chance to patch NNsight yet.
    """
    callers = (frame for frame, _ in traceback.walk_stack(None))
    return any(
        (caller.f_globals.get("__name__"), caller.f_code.co_name) == _LOAD_META_CALLER
        for caller in callers
    )


def apply(spec: Spec, config: Any, user_args: Mapping[str, Any]) -> Spec:
    """If NNsight is starting the engine, selects its worker and adapts the Spec to traces.

    Otherwise it only checks that the user has not named that worker.
    """
    parallel = config.parallel_config
    if not is_starting.get():
        if "nnsight" in str(parallel.worker_cls).lower():
            raise UnsupportedError(
                "NNsight's worker unpickles requests, so only NNsight may start it. "
                "Remove --worker-cls, and use nnsight.modeling.vllm.VLLM."
            )
        return spec
    if spec.speculation or not spec.task.generates:
        raise UnsupportedError("A trace follows plain generation. Remove speculation or pooling.")
    if spec.stages:
        raise UnsupportedError("A trace runs beside the whole model. Remove the pipeline's stages.")
    if user_args.get("enable_prefix_caching") or user_args.get("enable_chunked_prefill"):
        raise UnsupportedError(
            "A trace sees a whole prompt at once. Turn prefix caching and chunked prefill off."
        )
    parallel.worker_cls = WORKER
    config.scheduler_config.async_scheduling = False
    if spec.cpu:
        if interpreter.chosen():
            raise UnsupportedError("A trace runs beside the model. Unset VLLM_NEURON_PYTHON.")
        return replace(spec, prefill_buckets=geometric_buckets(16, spec.max_len))
    taps = config.additional_config.get("nnsight_taps") or ()
    if others := [tap for tap in taps if not tap.endswith(".output") or ".source." in tap]:
        raise UnsupportedError(
            f"Compiled graphs give modules' outputs, and not {others[0]}. "
            "Tap an output, or set VLLM_NEURON_CPU_MODE=1."
        )
    return replace(spec, taps=[tap.removeprefix("model.").removesuffix(".output") for tap in taps])
