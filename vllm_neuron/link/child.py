"""The child's side. It does as it is told, in order, and ends at its first unexpected error."""

from __future__ import annotations

import faulthandler
import logging
import os
import signal
import socket
import traceback
from collections import deque
from dataclasses import asdict
from typing import Any

from vllm_neuron.device import lifeline
from vllm_neuron.device.interface import Device, Pending
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.local import LocalHost
from vllm_neuron.link import wire

logger = logging.getLogger(__name__)


class _Commands:
    _device: Device

    def __init__(self, arena: wire.Arena) -> None:
        self._arena = arena
        self._host = LocalHost()
        self._pending: deque[Pending] = deque()

    def build(self, spec: dict[str, Any], folder: str, work: str) -> None:
        self._host.build(Spec.from_dict(spec), folder, work)

    def quantize(self, spec: dict[str, Any], folder: str) -> None:
        self._host.quantize(Spec.from_dict(spec), folder)

    def load(self, spec: dict[str, Any], parts: list[dict[str, Any]]) -> Any:
        self._device = self._host.load(Spec.from_dict(spec), list(map(Spec.from_dict, parts)))
        return asdict(self._device.caps)

    def submit(self, rows: list[Any]) -> None:
        self._pending.append(self._device.submit(list(map(wire.unpack, rows))))

    def collect(self) -> Any:
        return self._arena.write(self._pending.popleft()()), self._device.tally.take()

    def set_adapter(self, index: int, path: str | None) -> None:
        self._device.set_adapter(index, path)

    def clear_cache(self) -> None:
        self._pending.clear()
        self._device.clear_cache()


class _LevelOnEachLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        lines = super().format(record).splitlines()
        return "\n".join(f"{record.levelname}|{line}" for line in lines)


def main(end: str, memory: str, parent: str) -> None:
    lifeline.die_when_closed(int(parent), -os.getpgrp())
    for descriptor in end, memory:  # A compiler that kept the socket open would hide our death.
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
    except (EOFError, BrokenPipeError, ConnectionResetError):  # The parent has closed the link.
        return
    except Exception:
        logger.exception("The device failed.")
        os._exit(1)  # The runtime's own clean-up may hang on a failed device.


def _serve(channel: wire.Channel, commands: _Commands) -> None:
    reply: tuple[str | None, Any]
    while True:
        name, *arguments = channel.receive()
        if name == "submit":  # It has no reply, so that the parent works on.
            commands.submit(*arguments)
            continue
        try:
            reply = None, getattr(commands, name)(*arguments)
        except tuple(wire.EXPECTED.values()) as error:
            if name == "collect":
                raise
            reply = type(error).__name__, str(error)
        except Exception as error:
            if name in ("collect", "set_adapter", "clear_cache"):
                raise
            logger.exception("The framework failed to %s.", name)
            reply = "", " ".join(_causes(error))
        channel.send(*reply)


def _causes(error: BaseException | None) -> list[str]:
    if error is None:
        return []
    return [traceback.format_exception_only(error)[-1].strip(), *_causes(error.__cause__)]
