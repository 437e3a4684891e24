"""Makes an API key guard every route but the health checks, the version and the metrics.

vLLM guards only a few prefixes, which leaves /invocations, /score, /sleep and others open.
"""

from __future__ import annotations

import hashlib
import hmac
import os
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

from starlette._utils import get_route_path
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.patches.wrapping import around, needed_by

OPEN_PATHS = "/health", "/health_generate", "/ping", "/version", "/metrics", "/load"


def install() -> None:
    _guard_every_route()
    _refuse_other_front_ends()


class RequireKey:
    """ASGI middleware that lets a request pass only with one of the keys, or to an open path."""

    def __init__(self, app: ASGIApp, keys: Iterable[str]) -> None:
        self._app = app
        # Digests have one length, so the time of a comparison says nothing about a key.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_open(scope) or self._has_key(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)  # This fails the handshake with 403.
        else:
            challenge = {"WWW-Authenticate": "Bearer"}
            refusal = JSONResponse({"error": "Unauthorized"}, HTTPStatus.UNAUTHORIZED, challenge)
            await refusal(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        given = hashlib.sha256(key.encode("latin-1")).digest()  # These are the header's own bytes.
        matches = [hmac.compare_digest(given, each) for each in self._digests]
        return scheme.lower() == "bearer" and any(matches)


def _is_open(scope: Scope) -> bool:
    if scope["type"] != "http":
        return False
    headers = Headers(scope=scope)
    # A browser sends no key with a preflight. vLLM's CORS middleware answers it, and no route runs.
    is_preflight = "origin" in headers and "access-control-request-method" in headers
    if scope["method"] == "OPTIONS" and is_preflight:
        return True
    # This is the path that the router sees, without any --root-path.
    return get_route_path(scope).removesuffix("/") in OPEN_PATHS


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _guard_every_route() -> None:
    """Ours takes the place of vLLM's middleware, so vLLM still decides which keys there are."""

    @around(Starlette, "add_middleware")
    def _(original: Any, app: Any, middleware: Any, *args: Any, **options: Any) -> None:
        # vLLM 0.9.2 defines the class in the module that `python -m` runs.
        is_vllms = getattr(middleware, "__module__", "").startswith(("vllm.", "__main__"))
        keys = options.get("tokens") or options.get("api_token")
        if is_vllms and keys and middleware.__name__ == "AuthenticationMiddleware":
            original(app, RequireKey, keys=[keys] if isinstance(keys, str) else keys)
        else:
            original(app, middleware, *args, **options)


@needed_by("0.24.0", "0.35.0")
def _refuse_other_front_ends() -> None:
    """The gRPC server and the one in Rust run no middleware of ours."""
    from vllm import envs
    from vllm.engine.arg_utils import EngineArgs

    from_cli_args = EngineArgs.from_cli_args.__func__

    def from_flags(owner: Any, flags: Any) -> Any:
        if getattr(flags, "api_key", None) or os.environ.get("VLLM_API_KEY"):
            others = {
                "--grpc": getattr(flags, "grpc", False),
                "VLLM_USE_RUST_FRONTEND": getattr(envs, "VLLM_USE_RUST_FRONTEND", False),
            }
            if chosen := " and ".join(name for name, is_on in others.items() if is_on):
                raise UnsupportedError(
                    f"An API key is set, but it would not guard every route under {chosen}. "
                    "Remove that, or remove the key and guard the server with a proxy."
                )
        return from_cli_args(owner, flags)

    EngineArgs.from_cli_args = classmethod(from_flags)
