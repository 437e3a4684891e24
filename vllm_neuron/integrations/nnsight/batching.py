"""Shows each trace only its own tokens.

NNsight expects tensors of shape [tokens, ...], while the model runs on padded ones of shape [batch,
width, ...].
"""

from __future__ import annotations

from typing import Any

import torch
from nnsight.intervention.batching import SkipParts
from nnsight.modeling.vllm.batching import VLLMBatcher
from nnsight.util import apply
from torch import Tensor


class PaddedBatcher(VLLMBatcher):
    """Cuts a trace's tokens out of a padded tensor, and writes the trace's edits back.

    A call holds either one prompt or one token for each row, so a trace's tokens always lie in one
    row.
    """

    # The (batch, width) of the current call. It is None outside the model, where nothing is padded.
    shape: tuple[int, int] | None = None

    def _narrow_tensor(self, tensor: Tensor, group: list[int]) -> Any:
        if self.shape is None:
            return super()._narrow_tensor(tensor, group)
        (batch, width), (start, size) = self.shape, group
        row = start if width == 1 else 0
        if tensor.ndim > 2 and tensor.shape[:1] == (batch,):
            is_by_head = tensor.ndim == 4 and tensor.shape[1] != width == tensor.shape[2]
            return tensor[row, :, :size].transpose(0, 1) if is_by_head else tensor[row, :size]
        if tensor.shape == (batch, width) and not tensor.is_floating_point():
            return tensor[row, :size]
        return tensor[start : start + size] if tensor.shape[:1] == (batch * width,) else tensor

    def _widen_tensor(self, full: Tensor, group: list[int], edited: Tensor) -> Any:
        if self.shape is None:
            return super()._widen_tensor(full, group, edited)
        merged = full.clone()
        trace_view = self._narrow_tensor(merged, group)
        if trace_view is merged and not torch.equal(full, edited):
            raise ValueError("This tensor is shared by the whole batch, so a trace cannot set it.")
        trace_view.copy_(edited)
        return merged

    def assemble_skip(self, running: Any) -> Any:
        assembled = super().assemble_skip(running)
        if self.shape is None or not isinstance(running, SkipParts):
            return assembled
        return apply(assembled, self._pad, Tensor)

    def _pad(self, tokens: Tensor) -> Tensor:
        assert self.shape is not None
        padded = tokens.new_zeros(self.shape[0] * self.shape[1], *tokens.shape[1:])
        padded[: len(tokens)] = tokens
        return padded.view(*self.shape, *tokens.shape[1:])
