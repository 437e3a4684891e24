"""What the layers of a model share during one forward call."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from vllm_neuron.frameworks.static.graph.attention.backend import AttentionBackend
from vllm_neuron.frameworks.static.graph.attention.kv_cache import KVCache
from vllm_neuron.frameworks.static.graph.recurrent_states import RecurrentStates
from vllm_neuron.frameworks.static.graph.signature import DecoderInputs


@dataclass
class ForwardContext:
    """Layers find it in ``current``, because not every model passes extra arguments to them."""

    inputs: DecoderInputs
    cache: KVCache
    attention: AttentionBackend
    tapped: dict[str, Tensor] = field(default_factory=dict)
    for_draft_head: dict[int, Tensor] = field(default_factory=dict)  # By the head's taps.
    _layers_seen: int = 0

    def next_layer(self) -> int:
        """Returns the index of the caller's LayerCache. They are listed in the order of use."""
        self._layers_seen += 1
        return self._layers_seen - 1

    @cached_property
    def states(self) -> RecurrentStates:
        return RecurrentStates(self.cache, self.inputs)


current: ContextVar[ForwardContext] = ContextVar("vllm_neuron_context")
