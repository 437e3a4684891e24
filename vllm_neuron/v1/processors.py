"""V1's custom logits processors, which are written for a whole batch.

Each running request has its own instance of the processor, which sees a batch that holds only that
request. So a processor that raises fails one request, and the requests that it does not concern
are still sampled on the device.
"""

from __future__ import annotations

from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.compat import logits_processors as compat
from vllm_neuron.core.options import Processor
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.sampling.types import Logits
from vllm_neuron.settings.resolve import spec_of


class CustomProcessors:
    def __init__(self, vllm_config: Any) -> None:
        self._config = vllm_config
        embeds = not spec_of(vllm_config).task.generates
        self._classes = [] if embeds else compat.load_classes(vllm_config)
        if self._classes and not frameworks.returns_logits(spec_of(vllm_config)):
            raise UnsupportedError("Logits processors need logits. Set VLLM_NEURON_SAMPLING=exact.")
        self._idle = [self._instantiate()]  # So a broken constructor fails at start.
        self._attached: dict[str, list[compat.Driver]] = {}

    def attach(self, request_id: str, params: Any, prompt: list[int]) -> dict[str, list[Processor]]:
        """Returns the processors that concern this request, as keyword arguments for Options."""
        found: dict[str, list[Processor]] = {"processors": [], "late_processors": []}
        if not self._classes:
            return found
        drivers = self._idle.pop() if self._idle else self._instantiate()
        self._attached[request_id] = drivers
        for driver in drivers:
            try:
                if driver.start(params, prompt):
                    found["late_processors" if driver.is_late else "processors"].append(driver)
            except Exception as error:  # A user's code may raise anything.
                found["processors"].append(_raising(error))
        return found

    def detach(self, request_id: str) -> None:
        if drivers := self._attached.pop(request_id, None):
            self._idle.append(drivers)

    def _instantiate(self) -> list[compat.Driver]:
        return [compat.driver(each, self._config) for each in self._classes]


def _raising(error: Exception) -> Processor:
    def fail(tokens: list[int], logits: Logits) -> Logits:
        raise error

    return fail
