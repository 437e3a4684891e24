"""What we add to TNX's graphs: a limit on what an FP8 cache holds, and a sign of NaN logits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from transformers_neuronx import hlo
from transformers_neuronx.layers import attention, generation
from transformers_neuronx.llama import hlo as llama_hlo

from vllm_neuron.machine.hardware import LARGEST_E4M3

_CAST = "quantize_kv_cache_direct_cast"


@contextmanager
def traced_in(vocabulary: int) -> Iterator[None]:
    """The graphs that TNX traces within this block have the additions."""
    sampler = _MarkingSampler(vocabulary)
    with (
        mock.patch.object(attention, _CAST, _saturating_cast),
        mock.patch.object(llama_hlo, _CAST, _saturating_cast),
        mock.patch.object(generation, "generate", sampler.generate),
        mock.patch.object(hlo, "speculative_token_selection", sampler.accept),
    ):
        yield


def _saturating_cast(tensor: Any, neuron_config: Any) -> Any:
    if neuron_config.kv_cache_quant.quant_dtype == "f8e4m3fn":
        # TNX's own clamp would turn a NaN into a number.
        tensor = hlo.minimum(hlo.maximum(tensor, -LARGEST_E4M3), LARGEST_E4M3)
    return hlo.quantize_kv_cache_direct_cast(tensor, neuron_config)


class _MarkingSampler:
    """Runs TNX's sampler, and replaces a token that came from NaN logits with an invalid id.

    A graph that samples returns no logits, and the sampler picks a real token even from NaN.
    """

    def __init__(self, vocabulary: int) -> None:
        self._invalid_id = vocabulary
        self._generate, self._accept = generation.generate, hlo.speculative_token_selection
        self._target_logits: Any = None

    def generate(self, logits: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("return_probs"):
            # These are the draft's, in the fused graph. If its probabilities were NaN, TNX would
            # accept its tokens whatever the target says.
            finite = hlo.masked_select(_is_finite(logits), logits, 0)
            return self._generate(finite, *arguments, **options)
        sampled = self._generate(logits, *arguments, **options)
        if options.get("early_return"):  # The fused graph's target, whose tokens ``accept`` picks.
            self._target_logits = logits
            return sampled
        return self._marked(sampled, logits)

    def accept(self, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        tokens, *others = self._accept(*arguments, **options)
        return self._marked(tokens, self._target_logits), *others

    def _marked(self, tokens: Any, logits: Any) -> Any:
        """``tokens`` is [rows, positions], and ``logits`` [vocabulary, positions, rows]."""
        # A NaN in a hidden state reaches every logit, so the first stands for all.
        first = hlo.permute(hlo.slice_along(logits, 0, limit=1), (2, 1, 0))
        is_finite = _is_finite(hlo.reshape(first, tokens.sizes))
        return hlo.masked_select(is_finite, tokens, self._invalid_id)


def _is_finite(tensor: Any) -> Any:
    return hlo.logical_and(hlo.greater(tensor, -math.inf), hlo.less(tensor, math.inf))
