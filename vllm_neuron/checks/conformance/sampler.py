"""Tests that the device's sampler draws tokens as often as its logits say it should.

One position is decoded many times, at a low, a usual and a high temperature. The test counts how
often the token is the likeliest one, one of the two likeliest, one of the four, and so on. A
sampler that is always greedy fails at the high temperature. One that ignores the temperature
cannot be right at both the low and the high one.
"""

from __future__ import annotations

import math
import random
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from vllm_neuron.checks.conformance.checker import Checker, MismatchError
from vllm_neuron.device.buckets import geometric_buckets
from vllm_neuron.device.interface import Outputs, Result, Row
from vllm_neuron.sampling.types import ExactSampling, LibrarySampling, Logits

_TEMPERATURES = 0.05, 0.7, 20.0
_TOP_K = 8
_DRAWS = 192  # The number of draws at each temperature.
_FALSE_ALARM = 1e-9  # The highest chance that a correct sampler fails any one count.
_ROUNDING = 0.02  # The error allowed in a probability, for a softmax in 16 bits.


@dataclass
class _Count:
    """How often the token was among the likeliest, and the range expected for that count."""

    draws: int = 0
    hits: int = 0
    fewest: float = 0.0
    most: float = 0.0

    def add(self, is_hit: bool, low: float, high: float) -> None:
        self.draws += 1
        self.hits += is_hit
        self.fewest += max(low - _ROUNDING, 0.0)
        self.most += min(high + _ROUNDING, 1.0)

    def is_plausible(self) -> bool:
        """Whether chance can explain the count, by Chernoff's bound on independent trials."""
        seen = self.hits / self.draws
        nearest = min(max(seen, self.fewest / self.draws), self.most / self.draws)
        pairs = (seen, nearest), (1 - seen, 1 - nearest)
        divergence = sum(share * math.log(share / chance) for share, chance in pairs if share)
        return self.draws * divergence < math.log(2 / _FALSE_ALARM)


class _Position:
    """One slot's decode, and what is known of its logits."""

    def __init__(self, checker: Checker, row: Row, result: Result) -> None:
        self.row = row
        self._greedy = None
        if result.logits is not None:
            # The device's own logits are used, so that the model's rounding does not count against
            # its sampler. A sampler that works in 16 bits may round them once more.
            self._logits: Logits = result.logits[0].copy()
            self._error = float(np.abs(self._logits).max()) / 256
        # The reference's logits have to do. Only the device's greedy token is certain, because
        # rounding may have reordered the others.
        else:
            self._logits = checker.expected(checker.held[row.slot])[0]
            self._error = checker.tolerance * float(self._logits.std())
            self._greedy = result.tokens[0]
        self._sorted = np.sort(self._logits)[::-1].astype(np.float64)
        self._bounds: dict[tuple[float, int, int], tuple[float, float]] = {}

    def ranks(self, top_k: int) -> list[int]:
        """Returns each n for which the test counts how often the token is among the n likeliest."""
        return geometric_buckets(1, top_k or len(self._logits)) if self._greedy is None else [1]

    def is_among(self, token: int, rank: int) -> bool:
        if self._greedy is not None:
            return token == self._greedy
        is_valid = 0 <= token < len(self._logits)
        return is_valid and bool(self._logits[token] >= self._sorted[rank - 1])

    def chance(self, temperature: float, top_k: int, rank: int) -> tuple[float, float]:
        """Returns bounds on the probability of drawing one of the ``rank`` likeliest tokens."""
        key = temperature, top_k, rank
        if key not in self._bounds:
            values = self._sorted[: top_k or None]
            if self._greedy is None:  # Equal logits count together.
                rank = int(np.count_nonzero(values >= self._sorted[rank - 1]))
            inside, outside = (
                np.logaddexp.reduce(part / temperature) for part in (values[:rank], values[rank:])
            )
            odds, doubt = inside - outside, 2 * self._error / temperature
            self._bounds[key] = _sigmoid(odds - doubt), _sigmoid(odds + doubt)
        return self._bounds[key]


def _sigmoid(value: float) -> float:
    return (1 + math.tanh(value / 2)) / 2


def sampled_distribution(checker: Checker) -> None:
    """Samples each slot's position many times, and checks how often the likeliest tokens come.

    The rows of a batch have different prompts and temperatures, and the temperatures rotate among
    the rows from one step to the next.
    """
    capabilities, slots = checker.device.capabilities, range(checker.spec.slots)
    if capabilities.max_top_k < 2 and not capabilities.has_exact_sampler:
        return
    longest = checker.spec.max_len - 1
    checker.run(*(checker.row(slot, min(3 + slot % 8, longest), start=0) for slot in slots))
    rows = [checker.row(slot, 1) for slot in slots]
    positions = [_Position(checker, *pair) for pair in zip(rows, checker.run(*rows), strict=True)]
    # Without top-k, the exact sampler makes the whole draw in the graph, which is what we test.
    top_k = 0 if capabilities.has_exact_sampler else min(_TOP_K, capabilities.max_top_k)
    noise = random.Random(2)
    counts: dict[tuple[float, int], _Count] = defaultdict(_Count)
    for turn in range(math.ceil(_DRAWS * len(_TEMPERATURES) / len(slots))):
        temperatures = [_TEMPERATURES[(slot + turn) % len(_TEMPERATURES)] for slot in slots]
        rows = [
            replace(
                each.row,
                outputs=Outputs.TOKEN,
                sampling=ExactSampling([noise.random()], temperature),
            )
            if capabilities.has_exact_sampler
            else replace(
                each.row, outputs=Outputs.TOKEN, sampling=LibrarySampling(top_k, 1, temperature)
            )
            for each, temperature in zip(positions, temperatures, strict=True)
        ]
        if capabilities.is_recurrent:  # Its state cannot go back into a prefill.
            rows = [replace(row, start=0, tokens=checker.held[row.slot]) for row in rows]
        results = checker.device.submit(rows)()
        for position, temperature, result in zip(positions, temperatures, results, strict=True):
            for rank in position.ranks(top_k) if result.tokens else ():
                bounds = position.chance(temperature, top_k, rank)
                counts[temperature, rank].add(position.is_among(result.tokens[0], rank), *bounds)
            checker.compared += len(result.tokens)
    for (temperature, rank), count in sorted(counts.items()):
        if not count.is_plausible():
            raise MismatchError(
                f"At temperature {temperature:g}, {count.hits} of {count.draws} tokens were among "
                f"the {rank} likeliest, where {count.fewest:.0f} to {count.most:.0f} were expected"
            )


CASES = [sampled_distribution]
