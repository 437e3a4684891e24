"""Lets a vLLM request carry the version of the LoRA adapter that it was admitted with."""

from __future__ import annotations

from typing import Any

import msgspec
from vllm.lora.request import LoRARequest

from vllm_neuron.core.adapter_files import Adapter, snapshot


class _RequestWithSnapshot(LoRARequest, dict=True):  # type: ignore[call-arg]
    """A LoRARequest with an extra ``adapter`` attribute, which holds the adapter's files.

    The attribute is not a msgspec field, so it is never sent to another process.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LoRARequest) and self.lora_name == other.lora_name

    def __hash__(self) -> int:
        return hash(self.lora_name)


def with_snapshot(request: Any) -> Any:
    """Returns a copy of the LoRARequest that holds the adapter's files as they are now.

    The files stay in memory for as long as vLLM keeps the copy.
    """
    copy = _RequestWithSnapshot(**msgspec.structs.asdict(request))
    copy.adapter = snapshot(request.lora_path)
    return copy


def snapshot_of(request: Any) -> Adapter:
    """Returns the adapter that a LoRARequest holds.

    A request that was given straight to the worker holds none, so it gets the files as they are
    now.
    """
    return getattr(request, "adapter", None) or snapshot(request.lora_path)
