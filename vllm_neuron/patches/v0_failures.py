"""Lets any number of requests fail in one step of vLLM 0.9.2.

vLLM's own way is an exception from the worker. That fails one request, loses the outputs that the
step had ready, and hangs the engine if the last request of a batch fails too. So our worker ends
its step normally, and the failed requests are aborted before vLLM reads their tokens. They are
then reported one at a time, in the way that the engine's caller expects.
"""

from __future__ import annotations

from collections import deque
from contextvars import ContextVar
from typing import Any

import torch
from vllm.engine.async_llm_engine import AsyncLLMEngine
from vllm.engine.llm_engine import LLMEngine
from vllm.entrypoints.llm import LLM
from vllm.outputs import PoolingOutput, PoolingRequestOutput, RequestOutput
from vllm.worker.model_runner_base import InputProcessingError

from vllm_neuron.compat import failures
from vllm_neuron.patches.wrapping import around, needed_by, set_to

_is_offline_batch = ContextVar("vllm_neuron_is_offline_batch", default=False)


@needed_by("0.9.2")
def install() -> None:
    # One of these two is the first to read a step's tokens.
    for name in "_advance_to_next_step", "_process_model_outputs":
        around(LLMEngine, name)(_abort_failed_requests)
    _report_from_step()
    _report_to_offline_batches()
    _report_to_streams()


def _unreported(engine: Any) -> deque[Any]:
    """Returns the queue of final outputs of failed requests that the caller has yet to get."""
    found: deque[Any] = vars(engine).setdefault("_neuron_failures", deque())
    return found


def _abort_failed_requests(original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if causes := engine.model_executor.driver_worker.model_runner.take_failures():
        for group in [group for scheduler in engine.scheduler for group in scheduler.running]:
            # It may have been stopped by its last token, or aborted with a sibling.
            if (cause := causes.get(group.first_seq.seq_id)) and not group.is_finished():
                siblings = engine.seq_id_to_seq_group.get(group.request_id)  # Set if n > 1.
                request = siblings.assembled_seq_group if siblings else group
                engine.abort_request(request.request_id)
                _unreported(engine).append(_last_output(request, cause))
    return original(engine, *args, **kwargs)


def _last_output(request: Any, cause: str) -> Any:
    if request.sampling_params is None:
        empty = PoolingOutput(torch.empty(0))
        output = PoolingRequestOutput(request.request_id, empty, request.prompt_token_ids, True)
        failures.mark_embedding(output, cause)
        return output
    output = RequestOutput.from_seq_group(request, False, {})
    for completion in output.outputs:
        if completion.finish_reason == "abort":
            completion.finish_reason, completion.stop_reason = "error", cause
    return output


def _report_from_step() -> None:
    """vLLM's server sends the cause of this exception to one client, and goes on."""

    @around(LLMEngine, "step")
    def _step(original: Any, engine: Any) -> Any:
        if not _unreported(engine):
            return original(engine)
        output = _unreported(engine).popleft()
        if _is_offline_batch.get():
            return [output]
        cause = failures.cause_of(output)
        raise InputProcessingError(output.request_id, cause) from ValueError(cause)

    @around(LLMEngine, "has_unfinished_requests")
    def _has_unfinished(original: Any, engine: Any) -> bool:
        return bool(original(engine) or _unreported(engine))


def _report_to_offline_batches() -> None:
    """An exception from ``LLM.generate`` would take the other requests' answers with it."""

    @around(LLM, "_run_engine")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        with set_to(_is_offline_batch, True):
            return original(*args, **kwargs)


def _report_to_streams() -> None:
    """This engine serves under --disable-frontend-multiprocessing, and any exception ends it."""

    @around(AsyncLLMEngine, "engine_step")
    async def _(original: Any, server: Any, *args: Any, **kwargs: Any) -> Any:
        has_requests = await original(server, *args, **kwargs)
        while unreported := _unreported(server.engine):
            output = unreported.popleft()
            error = ValueError(failures.cause_of(output))
            server._request_tracker.process_exception(output.request_id, error)
        return has_requests
