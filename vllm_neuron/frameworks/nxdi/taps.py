"""Captures the outputs of tapped modules, in place of NxD's own tensor capture.

NxD's registry forgets its modules after one forward pass, so every bucket but the first would
return zeros.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from neuronx_distributed_inference.models import model_wrapper
from torch import Tensor


def install() -> None:
    model_wrapper.enable_tensor_capture = _capture


def _capture(model: Any, modules_to_capture: list[str], **_: Any) -> Any:
    kept: dict[str, Tensor] = {}

    def keep(name: str, _: Any, inputs: Any, output: Any) -> None:
        kept[name] = (output if isinstance(output, Tensor) else next(iter(output))).clone()

    for name in modules_to_capture:
        model.get_submodule(name).register_forward_hook(partial(keep, name))
    model._get_captured_tensors = lambda device: [kept.pop(name) for name in modules_to_capture]
    return model
