"""Patches of the V1 engine, which vLLM 0.13 and later have."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal

from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.request import Request

from vllm_neuron.compat import versions
from vllm_neuron.compat.failures import BadRequest
from vllm_neuron.engine import adapters, admission, metrics, pooling
from vllm_neuron.engine.media import arrays
from vllm_neuron.patches import ray_executor, v1_failures
from vllm_neuron.patches.wrapping import around, needed_by


def install() -> None:
    _admit_requests()
    _snapshot_adapters()
    _identify_media()
    v1_failures.keep_embedding_errors()
    _stop_inside_drafts()
    _overlap_beside_draft_heads()
    _record_our_stats()
    _finish_steps_on_demand()
    ray_executor.install()
    if versions.RELEASE < (0, 14):
        _take_drafts_in_process()


@needed_by("0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _admit_requests() -> None:
    """Checks each request before it is queued.

    The platform's validate_request hook sees neither the engine's settings nor the adapter.
    """
    from vllm.v1.engine.input_processor import InputProcessor

    @around(InputProcessor, "process_inputs")
    def _(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
        request = original(processor, *args, **kwargs)
        validator = admission.validator_of(processor.vllm_config)
        try:
            validator.check_vectors(request)
            stand_ins = [] if request.prompt_embeds is None else [0] * len(request.prompt_embeds)
            validator.check(request.prompt_token_ids or stand_ins, request.sampling_params)
            if getattr(request, "resumable", False) and request.sampling_params.structured_outputs:
                raise ValueError(
                    "A prompt that is streamed in parts cannot have structured_outputs, because "
                    "vLLM would drop them after its first part. Send the whole prompt at once."
                )
            if params := request.pooling_params:
                pooling.check(params, request.prompt_token_ids, processor.model_config)
            if request.lora_request:
                request.lora_request = validator.check_adapter(request.lora_request)
        except ValueError as error:
            raise BadRequest(str(error)) from error
        return request


@needed_by("0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _snapshot_adapters() -> None:
    """Reads a request's adapter as the request arrives, so that later changes do not reach it.

    vLLM knows an adapter only by its name, and the worker first sees it when it is scheduled.
    """

    @around(Request, "from_engine_core_request")
    def _(original: Any, request: Any, block_hasher: Any, *args: Any, **kwargs: Any) -> Any:
        if not request.lora_request:
            return original(request, block_hasher, *args, **kwargs)
        request = copy.copy(request)
        request.lora_request = adapters.with_snapshot(request.lora_request)
        # The salt keeps two versions of one adapter from sharing blocks of the prefix cache.
        request.cache_salt = request.lora_request.adapter.version + (request.cache_salt or "")
        # 0.35 may pass the hashes that a front end made, which lack this salt.
        return original(request, block_hasher)


@needed_by("0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _identify_media() -> None:
    """vLLM's prefix cache and its encoder cache know an image by the UUID that a client gave it.

    Two clients may give one UUID to different images, so the pixels' digest takes its place.
    """

    @around(Request, "from_engine_core_request")
    def _(original: Any, request: Any, block_hasher: Any, *args: Any, **kwargs: Any) -> Any:
        if not request.mm_features:
            return original(request, block_hasher, *args, **kwargs)
        request = copy.copy(request)
        request.mm_features = [
            dataclasses.replace(each, identifier=arrays.digest_of(arrays.arrays_of(each)))
            for each in request.mm_features
        ]
        return original(request, block_hasher)  # A front end's hashes would have the UUIDs.


@needed_by("0.13.0", "0.16.0", "0.24.0")
def _overlap_beside_draft_heads() -> None:
    """vLLM takes a draft head for n-grams, with which it would refuse async scheduling."""
    from vllm.config import vllm as config

    if hasattr(config, "EagleModelTypes"):  # Only that check reads this name.
        config.EagleModelTypes = Literal[config.EagleModelTypes, "ngram"]


@needed_by("0.13.0", "0.16.0", "0.24.0")
def _stop_inside_drafts() -> None:
    """vLLM looks for stop strings only after all of a step's tokens, and in their list's order.

    With drafts, an answer could run past one stop string to another, and had tokens after its end.
    """
    from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer
    from vllm.v1.engine.logprobs import LogprobsProcessor
    from vllm.v1.engine.output_processor import OutputProcessor

    if hasattr(OutputProcessor, "_trim_surplus_tokens"):
        return

    @around(BaseIncrementalDetokenizer, "update")
    def update(original: Any, detokenizer: Any, tokens: list[int], ends_on_stop_token: bool) -> Any:
        if len(tokens) < 2 or not detokenizer.stop:
            return original(detokenizer, tokens, ends_on_stop_token)
        for count, token in enumerate(tokens, 1):
            if stop := original(detokenizer, [token], ends_on_stop_token and count == len(tokens)):
                del tokens[count:]  # vLLM goes on to make the request's output of this list.
                return stop
        return None

    @around(LogprobsProcessor, "update_from_output")
    def _(original: Any, processor: Any, output: Any) -> None:
        logprobs, count = output.new_logprobs, len(output.new_token_ids)
        if logprobs is not None and len(logprobs[0]) > count:
            output.new_logprobs = type(logprobs)(*(each[:count] for each in logprobs[:3]))
        original(processor, output)


@needed_by("0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _record_our_stats() -> None:
    """Publishes the statistics that our scheduler has sent to the process that serves /metrics.

    vLLM's plugins for statistics would not do. An offline engine does not load them, and one that
    is installed turns statistics on despite --disable-log-stats, on any platform.
    """
    from vllm.v1.metrics.loggers import StatLoggerManager
    from vllm.v1.serial_utils import MsgpackDecoder

    from vllm_neuron.compat.v1 import NeuronEngineCoreOutputs

    @around(MsgpackDecoder, "__init__")
    def _(original: Any, decoder: Any, t: Any = None, *args: Any, **kwargs: Any) -> None:
        original(decoder, NeuronEngineCoreOutputs if t is EngineCoreOutputs else t, *args, **kwargs)

    @around(StatLoggerManager, "record")
    def _(original: Any, manager: Any, scheduler_stats: Any, *args: Any, **kwargs: Any) -> Any:
        if ours := getattr(scheduler_stats, "neuron_stats", None):
            model, stats = ours
            metrics.record(model, kwargs.get("engine_idx") or 0, stats)
        return original(manager, scheduler_stats, *args, **kwargs)


class _OnDemand(Future[Any]):
    """A future that computes its result in the thread that asks for it."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        super().__init__()
        self._compute = compute

    def result(self, timeout: float | None = None) -> Any:
        if not self.done():
            self.set_result(self._compute())
        return super().result()


class _OnDemandExecutor:
    submit = _OnDemand


@needed_by("0.13.0", "0.16.0")
def _finish_steps_on_demand() -> None:
    """0.13 and 0.16 collect a step on a second thread, while the first launches the next.

    The Neuron runtime is not documented to allow that, so the step is collected on demand, as in
    0.35. An executor subclass would not do, because 0.16 refuses async scheduling on one.
    """
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    @around(UniProcExecutor, "_init_executor")
    def _(original: Any, executor: Any) -> None:
        original(executor)
        if getattr(executor, "async_output_thread", None):
            executor.async_output_thread = _OnDemandExecutor()


@needed_by("0.13.0")
def _take_drafts_in_process() -> None:
    """When the engine runs in the caller's process, 0.13 never asks the worker for drafts.

    The missing call belongs in the middle of vLLM's method, so this patch replaces the method.
    """
    from vllm.v1.engine.core_client import InprocClient

    @around(InprocClient, "get_output")
    def _(original: Any, client: Any) -> Any:
        outputs, has_run = client.engine_core.step_fn()
        client.engine_core.post_step(has_run)
        return (outputs or {}).get(0) or EngineCoreOutputs()
