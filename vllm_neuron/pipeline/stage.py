"""Runs the calls that travel through a pipeline on one stage's own Device."""

from __future__ import annotations

import copy
import functools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_neuron.device.interface import Device, Pending, Result, Row
from vllm_neuron.errors import AdapterError, DeviceLostError, UnsupportedError
from vllm_neuron.frameworks.runtime.call_queue import ASYNC_CALLS
from vllm_neuron.pipeline.timing import Pace

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Call:
    """A call of the pipeline's Device. Each stage does its part, and hands the Call on."""

    serial: int
    # The caller raises this after each fault. A stage that has failed refuses the rest of the
    # epoch, because those Rows count on a cache that it has lost.
    epoch: int
    method: str  # "open", "release", or a method of a Device
    arguments: Any  # The Rows for "submit", and a tuple for a Device's other methods.
    results: list[Result] | None = None
    error: Exception | None = None


class Stage:
    """A thread that is the only user of the stage's Device."""

    device: Device

    def __init__(self, name: str, hand_on: Callable[[Call], None]) -> None:
        self.inbox: queue.Queue[Call | None] = queue.Queue()
        self.open: Callable[[Any], None] = lambda arguments: None
        self.release: Callable[[], None] = lambda: None
        self._name, self._hand_on = name, hand_on
        self._running: deque[tuple[Call, Pending]] = deque()
        self._pace = Pace()
        self._failed_epoch = -1
        self._emptied_epoch = 0  # The epoch that began when the whole cache was last cleared.
        self._thread = threading.Thread(target=self._serve, daemon=True, name="neuron-stage")

    def start(self) -> None:
        if not self._thread.is_alive():
            self._thread.start()

    def stop(self, seconds: float) -> bool:
        """Returns whether the thread has let go of the Device."""
        self.inbox.put(None)
        if self._thread.is_alive():
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while call := self._next_call():
            if call.method == "submit" and (pending := self._attempt(call, self._submit)):
                self._running.append((call, pending))
                continue
            while self._running:
                self._finish_oldest()
            self._attempt(call, self._command)
            self._hand_on(call)

    def _next_call(self) -> Call | None:
        """Hands on the running calls while none arrives.

        Waiting for the device cannot be interrupted, so it begins only when the device is nearly
        done. A call that arrives before then is queued on the device, so the device stays busy.
        """
        while self._running:
            while len(self._running) < ASYNC_CALLS:
                try:
                    return self.inbox.get(timeout=max(self._pace.seconds_left(), 0))
                except queue.Empty:
                    if self._pace.seconds_left() <= 0:
                        break
            self._finish_oldest()
        return self.inbox.get()

    def _submit(self, call: Call) -> Pending:
        started, rows = time.perf_counter(), call.arguments
        pending = self.device.submit(rows)
        self._pace.launched(sum(len(row.tokens) for row in rows), time.perf_counter() - started)
        return pending

    def _command(self, call: Call) -> None:
        if call.method == "open":
            self.open(call.arguments)
        elif call.method == "release":
            self.release()
        elif call.method == "clear_cache":
            self._clear_cache(call.epoch, *call.arguments)
        elif call.method == "set_adapter" and (adapter := call.arguments[1]) is not None:
            adapter.load_with(functools.partial(self.device.set_adapter, call.arguments[0]))
        else:
            getattr(self.device, call.method)(*call.arguments)

    def _clear_cache(self, epoch: int, blocks: list[int] | None) -> None:
        if blocks is None:
            self._emptied_epoch = epoch
        elif self._failed_epoch >= self._emptied_epoch:
            # The caller has abandoned the call that failed, and so believes in the other blocks.
            raise DeviceLostError("It has lost the blocks that were to be kept.")
        self.device.clear_cache(blocks)

    def _finish_oldest(self) -> None:
        call, pending = self._running.popleft()
        results: list[Result] | None = self._attempt(call, lambda _: pending())
        self._pace.finished()
        if results and results[0].hidden is None:
            call.results = list(map(_lasting, results))
        elif results:
            rows: list[Row] = call.arguments
            for row, result in zip(rows, results, strict=True):
                row.hidden = result.hidden
        self._hand_on(call)

    def _attempt(self, call: Call, action: Callable[[Call], Any]) -> Any:
        """Returns the action's result. If this or an earlier stage failed, ``call`` says why."""
        if call.epoch <= self._failed_epoch:
            call.error = call.error or DeviceLostError(f"{self._name} has lost its cache.")
        try:
            return None if call.error else action(call)
        except (AdapterError, UnsupportedError) as error:
            call.error = type(error)(str(error))
        except Exception as error:  # AWS's libraries raise many types, and assert too.
            if not isinstance(error, DeviceLostError):
                logger.exception("A call of the device failed.")
            self._failed_epoch = call.epoch
            call.error = DeviceLostError(f"{self._name} failed: {error}")
        return None


def _lasting(result: Result) -> Result:
    """The Device may reuse its arrays before the caller has read them."""
    return result if result.logits is None else copy.deepcopy(result)
