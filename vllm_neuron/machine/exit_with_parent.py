"""Ends a process with its parent, so that no orphan holds the NeuronCores."""

from __future__ import annotations

import fcntl
import multiprocessing
import os
import select
import signal


def die_with_server() -> None:
    """vLLM's engine process would outlive a server that is killed, and keep the cores."""
    if (server := multiprocessing.parent_process()) and server.sentinel is not None:
        die_when_closed(server.sentinel, os.getpid())


def die_when_closed(pipe: int, target: int) -> None:
    """Has the kernel kill the process ``target`` once the pipe has no writer left.

    A negative ``target`` names a process group. A thread that watched the pipe would not do,
    because it needs the GIL, which a hung device call may hold.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, target)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)
    # The kernel sends no signal if the writer had already gone.
    watch = select.poll()
    watch.register(pipe, select.POLLHUP)
    if watch.poll(0):
        os.kill(target, signal.SIGKILL)
