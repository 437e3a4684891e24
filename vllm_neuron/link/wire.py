"""What crosses between the processes: lines of JSON on a socket pair, and arrays in a memfd."""

from __future__ import annotations

import json
import mmap
import os
import socket
from typing import Any

import numpy as np

from vllm_neuron.device.interface import (
    AdapterError,
    DeviceSampling,
    Draw,
    Logprobs,
    Result,
    Row,
    UnsupportedError,
    Want,
)

# These cross as themselves, and leave the child running.
EXPECTED = {kind.__name__: kind for kind in (UnsupportedError, AdapterError)}


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._lines = end.makefile("rb")

    def send(self, *message: Any) -> None:
        self.socket.sendall(json.dumps(message, separators=(",", ":")).encode() + b"\n")

    def receive(self) -> Any:
        line = self._lines.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        return json.loads(line)

    def close(self) -> None:
        self._lines.close()
        self.socket.close()


class Arena:
    """Holds one step's arrays. It has no name, so it goes with the last process that maps it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._floats: Any = np.empty(0, np.float32)

    def write(self, results: list[Result]) -> list[Any]:
        """The results, with each array replaced by its place here."""
        arrays = [result.logits for result in results if result.logits is not None]
        if (size := sum(array.size for array in arrays)) > len(self._floats):
            os.ftruncate(self._descriptor, size * self._floats.itemsize)
            self._map(mmap.ACCESS_WRITE)
        offset = 0
        packed = []
        for result in results:
            place = None
            if (array := result.logits) is not None:
                self._floats[offset : offset + array.size].reshape(array.shape)[...] = array
                place, offset = (offset, *array.shape), offset + array.size
            packed.append((result.tokens, place, result.logprobs))
        return packed

    def read(self, packed: list[Any]) -> list[Result]:
        return [
            Result(tokens, place and self._array(*place), logprobs and Logprobs(*logprobs))
            for tokens, place, logprobs in packed
        ]

    def _array(self, offset: int, rows: int, columns: int) -> Any:
        if offset + rows * columns > len(self._floats):
            self._map(mmap.ACCESS_READ)
        return self._floats[offset : offset + rows * columns].reshape(rows, columns)

    def _map(self, access: int) -> None:
        self._floats = np.frombuffer(mmap.mmap(self._descriptor, 0, access=access), np.float32)


def pack(row: Row) -> tuple[Any, ...]:
    return (
        row.slot,
        row.start,
        row.tokens,
        row.want,
        row.sampling,
        row.adapter,
        row.blocks,
        row.prefix,
        row.draw,
    )


def unpack(fields: list[Any]) -> Row:
    slot, start, tokens, want, sampling, adapter, blocks, prefix, draw = fields
    sampling, draw = DeviceSampling(*sampling), draw and Draw(*draw)
    return Row(slot, start, tokens, Want(want), sampling, adapter, blocks, prefix, draw)
