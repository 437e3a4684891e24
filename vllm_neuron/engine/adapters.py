"""Lets a vLLM request carry the version of the LoRA adapter that it was admitted with."""

from __future__ import annotations

from typing import Any

import msgspec
from vllm.lora.request import LoRARequest

from vllm_neuron.core.adapter_files import Adapter, hold


class _HoldingRequest(LoRARequest, dict=True):  # type: ignore[call-arg]
    """Its ``adapter`` attribute is no field, so it stays in this process and is never sent."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoRARequest) and self.lora_name == other.lora_name

    def __hash__(self) -> int:
        return hash(self.lora_name)


def holding(request: Any) -> Any:
    """A copy of the LoRARequest that keeps today's files for as long as vLLM keeps the copy."""
    copy = _HoldingRequest(**msgspec.structs.asdict(request))
    copy.adapter = hold(request.lora_path)
    return copy


def held_by(request: Any) -> Adapter:
    """A LoRARequest that was given straight to the worker holds none, and gets today's."""
    return getattr(request, "adapter", None) or hold(request.lora_path)
