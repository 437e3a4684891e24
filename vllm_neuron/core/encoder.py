"""Runs a tower for the core: on the device, or on a thread of the host beside the steps."""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from vllm_neuron.device.interface import Device, Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import MediaError, first_line
from vllm_neuron.sampling.types import Logits
from vllm_neuron.towers.base import Inputs
from vllm_neuron.towers.registry import served_tower

_KEPT_BYTES = 512 << 20  # The latest vectors are kept up to this size.


class Job:
    """An item that the host encodes. If nobody holds the Job any more, it is not begun."""

    def __init__(self, future: Future[Logits]) -> None:
        self.future = future
        weakref.finalize(self, future.cancel)


class Encoder:
    """Gives an item's vectors, and runs no tower if it has encoded the same item lately.

    The host encodes what no compiled graph takes: everything after a fallback, and otherwise only
    very large images. That can take minutes, so the engine calls ``start`` first, and keeps the
    request out of its steps until the Job is done.
    """

    def __init__(self, device: Device, spec: Spec) -> None:
        self._device, self._tower, self._is_cpu = device, served_tower(spec), spec.cpu
        self._latest: OrderedDict[str, Logits] = OrderedDict()
        self._jobs = weakref.WeakValueDictionary[str, Job]()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="neuron-tower")
        self._host_tower: Callable[[], Device] | None = None

    def use_on_host(self, load: Callable[[], Device]) -> None:
        """``load`` gives the host's tower. It is called now if the device has none."""
        self._host_tower = functools.cache(load)
        if not (self._is_cpu or self._device.capabilities.largest_tower_bucket):
            self._host_tower()

    def start(self, key: str, inputs: Inputs) -> Job | None:
        """Has the host begin on an item. Returns None if the device is to encode it."""
        largest = self._device.capabilities.largest_tower_bucket
        if self._is_cpu or self._tower.smallest_bucket(inputs) <= largest:
            return None
        if job := self._jobs.get(key):
            return job
        assert self._host_tower
        if key in self._latest:
            future = Future[Logits]()
            future.set_result(self._latest[key])
        else:
            future = self._thread.submit(_encoded, self._host_tower(), inputs)
        self._jobs[key] = job = Job(future)
        return job

    def vectors(self, key: str, inputs: Inputs) -> Logits:
        """``key`` identifies the inputs."""
        if (vectors := self._latest.pop(key, None)) is None:
            job = self.start(key, inputs)
            vectors = _result_of(job) if job else _encoded(self._device, inputs)
        self._latest[key] = vectors
        while sum(each.nbytes for each in self._latest.values()) > _KEPT_BYTES:
            self._latest.popitem(last=False)
        return vectors

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _encoded(tower: Device, inputs: Inputs) -> Logits:
    return np.array(tower.submit([Row.to_encode(inputs)])()[0].encoded)


def _result_of(job: Job) -> Logits:
    if error := job.future.exception():
        raise MediaError(f"The host could not encode this input ({first_line(error)}).") from error
    return job.future.result()
