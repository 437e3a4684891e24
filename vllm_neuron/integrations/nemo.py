"""Patches NeMo Export-Deploy's vLLMExporter.

The exporter's other obstacle is that it passes ``swap_space``. Our patch of vLLM's keyword
arguments already accepts and ignores that.
"""

from __future__ import annotations

import functools
import sys
from typing import Any
from unittest import mock

from vllm_neuron import integrations
from vllm_neuron.patches.wrapping import around


@functools.cache
def install() -> None:
    """Gives each LoRA adapter an id of its own, and makes ``forward`` raise if a request fails.

    The exporter gives every adapter the id 1. Newer vLLM refuses that, and older vLLM takes them
    all for the same adapter.
    """
    integrations.require("nemo-export-deploy", "0.4")
    exporter: Any = sys.modules["nemo_export.vllm_exporter"]
    request_class, ids = exporter.LoRARequest, dict[tuple[str, str], int]()

    def request(name: str, _: int, path: str) -> Any:
        return request_class(name, ids.setdefault((name, path), len(ids) + 1), path)

    exporter.LoRARequest = request

    @around(exporter.vLLMExporter, "forward")
    def _(original: Any, instance: Any, *arguments: Any, **options: Any) -> Any:
        generate = instance.model.generate

        def checked(*given: Any, **named: Any) -> list[Any]:
            return integrations.finished(generate(*given, **named))

        with mock.patch.object(instance.model, "generate", checked):
            return original(instance, *arguments, **options)
