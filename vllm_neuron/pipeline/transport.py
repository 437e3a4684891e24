"""Sends bytes to the next stage and receives them from the one before, on vLLM's process group.

vLLM's ``send_object`` sends a length and then the data, and each of the two wakes several threads.
Gloo can fill a buffer with a shorter message, so here most messages go with their length in one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_LENGTH_BYTES = 8
_FIRST_PART = 4 << 20  # This holds the hidden states of a large batch of decodes.
_TAG = 0


class Neighbours:
    def __init__(self, group: Any, before: int, after: int) -> None:
        self._group, self._before, self._after = group, before, after
        self._buffer = bytearray(_LENGTH_BYTES + _FIRST_PART)

    def start_sending(self, message: bytes) -> Callable[[], object]:
        """Returns a function that waits until the message has gone. Callers must take turns."""
        whole = bytearray(len(message).to_bytes(_LENGTH_BYTES, "big")) + message
        parts = _tensor(whole).tensor_split([len(self._buffer)])
        works = [self._group.send([part], self._after, _TAG) for part in parts if len(part)]
        return lambda: [work.wait() for work in works]

    def receive(self) -> bytes:
        self._fill(self._buffer)
        length = int.from_bytes(self._buffer[:_LENGTH_BYTES], "big")
        if rest := bytearray(max(length - _FIRST_PART, 0)):
            self._fill(rest)
        return b"".join((memoryview(self._buffer)[_LENGTH_BYTES:][:length], rest))

    def _fill(self, buffer: bytearray) -> None:
        self._group.recv([_tensor(buffer)], self._before, _TAG).wait()


def _tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
