"""Carries a request's failure from the V1 worker to whoever sent the request."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncGenerator
from typing import Any

import torch
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from vllm_neuron.compat import failures
from vllm_neuron.compat.wrapping import around


def install() -> None:
    _fail_single_requests()
    _keep_an_embeddings_cause()


def _fail_single_requests() -> None:
    """A worker has no way to fail one request: an exception from it ends the server."""
    from vllm.v1.core.sched.scheduler import Scheduler

    @around(Scheduler, "update_from_output")
    def _(original: Any, scheduler: Any, scheduled: Any, output: Any) -> Any:
        failed = [
            (request, cause)
            for request_id, cause in getattr(output, "failures", {}).items()
            if (request := scheduler.requests.get(request_id)) and not request.is_finished()
        ]
        for request, _ in failed:
            scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        outputs = original(scheduler, scheduled, output)
        for request, cause in failed:
            ending = EngineCoreOutput(
                request.request_id,
                [],
                # Without a tensor, vLLM would try to detokenize for an embedding request.
                pooling_output=torch.empty(0) if request.pooling_params else None,
                finish_reason=FinishReason.ERROR,
                stop_reason=cause,
            )
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(ending)
        return outputs


def _keep_an_embeddings_cause() -> None:
    """The output of an embedding request has no ``stop_reason``."""
    from vllm.v1.engine.output_processor import RequestState

    @around(RequestState, "make_request_output")
    def _(
        original: Any,
        state: Any,
        new_token_ids: Any,
        pooling_output: Any,
        finish_reason: Any,
        stop_reason: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        output = original(
            state, new_token_ids, pooling_output, finish_reason, stop_reason, *args, **kwargs
        )
        if pooling_output is not None and finish_reason == FinishReason.ERROR and stop_reason:
            failures.mark_embedding(output, stop_reason)
        return output


@functools.cache
def raise_causes() -> None:
    """vLLM's routes answer a failed output with "Internal server error", and drop its cause."""
    from vllm.v1.engine.async_llm import AsyncLLM

    for name in "generate", "encode":
        around(AsyncLLM, name)(_raise_cause)


async def _raise_cause(original: Any, *args: Any, **kwargs: Any) -> AsyncGenerator[Any]:
    # Closing vLLM's generator aborts the request's other samples.
    async with contextlib.aclosing(original(*args, **kwargs)) as outputs:
        async for output in outputs:
            if cause := failures.cause_of(output):
                raise failures.BadRequest(cause)
            yield output
