"""The program that the child process runs.

It carries out the parent's commands in order. An unexpected error from a loaded device ends it, and
the parent then starts a new child.
"""

from __future__ import annotations

import faulthandler
import logging
import os
import signal
import socket
import traceback
from collections import deque
from typing import Any

from vllm_neuron.device.interface import Device, Pending, Row
from vllm_neuron.device.spec import Build, GraphSpec, Part, Spec
from vllm_neuron.errors import error_chain
from vllm_neuron.frameworks.local import LocalFactory
from vllm_neuron.ipc import wire
from vllm_neuron.machine import exit_with_parent

logger = logging.getLogger(__name__)


class _Commands:
    _device: Device

    def __init__(self, arena: wire.Arena) -> None:
        self._arena = arena
        self._factory = LocalFactory()
        self._pending: deque[Pending] = deque()

    def build(self, spec: dict[str, Any], folder: str, work: str) -> None:
        self._factory.build(GraphSpec.from_dict(spec), folder, work)

    def quantize(self, spec: dict[str, Any], folder: str) -> None:
        self._factory.quantize(GraphSpec.from_dict(spec), folder)

    def load(self, spec: dict[str, Any], builds: dict[str, Any]) -> Any:
        by_part = {
            Part[name]: Build(GraphSpec.from_dict(part), folder)
            for name, (part, folder) in builds.items()
        }
        self._device = self._factory.load(Spec.from_dict(spec), by_part)
        return self._device.capabilities

    def submit(self, rows: list[Row]) -> None:
        self._pending.append(self._device.submit(rows))

    def collect(self) -> Any:
        return self._arena.write(self._pending.popleft()()), self._device.graph_counts.take()

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls any other method of the Device."""
        if method == "clear_cache":
            self._pending.clear()
        return getattr(self._device, method)(*arguments)


class _LevelOnEachLine(logging.Formatter):
    """The parent reads our output line by line, and logs each line at the level that it names."""

    def format(self, record: logging.LogRecord) -> str:
        lines = super().format(record).splitlines()
        return "\n".join(f"{record.levelname}|{line}" for line in lines)


def main(end: str, memory: str, parent: str) -> None:
    exit_with_parent.die_when_closed(int(parent), -os.getpgrp())
    # If a compiler inherited the socket, the parent would not notice when this process dies.
    for descriptor in end, memory:
        os.set_inheritable(int(descriptor), False)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    handler = logging.StreamHandler()
    handler.setFormatter(_LevelOnEachLine())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("vllm_neuron").setLevel(logging.INFO)
    logging.captureWarnings(True)
    try:
        _serve(wire.Channel(socket.socket(fileno=int(end))), _Commands(wire.Arena(int(memory))))
    except (EOFError, BrokenPipeError, ConnectionResetError):  # The parent has closed the socket.
        return
    except Exception:
        logger.exception("The device failed.")
        os._exit(1)  # The runtime's own clean-up may hang on a failed device.


def _serve(channel: wire.Channel, commands: _Commands) -> None:
    reply: tuple[str | None, Any]
    while True:
        name, *arguments = channel.receive()
        if name == "submit":  # This has no reply, so the parent need not wait for the device.
            commands.submit(*arguments)
            continue
        try:
            reply = None, getattr(commands, name)(*arguments)
        except tuple(wire.EXPECTED.values()) as error:
            if name == "collect":
                raise
            reply = type(error).__name__, str(error)
        except Exception as error:
            if name in ("collect", "call"):
                raise
            logger.exception("The framework failed to %s.", name)
            lines = (traceback.format_exception_only(each)[-1] for each in error_chain(error))
            reply = "", " ".join(map(str.strip, lines))
        channel.send(*reply)
