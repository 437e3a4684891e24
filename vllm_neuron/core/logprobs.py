"""The log-probabilities reported for one position."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vllm_neuron.sampling.selection import ranked
from vllm_neuron.sampling.types import Logits, Logprobs


def report(
    logits: Logits, token: int, count: int, mode: str, others: Sequence[int] = ()
) -> Logprobs:
    """Returns the logprobs of ``token`` and of the ``count`` likeliest tokens.

    A ``count`` of -1 means the whole vocabulary. If ``others`` are given, they are reported instead
    of the likeliest. ``mode`` is vLLM's logprobs_mode, which may ask for logits instead.
    """
    count = len(logits) if count < 0 else min(count, len(logits))
    tokens = [token, *(others or ranked(logits, count).tolist())]
    values = logits[tokens]
    if mode.endswith("logprobs"):
        peak = logits.max()
        shifted = logits - peak
        values = values - peak - np.log(np.exp(shifted, out=shifted).sum())
    return Logprobs(tokens, values.tolist(), int(np.count_nonzero(logits >= logits[token])))
