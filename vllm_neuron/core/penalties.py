"""Repetition, frequency and presence penalties, kept up to date one token at a time."""

from __future__ import annotations

import numpy as np

from vllm_neuron.core.options import Options
from vllm_neuron.sampling.types import Logits


class Penalties:
    """One sequence's penalties. They touch only the logits of tokens that the sequence has used."""

    def __init__(self, options: Options, prompt: list[int]) -> None:
        self._options = options
        used = dict.fromkeys(prompt) if options.repetition_penalty != 1 else {}
        # For each used token, its index in the two arrays below.
        self._place = {token: place for place, token in enumerate(used)}
        self._tokens = np.array(list(used), np.intp)
        # The sum of each token's frequency and presence penalties.
        self._subtracted: Logits = np.zeros(len(used), np.float32)
        self._generated: set[int] = set()
        self._counted = len(prompt)

    def apply(self, tokens: list[int], logits: Logits) -> None:
        """Penalises ``logits`` in place. Between calls, ``tokens`` may only be appended to."""
        for token in tokens[self._counted :]:
            self._count(token)
        self._counted = len(tokens)
        used = self._tokens[: len(self._place)]
        values = logits[used]
        if (penalty := self._options.repetition_penalty) != 1:
            values = np.where(values > 0, values / penalty, values * penalty)
        logits[used] = values - self._subtracted[: len(used)]

    def _count(self, token: int) -> None:
        place = self._place.setdefault(token, len(self._place))
        if place == len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, place + 64))
            self._subtracted = np.pad(self._subtracted, (0, place + 64))
        self._tokens[place] = token
        self._subtracted[place] += self._options.frequency_penalty
        if token not in self._generated:
            self._generated.add(token)
            self._subtracted[place] += self._options.presence_penalty
