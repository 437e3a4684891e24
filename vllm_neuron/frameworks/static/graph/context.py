"""What the layers of a model share during one forward call."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vllm_neuron.frameworks.static.graph.attention.backend import AttentionBackend
from vllm_neuron.frameworks.static.graph.attention.kv_cache import KVCache
from vllm_neuron.frameworks.static.graph.signature import DecoderInputs


@dataclass
class ForwardContext:
    """Layers find it in ``current``, because not every model passes extra arguments to them."""

    inputs: DecoderInputs
    cache: KVCache
    attention: AttentionBackend
    tapped: dict[str, Tensor] = field(default_factory=dict)
    _layers_seen: int = 0

    def next_layer(self) -> int:
        """Returns the index of the caller's LayerCache. They are listed in the order of use."""
        self._layers_seen += 1
        return self._layers_seen - 1

    @property
    def query_lens(self) -> Tensor:
        assert self.inputs.query_lens is not None
        return self.inputs.query_lens

    def read_state(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[int, Tensor]:
        """Returns the caller's index, and each row's recurrent state. A new sequence gets zeros."""
        index = self.next_layer()
        stored = self.cache.read_state(index, self._slots(), shape, dtype)
        is_resumed = self.inputs.positions[:, 0].reshape(-1, *[1] * len(shape)) > 0
        return index, torch.where(is_resumed, stored, 0.0)  # A product would keep a stale NaN.

    def write_state(self, index: int, states: Tensor) -> None:
        self.cache.write_state(index, self._slots(), states)

    def _slots(self) -> Tensor:
        assert self.inputs.state_indices is not None
        return self.inputs.state_indices.long()


current: ContextVar[ForwardContext] = ContextVar("vllm_neuron_context")
