"""Checks the exact sampler's results against the logits of the same call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from vllm_neuron.device.interface import Result
from vllm_neuron.sampling import reference
from vllm_neuron.sampling.types import TRIES, ExactSampling, Logits, PenaltyUpdate, TokenMask


def fault_in(
    result: Result, sampling: ExactSampling, prompt: Sequence[int] = (), output: Sequence[int] = ()
) -> str | None:
    """Says what is wrong with the first position of a Result, or returns None.

    ``output`` holds the tokens generated before that position. An undecided position is not wrong.
    """
    assert result.logits is not None
    if result.undecided_from == 0:
        return None
    chances = reference.distribution(result.logits[0], sampling, prompt, output)
    fault = reference.wrong_token(result.tokens[0], chances, sampling, sampling.uniforms[0])
    if fault or sampling.logprobs is None:
        return fault
    return reference.wrong_logprobs(result.logprobs[0], result.logits[0])


def random_mask(
    chance: np.random.Generator, vocabulary: int, best: Sequence[int] = ()
) -> TokenMask:
    """Allows about a quarter of the tokens, and none of ``best``."""
    bitmasks = chance.integers(-(2**31), 2**31, (2, -(-vocabulary // 32)), np.int32)
    return TokenMask(list(bitmasks), best)


def mask_fault(logits: Logits, run: Callable[[ExactSampling], Result]) -> str | None:
    """Does what ``first_fault`` does, for the graph that applies masks."""
    mask = random_mask(np.random.default_rng(0), len(logits), [int(logits.argmax())])
    cases = (
        ExactSampling([0.6] * TRIES, temperature, masks=[mask])
        for temperature in (0.0, 10 * float(logits.std()))
    )
    return next(filter(None, (fault_in(run(each), each) for each in cases)), None)


def first_fault(logits: Logits, run: Callable[[ExactSampling], Result]) -> str | None:
    """Tries each feature of the sampler on one position, whose logits are about ``logits``.

    ``run`` samples that position, and returns its token and its logits.
    """
    spread = float(logits.std()) or 1.0
    best, last = np.argsort(-logits)[:2].tolist(), len(logits) - 1
    uniforms = [0.6] * TRIES
    # The first update starts the counts from the host, and the second adds to them in the graph.
    # Each moves the likeliest token, and the last token lies on the last core.
    start = PenaltyUpdate(50.0, 100 * spread, 0.0, best[:1], best[1:], counts_input=False)
    added = PenaltyUpdate(1.0, -100 * spread, 0.0, None, [last], counts_input=False)
    cases: list[tuple[ExactSampling, list[int]]] = [
        (ExactSampling(uniforms, spread, logprobs=3), []),
        (ExactSampling(uniforms, 4 * spread, top_k=20, top_p=0.7), []),
        (ExactSampling(uniforms, spread, top_p=0.9, min_p=0.02), []),
        (ExactSampling(uniforms, penalties=start), best[1:]),
        (ExactSampling(uniforms, 10 * spread, top_k=2, penalties=added), [*best[1:], last]),
    ]
    faults = (fault_in(run(sampling), sampling, best[:1], output) for sampling, output in cases)
    return next(filter(None, faults), None)
