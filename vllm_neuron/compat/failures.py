"""How a request that failed alone learns why, in the same way on every release.

Offline, a completion has the ``finish_reason`` "error" and the cause as its ``stop_reason``. An
embedding is empty, a score is NaN, and the output has an ``error``. A server's engine raises the
cause. Its routes answer with status 500 if the device crashed or its output was not finite, and
with 400 if the request asked for something impossible.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import math
import sys
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from vllm import outputs

from vllm_neuron.core.recovery import RequestError

logger = logging.getLogger(__name__)

BadRequest: type[Exception] = ValueError
with contextlib.suppress(ImportError):  # 0.35 answers a plain ValueError with an empty 500.
    BadRequest = importlib.import_module("vllm.exceptions").VLLMValidationError

# A cause travels between vLLM's processes as a string, so its first words say whose fault it is.
_SERVERS_FAULT = "The server failed on this request. "
_SERVER_ERROR_HOMES = (
    "vllm.exceptions",
    "vllm.entrypoints.openai.engine.serving",
    "vllm.entrypoints.openai.serving_engine",
)

# While ``LLM.score`` runs, this collects the error of each text that fails, by its request id.
failed_texts: ContextVar[dict[str, Any] | None] = ContextVar("vllm_neuron_failed", default=None)


@dataclass(frozen=True)
class _RequestError:
    """Takes the place of vLLM's ``RequestError`` on the releases before 0.35."""

    code: str
    message: str


def describe(error: Exception) -> str:
    """Returns the text for the client, which is never empty.

    Our own errors are ValueErrors with a full message. A user's logits processor may raise any
    other type, so that type is named too.
    """
    if isinstance(error, RequestError):
        return f"{_SERVERS_FAULT}{error}"
    return str(error) if isinstance(error, ValueError) and str(error) else repr(error)


def exception_for(cause: str) -> Exception:
    """Returns the exception that makes a server's routes send the cause with the right status."""
    kind: type[Exception] = BadRequest
    if cause.startswith(_SERVERS_FAULT):  # Whichever of these modules has the class is imported.
        found = (
            getattr(sys.modules.get(each), "GenerationError", None) for each in _SERVER_ERROR_HOMES
        )
        kind = next(filter(None, found), Exception)
    return kind(cause)


def mark_embedding(output: Any, cause: str) -> None:
    logger.warning("Request %s has no embedding. %s", output.request_id, cause)
    output.error = getattr(outputs, "RequestError", _RequestError)("validation_error", cause)
    if (failed := failed_texts.get()) is not None:
        failed[output.request_id] = output.error
        output.outputs = no_score()


def no_score() -> Any:
    """Returns a PoolingOutput that is NaN as a score, and in its cosine with any embedding."""
    return outputs.PoolingOutput(torch.full((1,), math.nan))


def cause_of(output: Any) -> str | None:
    """Returns why the worker failed this RequestOutput or PoolingRequestOutput, or else None."""
    if isinstance(output, outputs.PoolingRequestOutput):
        error = getattr(output, "error", None)
        return error.message if error and error.code == "validation_error" else None
    for completion in output.outputs:
        if completion.finish_reason == "error" and isinstance(completion.stop_reason, str):
            return completion.stop_reason
    return None
