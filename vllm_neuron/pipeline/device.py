"""A Device that is made of all the stages of a pipeline.

It lives in the last stage's process, where the tokens come out. Each call goes to the first stage,
and comes back through all the others. So the core plans, samples and recovers as on one stage.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from vllm_neuron.core.adapter_files import snapshot
from vllm_neuron.device.interface import Device, Pending, Result, Row
from vllm_neuron.device.wrapper import DeviceWrapper
from vllm_neuron.pipeline.stage import Call

_SHORT_PROMPT = 128  # Several prompts of up to this many tokens can share one call of a graph.


class Calls:
    """Sends Calls around the pipeline, and matches them with their answers."""

    def __init__(self, send: Callable[[Call], None]) -> None:
        self.newest: Future[Call] | None = None  # Once this is done, all are.
        self._send, self._serials, self._epoch = send, itertools.count(), 0
        self._open: dict[int, Future[Call]] = {}

    def start(self, method: str, arguments: Any = None) -> Callable[[], Call]:
        """Returns a function that waits for the Call, and raises its error."""
        self._epoch += method == "clear_cache"
        call = Call(next(self._serials), self._epoch, method, arguments)
        future: Future[Call] = Future()
        self.newest = self._open[call.serial] = future
        self._send(call)

        def wait() -> Call:
            answer = future.result()
            if answer.error:
                self._epoch = max(self._epoch, answer.epoch + 1)
                raise answer.error
            return answer

        return wait

    def answer(self, call: Call) -> None:
        self._open.pop(call.serial).set_result(call)


class PipelineDevice(DeviceWrapper):
    is_remote = True

    def __init__(self, calls: Calls, last_stage: Device, steps: int) -> None:
        """``steps`` is how many steps the engine keeps in flight."""
        super().__init__(last_stage)
        # The first stage cannot be fed a token that only the last stage's device has.
        alone = last_stage.capabilities.without_feedback()
        # Later steps have been sent by the time that a step's masks are known.
        self.capabilities = replace(alone, independent_steps=steps, applies_masks=False)
        self._calls = calls

    def submit(self, rows: list[Row]) -> Pending:
        started = [self._calls.start("submit", group) for group in _groups(rows)]

        def collect() -> list[Result]:
            by_slot: dict[int, Result] = {}
            for call in (wait() for wait in started):
                slots = (row.slot for row in call.arguments)
                by_slot.update(zip(slots, call.results or (), strict=True))
            return [by_slot[row.slot] for row in rows]

        return collect

    def set_adapter(self, index: int, path: str | None) -> None:
        """The files travel with the call, since ``path`` may exist only on this host."""
        self._forward("set_adapter", index, snapshot(path) if path else None)

    def close(self) -> None:
        """Each of the other stages closes its own Device."""
        self.device.close()

    def _forward(self, method: str, *arguments: Any) -> None:
        self._calls.start(method, arguments)()


def _groups(rows: list[Row]) -> list[list[Row]]:
    """Divides a step into the calls of graphs, so that the next stage need not wait for all."""
    decodes: list[Row] = []
    others: list[list[Row]] = []
    for row in rows:
        if not row.is_prefill and len(row.tokens) == 1:
            decodes.append(row)
        elif others and max(row.end, others[-1][-1].end) <= _SHORT_PROMPT:
            others[-1].append(row)
        else:
            others.append([row])
    return [decodes, *others] if decodes else others
