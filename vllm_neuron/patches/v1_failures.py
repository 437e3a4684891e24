"""Carries the cause of a failed request from our V1 scheduler to whoever sent the request."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncGenerator
from typing import Any

from vllm.v1.engine import FinishReason

from vllm_neuron.compat import failures
from vllm_neuron.patches.wrapping import around, needed_by


@needed_by("0.13.0", "0.16.0", "0.24.0", "0.35.0")
def keep_embedding_errors() -> None:
    """The cause travels as the ``stop_reason``, which the output of an embedding lacks."""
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
@needed_by("0.13.0", "0.16.0", "0.24.0", "0.35.0")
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
                raise failures.exception_for(cause)
            yield output
