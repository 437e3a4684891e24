"""Patches of the V1 engine, and the types that differ between its releases."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
from vllm.v1 import kv_cache_interface
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_neuron.compat import v1_failures, versions
from vllm_neuron.compat.failures import BadRequest
from vllm_neuron.compat.wrapping import around
from vllm_neuron.engine import adapters, admission, metrics

_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(ModelRunnerOutput)}


class StepOutput(ModelRunnerOutput):
    """``failures`` gives, by request id, why a request must end alone."""

    failures: dict[str, str]
    stats: dict[str, Any] | None


def step_output(
    request_ids: list[str],
    failures: dict[str, str],
    stats: dict[str, Any] | None = None,
    **fields: Any,
) -> StepOutput:
    if "req_id_to_index" in _OUTPUT_FIELDS:  # Gone in 0.35.
        fields["req_id_to_index"] = {each: index for index, each in enumerate(request_ids)}
    empty: dict[str, Any] = {"sampled_token_ids": [], "logprobs": None, "prompt_logprobs_dict": {}}
    # 0.13 has no defaults.
    output = StepOutput(req_ids=request_ids, **{**empty, "pooler_output": [], **fields})
    output.failures, output.stats = failures, stats
    return output


def grammar_rows(
    grammar: Any, drafts: dict[str, list[int]], most_drafts: int
) -> Iterator[tuple[str, Any]]:
    """Each request's rows of a GrammarOutput's bitmask, given the step's scheduled ``drafts``.

    Up to 0.16 a request has one row more than it has drafts. In 0.35 all have as many rows as the
    most drafts would need. Where the two layouts have the same size, they are the same.
    """
    request_ids, bitmask = grammar.structured_output_request_ids, grammar.grammar_bitmask
    has_fixed_stride = len(bitmask) == len(request_ids) * (1 + most_drafts)
    first = 0
    for request_id in request_ids:
        count = 1 + (most_drafts if has_fixed_stride else len(drafts.get(request_id, ())))
        # A copy, because vLLM fills the same array for the next step.
        yield request_id, bitmask[first : first + count].copy()
        first += count


def cache_description(block_size: int) -> tuple[dict[str, Any], int]:
    """A token-sized stand-in layer, and its bytes a block. The scheduler only counts blocks."""
    sizes = {"block_size": block_size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    if hasattr(kv_cache_interface, "KVCacheLayerConfig"):
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        spec = kv_cache_interface.AttentionSpec(**sizes)
        return {"neuron": FullAttentionManager.layer_config(spec)}, spec.page_size_bytes
    spec = kv_cache_interface.FullAttentionSpec(**sizes)
    return {"neuron": spec}, spec.page_size_bytes


def compilation_times(seconds: float) -> Any:
    from vllm.v1.worker import worker_base

    times = getattr(worker_base, "CompilationTimes", None)
    return times and times(language_model=seconds, encoder=0.0)


def install() -> None:
    _admit_requests()
    _hold_adapters()
    v1_failures.install()
    _carry_stats()
    _finish_steps_on_demand()
    if versions.RELEASE < (0, 14):
        _take_drafts_in_process()


def _admit_requests() -> None:
    """The platform's validate_request sees neither the engine's settings nor the adapter."""
    from vllm.v1.engine.input_processor import InputProcessor

    @around(InputProcessor, "process_inputs")
    def _(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
        request = original(processor, *args, **kwargs)
        gate = admission.gate_of(processor.vllm_config)
        try:
            if request.mm_features or request.prompt_embeds is not None:
                raise ValueError("This backend takes only text or token ids as a prompt.")
            gate.check(request.prompt_token_ids, request.sampling_params)
            if request.lora_request:
                request.lora_request = gate.check_adapter(request.lora_request)
        except ValueError as error:
            raise BadRequest(str(error)) from error
        return request


def _hold_adapters() -> None:
    """vLLM knows an adapter by its name, and first shows it to the worker when it schedules it."""

    @around(Request, "from_engine_core_request")
    def _(original: Any, request: Any, block_hasher: Any, *args: Any, **kwargs: Any) -> Any:
        if not request.lora_request:
            return original(request, block_hasher, *args, **kwargs)
        request = copy.copy(request)
        request.lora_request = adapters.holding(request.lora_request)
        # So that the prefix cache shares no blocks between two versions of one adapter.
        request.cache_salt = request.lora_request.adapter.version + (request.cache_salt or "")
        # 0.35 may pass the hashes that a front end made, which lack this salt.
        return original(request, block_hasher)


def _carry_stats() -> None:
    """/metrics is served by another process. Ours ride in a field that only KV connectors use."""
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.metrics.loggers import StatLoggerManager

    @around(Scheduler, "update_from_output")
    def _send(original: Any, scheduler: Any, scheduled: Any, output: Any) -> Any:
        outputs = original(scheduler, scheduled, output)
        for each in outputs.values():
            if each.scheduler_stats and getattr(output, "stats", None):
                model = scheduler.vllm_config.model_config.served_model_name
                each.scheduler_stats.kv_connector_stats = {"model": model, "stats": output.stats}
        return outputs

    @around(StatLoggerManager, "record")
    def _take(original: Any, manager: Any, scheduler_stats: Any, *args: Any, **kwargs: Any) -> Any:
        if carried := scheduler_stats and scheduler_stats.kv_connector_stats:
            scheduler_stats.kv_connector_stats = None
            metrics.record(carried["model"], kwargs.get("engine_idx") or 0, carried["stats"])
        return original(manager, scheduler_stats, *args, **kwargs)


class _OnDemand(Future[Any]):
    def __init__(self, compute: Callable[[], Any]) -> None:
        super().__init__()
        self._compute = compute

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            self.set_result(self._compute())
        return super().result()


class _OnDemandExecutor:
    submit = _OnDemand


def _finish_steps_on_demand() -> None:
    """0.13 and 0.16 collect a step on a second thread, while the first launches the next.

    The Neuron runtime is not documented to allow that. Collect on demand, as 0.35 does.
    """
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    @around(UniProcExecutor, "_init_executor")
    def _(original: Any, executor: Any) -> None:
        original(executor)
        if getattr(executor, "async_output_thread", None):
            executor.async_output_thread = _OnDemandExecutor()


def _take_drafts_in_process() -> None:
    """With the core in the caller's process, 0.13 never asks for drafts."""
    from vllm.v1.engine.core_client import InprocClient

    @around(InprocClient, "get_output")
    def _(original: Any, client: Any) -> Any:
        outputs, has_run = client.engine_core.step_fn()
        client.engine_core.post_step(has_run)
        return (outputs or {}).get(0) or EngineCoreOutputs()
