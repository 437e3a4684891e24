"""What a server of a text model cannot show of the key: WebSockets, and other front ends."""

import argparse

import pytest
from fastapi import FastAPI, WebSocket
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect
from vllm.engine.arg_utils import AsyncEngineArgs

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.patches import installing
from vllm_neuron.patches.api_key import RequireKey


@pytest.mark.parametrize("path", ["/stream", "/health"])
def test_a_websocket_needs_the_key(path):
    app = FastAPI()
    app.add_middleware(RequireKey, keys=["k"])

    @app.websocket(path)
    async def greet(socket: WebSocket):
        await socket.accept()
        await socket.send_text("hello")

    client = TestClient(app)
    with client.websocket_connect(path, headers={"Authorization": "Bearer k"}) as socket:
        assert socket.receive_text() == "hello"
    with pytest.raises(WebSocketDisconnect), client.websocket_connect(path):
        pass


def test_a_key_is_refused_where_it_would_not_guard():
    installing.install()
    with pytest.raises(UnsupportedError, match="would not guard every route under --grpc"):
        AsyncEngineArgs.from_cli_args(argparse.Namespace(api_key=["k"], grpc=True))
