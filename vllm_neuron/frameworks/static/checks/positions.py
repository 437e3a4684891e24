"""Finds out whether a model takes a position from the length of transformers' cache.

Our graphs give positions only in ``position_ids``, and to the model every cache looks empty. So a
model works only if its logits are the same whatever length the cache claims to have.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_neuron.frameworks.static.graph.attention.hugging_face import OwnAttention, cache_inputs
from vllm_neuron.frameworks.static.graph.decoder import Decoder
from vllm_neuron.frameworks.static.graph.signature import DecoderInputs

# The tokens in a call, for the quick test and for the search through all positions.
_SHORT, CHUNK = 2, 64
# Adding this to max_model_len gives a number that is not among a model's sizes, so that it can be
# recognized wherever it appears.
_ODD_LENGTH = 100_003


def first_wrong_position(decoder: Decoder, max_len: int) -> int | None:
    """Returns the first position whose logits depend on the cache's length, or None.

    The decoder's cache needs one block of CHUNK positions. For most models this takes two calls of
    two tokens. Only a model that uses the length is tried at every position, since it may still be
    right at all the positions that will be served.
    """
    if not _may_use_length(decoder, max_len + _ODD_LENGTH):
        return None
    width = min(CHUNK, max_len - 1)
    expected = _logits(decoder, width, 0)
    # The chunks overlap, because a chunk's first token attends only to itself, and so may not
    # reveal a wrong position.
    for start in *range(1, max_len - width, max(width - 1, 1)), max_len - width:
        differs = (_logits(decoder, width, start) != expected).any(-1)
        if differs.any():
            return start + int(differs.nonzero()[0])
    return None


def _may_use_length(decoder: Decoder, length: int) -> bool:
    expected = _logits(decoder, _SHORT, 0)
    # A model that looks the length up in a table fails on a length this large.
    with suppress(Exception):
        with _LengthTracker(length) as tracker:
            logits = _logits(decoder, _SHORT, length)
        # We cannot track arithmetic and branches in Python, but they show in the logits.
        return tracker.has_reached(logits) or not torch.equal(logits, expected)
    return True


def _logits(decoder: Decoder, width: int, claimed_length: int) -> Tensor:
    """Returns [width, vocabulary] logits for a short prompt, while the cache claims a length."""
    claim = cache_inputs(decoder.model, _CacheWithClaimedLength(claimed_length, decoder))
    with decoder.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | claim), with_kwargs=True, prepend=True
    ):
        logits: Tensor = decoder(**DecoderInputs.of_prompt(width).by_name())[0]
    return logits[0]


class _CacheWithClaimedLength(OwnAttention):
    """A cache that claims to hold ``length`` tokens, and otherwise changes nothing."""

    def __init__(self, length: int, decoder: Decoder) -> None:
        super().__init__()
        self._length = length
        self._attends_itself = decoder.attends_itself

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return super().update(key, value) if self._attends_itself else (key, value)


class _LengthTracker(TorchDispatchMode):
    """Marks every tensor that is computed from a length, even if its values do not show it."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._first, self._last = length - 1, length + _SHORT
        # The key is the storage's address, which views share. Holding on to the tensors keeps an
        # address from being reused.
        self._marked: dict[int, Tensor] = {}
        self._has_escaped = False

    def has_reached(self, tensor: Tensor) -> bool:
        return self._has_escaped or self._is_marked(tensor)

    def _is_marked(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.untyped_storage().data_ptr() in self._marked
        return isinstance(value, int | float) and self._first <= value <= self._last

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # torch.tensor(length) arrives here as a finished tensor.
        inputs = args[0].tolist() if func is torch.ops.aten.lift_fresh.default else (args, kwargs)
        if any(map(self._is_marked, tree_leaves(inputs))):
            for each in tree_leaves(result):
                if not isinstance(each, Tensor):
                    # The value has become a Python number, which we cannot track.
                    self._has_escaped = True
                elif each.numel():
                    self._marked[each.untyped_storage().data_ptr()] = each
        return result
