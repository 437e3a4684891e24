"""Makes a server answer every open request before it stops, and exit with a true status.

At SIGTERM, releases up to 0.16 stop the engine, and then wait without limit for answers that can
no longer come.
"""

from __future__ import annotations

import asyncio
import functools
import json
from http import HTTPStatus
from typing import Any

from vllm_neuron.patches.wrapping import around, engine_of, needed_by

# With several API servers, vLLM kills each of them 5 s after it has passed the signal on.
_FINISHING_SECONDS = 3
_SENDING_SECONDS = 1
_ERROR = {
    "message": "The server is shutting down. Send the request again.",
    "type": "ServiceUnavailableError",
    "param": None,
    "code": HTTPStatus.SERVICE_UNAVAILABLE.value,
}
_BODY = json.dumps({"error": _ERROR}).encode()


@functools.cache
def install() -> None:
    _answer_open_requests()
    _fail_if_engine_died()


@needed_by("0.9.2", "0.13.0", "0.16.0")
def _answer_open_requests() -> None:
    import uvicorn

    @around(uvicorn.Server, "serve")
    async def _serve(original: Any, server: Any, *args: Any, **kwargs: Any) -> None:
        config = server.config
        if not engine_of(server):
            await original(server, *args, **kwargs)
            return
        config.loaded_app = requests = OpenRequests(config.loaded_app)
        try:
            await original(server, *args, **kwargs)
        except asyncio.CancelledError:  # This is how vLLM passes a signal on.
            await requests.close()
            raise

    @around(uvicorn.Server, "shutdown")
    async def _shutdown(original: Any, server: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(requests := getattr(server.config, "loaded_app", None), OpenRequests):
            await requests.close()  # The server also stops when its engine has died.
            # Only clients that do not read their answers are left.
            server.config.timeout_graceful_shutdown = _SENDING_SECONDS
        await original(server, *args, **kwargs)


class OpenRequests:
    """An ASGI application around vLLM's, which can end the requests of any route with a 503."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        response = _Response(send)
        if self._is_closed:
            await response.fail()
            return
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        try:
            await self._app(scope, receive, response.send)
        except asyncio.CancelledError:
            if not self._is_closed:
                raise
            await response.fail()
        finally:
            self._tasks.discard(task)

    async def close(self) -> None:
        """Refuses new requests, lets the open ones finish for a moment, and fails the rest."""
        self._is_closed = True
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_FINISHING_SECONDS)
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_SENDING_SECONDS)


class _Response:
    """Knows how far a response has come, and so how an error can still be sent."""

    def __init__(self, send: Any) -> None:
        self._send = send
        self._has_started = self._is_event_stream = self._has_ended = False

    async def send(self, message: dict[str, Any]) -> None:
        if self._has_ended:
            return
        await self._send(message)
        if message["type"] == "http.response.start":
            content_type = dict(message.get("headers", ())).get(b"content-type", b"")
            self._has_started = True
            self._is_event_stream = content_type.startswith(b"text/event-stream")
        else:
            self._has_ended = not message.get("more_body")

    async def fail(self) -> None:
        if not self._has_started:
            headers = [(b"content-type", b"application/json"), (b"connection", b"close")]
            start = {"type": "http.response.start", "status": _ERROR["code"], "headers": headers}
            await self.send(start)
            await self.send({"type": "http.response.body", "body": _BODY})
        elif self._is_event_stream:
            events = b"data: " + _BODY + b"\n\ndata: [DONE]\n\n"
            await self.send({"type": "http.response.body", "body": events})


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _fail_if_engine_died() -> None:
    """When its engine dies, vLLM's server stops with status 0, and supervisors leave it down."""
    import uvicorn

    @around(uvicorn.Server, "serve")
    async def _(original: Any, server: Any, *args: Any, **kwargs: Any) -> None:
        engine = engine_of(server)
        await original(server, *args, **kwargs)
        # A signal to the whole process group ends the engine too, and is no failure.
        # 0.35 takes the signal itself, and then stops its engine before its server.
        resources = getattr(getattr(engine, "engine_core", None), "resources", None)
        got_signal = getattr(server, "_captured_signals", None)
        was_asked_to_stop = got_signal or getattr(resources, "stop_requested", False)
        if engine and engine.errored and not was_asked_to_stop:
            raise RuntimeError("The server stops because its engine has died. The cause is above.")
