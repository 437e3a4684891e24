"""How a request that failed alone learns why, in the same way on every release.

Offline, a completion has the ``finish_reason`` "error" and the cause as its ``stop_reason``. An
embedding is empty, and its output has an ``error``. A server's engine raises the cause, which
every route answers with status 400, since sending the same request again would not help.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
from dataclasses import dataclass
from typing import Any

from vllm import outputs

logger = logging.getLogger(__name__)

BadRequest: type[Exception] = ValueError
with contextlib.suppress(ImportError):  # 0.35 answers a plain ValueError with an empty 500.
    BadRequest = importlib.import_module("vllm.exceptions").VLLMValidationError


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
    return str(error) if isinstance(error, ValueError) and str(error) else repr(error)


def mark_embedding(output: Any, cause: str) -> None:
    logger.warning("Request %s has no embedding. %s", output.request_id, cause)
    output.error = getattr(outputs, "RequestError", _RequestError)("validation_error", cause)


def cause_of(output: Any) -> str | None:
    """Returns why the worker failed this RequestOutput or PoolingRequestOutput, or else None."""
    if isinstance(output, outputs.PoolingRequestOutput):
        error = getattr(output, "error", None)
        return error.message if error and error.code == "validation_error" else None
    for completion in output.outputs:
        if completion.finish_reason == "error" and isinstance(completion.stop_reason, str):
            return completion.stop_reason
    return None
