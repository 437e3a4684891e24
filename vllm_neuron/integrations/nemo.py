"""NeMo Export-Deploy's vLLMExporter. ``swap_space``, its other obstacle, is in ``compat``."""

from __future__ import annotations

import functools
import sys
from typing import Any

from vllm_neuron import integrations


@functools.cache
def install() -> None:
    """It gives every adapter the id 1, which newer vLLM refuses and older takes for one adapter."""
    integrations.require("nemo-export-deploy", "0.4")
    exporter: Any = sys.modules["nemo_export.vllm_exporter"]
    request_class, ids = exporter.LoRARequest, dict[tuple[str, str], int]()

    def request(name: str, _: int, path: str) -> Any:
        return request_class(name, ids.setdefault((name, path), len(ids) + 1), path)

    exporter.LoRARequest = request
