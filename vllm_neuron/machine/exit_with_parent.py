"""Ends a process with its parent, so that no orphan holds the NeuronCores."""

from __future__ import annotations

import fcntl
import os
import select
import signal


def die_when_closed(pipe: int, target: int) -> None:
    """Have the kernel kill ``target`` once the pipe has no writer. Negative: a process group.

    A watching thread would need the interpreter's lock, which a hung device call may hold.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, target)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)
    watch = select.poll()
    watch.register(pipe, select.POLLHUP)
    if watch.poll(0):
        os.kill(target, signal.SIGKILL)
