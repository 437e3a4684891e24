"""Starts one child process, talks to it, and ends it."""

from __future__ import annotations

import logging
import os
import signal
import socket
import subprocess
import threading
import time
import weakref
from contextlib import suppress
from typing import IO, Any

from vllm_neuron.errors import DeviceLostError
from vllm_neuron.ipc import wire
from vllm_neuron.machine import interpreter

logger = logging.getLogger("vllm_neuron.child")

_LEVELS = {"DEBUG": 10, "INFO": 20, "WARNING": 30, "ERROR": 40, "CRITICAL": 50}
_LAST_OUTPUT_SECONDS = 1
_DYING_SECONDS = 60  # Even SIGKILL waits for a call that is stuck in the driver.
_LONGEST_TIMEOUT = 1e6  # Sockets refuse very long ones, so anything above this means no limit.


class Child:
    """A child process. If it dies or hangs, the call ends it and raises DeviceLostError."""

    def __init__(self, python: str, newer_transformers: bool = False) -> None:
        self.python, self.newer_transformers = python, newer_transformers
        ours, theirs = socket.socketpair()
        memory = os.memfd_create("vllm-neuron-logits")
        watched, keepalive = os.pipe()
        self._channel = wire.Channel(ours)
        self.arena = wire.Arena(memory)
        weakref.finalize(self.arena, os.close, memory)
        self._keepalive = open(keepalive, "wb")  # noqa: SIM115  The child exits when this closes.
        with theirs, open(watched, "rb"):
            passed = theirs.fileno(), memory, watched
            self._process = subprocess.Popen(
                interpreter.command(python, "vllm_neuron.ipc.child", *passed),
                env=interpreter.environment(python, newer_transformers),
                pass_fds=passed,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # Ctrl-C must reach only the server, which then ends the child's process group.
                start_new_session=True,
            )
        self._relay = threading.Thread(target=_relay, args=[self._process.stdout], daemon=True)
        self._relay.start()
        logger.info("Started %s as process %d.", python, self._process.pid)

    def tell(self, seconds: float | None, *message: Any) -> None:
        """Sends a command that has no reply. ``seconds`` is the time limit, or None for none."""
        try:
            is_limited = seconds is not None and seconds <= _LONGEST_TIMEOUT
            self._channel.socket.settimeout(seconds if is_limited else None)
            self._channel.send(*message)
        except OSError as error:
            raise self._lost(error, seconds) from None

    def ask(self, seconds: float | None, *message: Any) -> Any:
        """Sends a command, and returns its result or raises the error that the child reports."""
        self.tell(seconds, *message)
        try:
            kind, value = self._channel.receive()
        except (OSError, EOFError) as error:
            raise self._lost(error, seconds) from None
        if kind is not None:
            raise wire.EXPECTED.get(kind, RuntimeError)(value)
        return value

    def end(self, grace: float = 0) -> int | None:
        """Ends the process after ``grace`` seconds. Returns its status, or None if it lives on."""
        self._channel.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        self._keepalive.close()  # This ends its compilers too.
        self._process.kill()
        try:
            status = self._process.wait(_DYING_SECONDS)
        except subprocess.TimeoutExpired:
            logger.error("Process %d cannot be killed, and keeps its cores.", self._process.pid)
            return None
        self._relay.join(_LAST_OUTPUT_SECONDS)
        return status

    def _lost(self, error: Exception, seconds: float | None) -> DeviceLostError:
        name = f"The device's process {self._process.pid}"
        if isinstance(error, TimeoutError):
            self._process.send_signal(signal.SIGUSR1)  # The child logs its stacks on this signal.
            time.sleep(_LAST_OUTPUT_SECONDS)
            self.end()
            return DeviceLostError(f"{name} gave no answer in {seconds:g} s.")
        status = self.end(_LAST_OUTPUT_SECONDS)
        if status is None:
            return DeviceLostError(f"{name} no longer answers.")
        how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
        return DeviceLostError(f"{name} {how}.")


def _relay(output: IO[bytes]) -> None:
    with output:
        for raw in output:
            line = raw.decode(errors="replace").rstrip()
            level, _, text = line.partition("|")
            if level in _LEVELS:
                logger.log(_LEVELS[level], "%s", text)
            elif line:
                logger.info("%s", line)
