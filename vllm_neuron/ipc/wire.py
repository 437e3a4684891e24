"""How parent and child talk: in lines of JSON on a socket, with arrays in shared memory."""

from __future__ import annotations

import json
import mmap
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from vllm_neuron.device.interface import Embedded, Mode, Outputs, Result, Row
from vllm_neuron.errors import AdapterError, GraphError, UnsupportedError
from vllm_neuron.sampling.types import (
    ExactSampling,
    LibrarySampling,
    Logits,
    Logprobs,
    PenaltyUpdate,
)

_ARRAY = "__array_follows__"
_FLOATS_PER_THREAD, _MOST_THREADS = 1 << 20, 4
# The parent raises these errors with their own type, and the child keeps running after them.
EXPECTED = {kind.__name__: kind for kind in (UnsupportedError, AdapterError, GraphError)}


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._lines = end.makefile("rb")

    def send(self, *message: Any) -> None:
        """Any array in the message follows its line as raw bytes."""
        arrays: list[Any] = []

        def describe(array: Any) -> dict[str, Any]:
            if not isinstance(array, np.ndarray):
                raise TypeError(f"A {type(array).__name__} cannot be sent to the other process.")
            arrays.append(array)
            return {_ARRAY: [array.dtype.str, array.shape]}

        line = json.dumps(message, separators=(",", ":"), default=describe)
        self.socket.sendall(line.encode() + b"\n")
        for array in arrays:
            self.socket.sendall(array.tobytes())

    def receive(self) -> Any:
        line = self._lines.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        return json.loads(line, object_hook=self._with_array)

    def _with_array(self, members: dict[str, Any]) -> Any:
        if _ARRAY not in members:
            return members
        array = np.empty(members[_ARRAY][1], members[_ARRAY][0])
        if self._lines.readinto(array.reshape(-1).view(np.uint8).data) < array.nbytes:
            raise EOFError
        return array

    def close(self) -> None:
        self._lines.close()
        self.socket.close()


class Arena:
    """Shared memory for the arrays of one step, which the next step overwrites.

    It is a memfd, so the kernel frees it when the last process that maps it has ended.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        # Several threads copy large arrays. The parent only waits meanwhile, so its core is free.
        self._threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        self._pool = ThreadPoolExecutor(_MOST_THREADS)
        self._floats: Any = np.empty(0, np.float32)

    def write(self, results: list[Result]) -> list[Any]:
        """Copies the results' arrays here. Returns the results with offsets in their place."""
        arrays = (
            each
            for result in results
            for each in (result.logits, result.pooled, result.hidden, *result.tapped)
        )
        if (size := sum(each.size for each in arrays if each is not None)) > len(self._floats):
            os.ftruncate(self._descriptor, size * self._floats.itemsize)
            self._map(mmap.ACCESS_WRITE)
        end, copies = 0, []

        def put(array: Logits | None) -> tuple[int, ...] | None:
            nonlocal end
            if array is None:
                return None
            start, end = end, end + array.size
            copies.append((self._floats[start:end].reshape(array.shape), array))
            return start, *array.shape

        packed = [
            (
                each.tokens,
                put(each.logits),
                each.logprobs,
                [*map(put, each.tapped)],
                each.is_finite,
                put(each.pooled),
                each.undecided_from,
                put(each.hidden),
            )
            for each in results
        ]

        threads = min(self._threads, 1 + size // _FLOATS_PER_THREAD)
        others = [self._pool.submit(_copy, copies[i::threads]) for i in range(1, threads)]
        _copy(copies[::threads])
        for other in others:
            other.result()
        return packed

    def read(self, packed: list[Any]) -> list[Result]:
        return [
            Result(
                tokens,
                logits and self._array(*logits),
                [Logprobs(*each) for each in logprobs],
                [self._array(*each) for each in tapped],
                is_finite,
                pooled and self._array(*pooled),
                undecided,
                hidden and self._array(*hidden),
            )
            for tokens, logits, logprobs, tapped, is_finite, pooled, undecided, hidden in packed
        ]

    def _array(self, offset: int, rows: int, columns: int) -> Any:
        if offset + rows * columns > len(self._floats):
            self._map(mmap.ACCESS_READ)
        return self._floats[offset : offset + rows * columns].reshape(rows, columns)

    def _map(self, access: int) -> None:
        self._floats = np.frombuffer(mmap.mmap(self._descriptor, 0, access=access), np.float32)


def _copy(pairs: list[tuple[Any, Logits]]) -> None:
    for target, source in pairs:
        np.copyto(target, source)


def pack(row: Row) -> tuple[Any, ...]:
    """Returns the Row as plain values. They go by position, since this runs for every Row."""
    outputs = row.outputs
    return (
        row.slot,
        row.start,
        row.tokens,
        (outputs.tokens, outputs.logits, outputs.pooled, outputs.every_position),
        isinstance(row.sampling, ExactSampling),
        row.sampling,
        row.adapter,
        row.blocks,
        row.prefix,
        row.mode,
        row.embedded,
        row.image,
        row.second_text,
        row.hidden,
        row.in_largest_graph,
    )


def unpack(values: list[Any]) -> Row:
    slot, start, tokens, outputs, is_exact, sampling, adapter, blocks, prefix, mode, *rest = values
    if is_exact and sampling[-1]:
        sampling[-1] = PenaltyUpdate(*sampling[-1])
    sampling = (ExactSampling if is_exact else LibrarySampling)(*sampling)
    rest[0] = rest[0] and Embedded(*rest[0])
    return Row(
        slot, start, tokens, Outputs(*outputs), sampling, adapter, blocks, prefix, Mode(mode), *rest
    )
