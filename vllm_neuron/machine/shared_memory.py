"""Host memory that this process owns, and that its child can map by a path."""

from __future__ import annotations

import mmap
import os
import weakref

import numpy as np
from numpy.typing import NDArray


class SharedMemory:
    """It is a memfd, so it outlasts a child, is never left behind, and needs no room in /dev/shm.

    The kernel gives it pages only as they are first written.
    """

    def __init__(self, size: int) -> None:
        descriptor = os.memfd_create("vllm-neuron-cache")
        self.close = weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"


def mapped(path: str) -> NDArray[np.uint8]:
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
