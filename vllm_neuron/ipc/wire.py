"""How parent and child talk: in pickles on a socket, with the results' arrays in shared memory."""

from __future__ import annotations

import io
import mmap
import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from vllm_neuron.errors import AdapterError, GraphError, UnsupportedError

_PROTOCOL = 5  # The two processes may run different releases of Python.
_BYTES_PER_THREAD, _MOST_THREADS = 4 << 20, 4
# The parent raises these errors with their own type, and the child keeps running after them.
EXPECTED = {kind.__name__: kind for kind in (UnsupportedError, AdapterError, GraphError)}


def _array(data: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    # torch warns of a read-only array, which is what ``bytes`` would give.
    return np.ndarray(shape, dtype, bytearray(data) if isinstance(data, bytes) else data)


def _reduce_array(array: Any) -> Any:
    data: Any = np.ascontiguousarray(array)
    return _array, (pickle.PickleBuffer(data), array.dtype.str, array.shape)


def _reduce_scalar(scalar: Any) -> Any:
    return type(scalar.item()), (scalar.item(),)


# NumPy's own pickles name its private modules, which the other process's NumPy may not have.
_REDUCERS: dict[type, Any] = dict.fromkeys(np.sctypeDict.values(), _reduce_scalar)
_REDUCERS[np.ndarray] = _reduce_array


def _dumps(value: Any, **options: Any) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO(), _PROTOCOL, **options)
    pickler.dispatch_table = _REDUCERS
    pickler.dump(value)
    return file.getvalue()


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._incoming = end.makefile("rb")

    def send(self, *message: Any) -> None:
        self.socket.sendall(_dumps(message))

    def receive(self) -> Any:
        try:
            return pickle.load(self._incoming)
        except pickle.UnpicklingError as error:  # The other process ended in mid-message.
            raise EOFError from error

    def close(self) -> None:
        self._incoming.close()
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
        self._bytes: Any = np.empty(0, np.uint8)

    def write(self, value: Any) -> tuple[bytes, list[int]]:
        """Copies the value's arrays here. Returns the pickle of the rest, and their offsets."""
        buffers: list[Any] = []
        pickled = _dumps(value, buffer_callback=buffers.append)
        arrays = [np.frombuffer(each, np.uint8) for each in buffers]
        offsets = list(accumulate(map(len, arrays), initial=0))
        if offsets[-1] > len(self._bytes):
            os.ftruncate(self._descriptor, offsets[-1])
            self._map(mmap.ACCESS_WRITE)
        copies = list(zip(self._regions(offsets), arrays, strict=True))
        threads = min(self._threads, 1 + offsets[-1] // _BYTES_PER_THREAD)
        others = [self._pool.submit(_copy, copies[i::threads]) for i in range(1, threads)]
        _copy(copies[::threads])
        for other in others:
            other.result()
        return pickled, offsets

    def read(self, written: tuple[bytes, list[int]]) -> Any:
        """Returns the value that was written. Its arrays are read-only views of this memory."""
        pickled, offsets = written
        if offsets[-1] > len(self._bytes):
            self._map(mmap.ACCESS_READ)
        return pickle.loads(pickled, buffers=self._regions(offsets))

    def _regions(self, offsets: list[int]) -> list[Any]:
        return [self._bytes[start:end] for start, end in pairwise(offsets)]

    def _map(self, access: int) -> None:
        self._bytes = np.frombuffer(mmap.mmap(self._descriptor, 0, access=access), np.uint8)


def _copy(pairs: list[tuple[Any, Any]]) -> None:
    for target, source in pairs:
        np.copyto(target, source)
