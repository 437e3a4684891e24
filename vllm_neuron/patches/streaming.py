"""Gives a refused streaming request its status.

vLLM sends "200 OK" before the engine has run the request, and a refusal then comes as an event.
With this patch, the response waits briefly for its first event.
"""

from __future__ import annotations

import asyncio
import functools
import importlib
import json
from collections.abc import AsyncGenerator
from http import HTTPStatus
from typing import Any

from vllm_neuron.compat import versions
from vllm_neuron.patches.wrapping import around, needed_by

# A refusal comes at once. A request that is queued for longer gets its headers after this.
_PATIENCE_SECONDS = 5
_HANDLERS = (
    ("serving_completion", "completion.serving", "OpenAIServingCompletion", "create_completion"),
    ("serving_chat", "chat_completion.serving", "OpenAIServingChat", "create_chat_completion"),
)


@functools.cache
@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def install() -> None:
    for old, new, owner, method in _HANDLERS:
        name = old if versions.RELEASE < (0, 14) else new
        module = importlib.import_module(f"vllm.entrypoints.openai.{name}")
        around(getattr(module, owner), method)(_refuse_before_streaming)


async def _refuse_before_streaming(original: Any, handler: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        events = await original(handler, *args, **kwargs)
    except Exception as failure:
        if (0, 14) <= versions.RELEASE < (0, 17):  # Its routes would send this with "200 OK".
            return handler.create_error_response(failure)
        raise
    if not isinstance(events, AsyncGenerator):
        return events
    first = asyncio.ensure_future(anext(events))
    try:
        await asyncio.wait([first], timeout=_PATIENCE_SECONDS)
    except asyncio.CancelledError:  # The client hung up, and this aborts its request.
        first.cancel()
        raise
    if first.done() and first.result().startswith('data: {"error"'):
        await events.aclose()
        error = json.loads(first.result().removeprefix("data: "))["error"]
        status = HTTPStatus(error["code"])
        return handler.create_error_response(error["message"], error["type"], status)
    return _resume(first, events)


async def _resume(first: asyncio.Future[str], rest: AsyncGenerator[str]) -> AsyncGenerator[str]:
    yield await first
    async for event in rest:
        yield event
