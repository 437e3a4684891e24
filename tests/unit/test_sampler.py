"""The host sampler against a plain reference that sorts the whole vocabulary."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_neuron.core.logprobs import report
from vllm_neuron.core.options import Options
from vllm_neuron.core.outcomes import TokenChooser
from vllm_neuron.core.sampler import Sampler
from vllm_neuron.core.sequence import Outcome, Sequence, Work
from vllm_neuron.device.interface import Outputs, Result, Row
from vllm_neuron.sampling import selection
from vllm_neuron.sampling.types import GREEDY, LibrarySampling

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
small_tokens = st.integers(0, 39)


def reference(logits, options, prompt, output):
    """The distribution that the options ask for."""
    scores = logits.astype(np.float64)
    if options.allowed_tokens:
        scores[[t for t in range(len(scores)) if t not in options.allowed_tokens]] = -np.inf
    for *opening, last in options.bad_words:
        if not opening or output[-len(opening) :] == opening:
            scores[last] = -np.inf
    if len(output) < options.min_tokens:
        scores[list(options.stop_tokens)] = -np.inf
    for token, bias in options.logit_bias.items():
        scores[token] += bias
    for token in {*prompt, *output}:
        scores[token] *= options.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token, count in Counter(output).items():
        scores[token] -= options.frequency_penalty * count + options.presence_penalty
    weights = np.exp((scores - scores.max()) / options.temperature)
    if options.top_k:
        weights[scores < np.sort(scores)[::-1][min(options.top_k, len(scores)) - 1]] = 0
    if not options.min_p_last:
        weights[weights < options.min_p] = 0
    if options.top_p < 1:
        order = np.argsort(weights, kind="stable")
        weights[
            order[:-1][np.cumsum(weights[order])[:-1] <= (1 - options.top_p) * weights.sum()]
        ] = 0
    weights[weights < options.min_p] = 0
    return weights / weights.sum()


def random_logits(seed, size, spread):
    return (np.random.default_rng(seed).standard_normal(size) * spread).astype(np.float32)


@seeded
@given(
    logits=st.builds(
        random_logits, st.integers(0, 999), st.sampled_from([40, 5000, 33001]), st.floats(0.1, 9)
    ),
    options=st.builds(
        Options,
        temperature=st.floats(0.05, 3),
        top_k=st.sampled_from([0, 0, 1, 5, 50, 1500]),
        top_p=st.sampled_from([1.0, 1.0, 0.01, 0.53, 0.9, 0.999]),
        min_p=st.sampled_from([0.0, 0.0, 0.02, 0.6]),
        min_p_last=st.booleans(),
        repetition_penalty=st.sampled_from([1.0, 0.7, 1.6]),
        frequency_penalty=st.sampled_from([0.0, -1.0, 0.8]),
        presence_penalty=st.sampled_from([0.0, 1.5]),
        logit_bias=st.dictionaries(small_tokens, st.floats(-9, 9), max_size=3),
        allowed_tokens=st.sampled_from([(), (), tuple(range(3, 30))]),
        bad_words=st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=3), max_size=4),
        min_tokens=st.integers(0, 6),
        stop_tokens=st.sets(small_tokens, max_size=3),
        logprobs=st.just(-1),
        logprobs_mode=st.just("processed_logprobs"),
    ),
    prompt=st.lists(small_tokens, min_size=1, max_size=9),
    output=st.lists(st.integers(0, 5), max_size=5),
)
def test_the_distribution_is_the_references(logits, options, prompt, output):
    sampler, before = Sampler(options, prompt, seed=0), logits.copy()
    for length in sorted({0, len(output) // 2, len(output)}):  # Its state grows with the output.
        token, logprobs = sampler.sample(prompt + output[:length], logits)
        expected = reference(logits, options, prompt, output[:length])
        actual = np.zeros(len(logits))
        actual[logprobs.tokens] = np.exp(logprobs.values)
        assert np.abs(actual - expected).sum() < 5e-4
        assert actual[token] > 0
    assert (logits == before).all()


@pytest.mark.parametrize("cut", [{}, {"top_k": 9}, {"top_p": 0.8}, {"min_p": 0.1}], ids=str)
@pytest.mark.parametrize("varies", ["seed", "position"])
def test_draws_follow_the_distribution(cut, varies):
    logits, options, draws = random_logits(1, 6000, 4), Options(temperature=1.1, **cut), 3000
    if varies == "seed":
        tokens = [Sampler(options, [0], seed).sample([0], logits)[0] for seed in range(draws)]
    else:
        sampler = Sampler(options, [0], seed=5)
        tokens = [sampler.sample([0] * (1 + i), logits)[0] for i in range(draws)]
    counts = np.bincount(tokens, minlength=len(logits))
    expected = reference(logits, options, [0], []) * draws
    assert not counts[expected == 0].any()
    common = expected >= 5
    cells = [*zip(counts[common], expected[common], strict=True)]
    cells.append((counts[~common].sum(), expected[~common].sum() + 1e-9))
    chi_square = sum((seen - due) ** 2 / due for seen, due in cells)
    assert chi_square < len(cells) + 4 * math.sqrt(2 * len(cells))


@seeded
@given(st.integers(0, 99), st.sampled_from([7, 4096, 9001]), st.integers(1, 1200), st.floats(0, 1))
def test_top_k_keeps_ties_and_no_banned_token(seed, size, k, banned):
    values = random_logits(seed, size, 2).round(1)
    values[np.random.default_rng(seed).random(size) < banned] = -np.inf
    floor = np.sort(values)[::-1][min(k, size) - 1]
    expected = np.flatnonzero((values >= floor) & np.isfinite(values))
    assert selection.at_least_kth(values, k).tolist() == expected.tolist()


def test_top_p_keeps_the_crossing_token_and_only_as_many_ties_as_it_needs():
    assert selection.nucleus(np.float32([0.2, 0.5, 0.3]), 0.6).tolist() == [1, 2]
    assert selection.nucleus(np.ones(8000, np.float32), 0.25).tolist() == list(range(6000, 8000))


@pytest.mark.parametrize("uniform", [0.0, 0.5, 1 - 2**-53])
def test_a_token_of_weight_zero_is_never_drawn(uniform):
    weights = np.zeros(5000, np.float32)
    weights[[700, 3000]] = 1e-30, 1
    assert selection.draw(weights, uniform) in (700, 3000)


def test_logprobs_fill_up_with_banned_tokens():
    logprobs = report(np.float32([-np.inf, 0, np.log(3), -np.inf]), 1, 3, "raw_logprobs")
    assert (logprobs.tokens, logprobs.rank) == ([1, 2, 1, 0], 2)
    assert np.exp(logprobs.values) == pytest.approx([0.25, 0.75, 0.25, 0])


def test_a_grammar_masks_tokens():
    logits, mask = np.arange(40, dtype=np.float32), np.int32([1 << 3 | 1 << 30, 1 << 1])
    assert Sampler(Options(), [0], 0).sample([0], logits, mask)[0] == 33


def test_threads_change_nothing_and_an_impossible_row_fails_alone():
    def jobs():
        for seed in range(24):
            extra = {"allowed_tokens": [3], "bad_words": [[3]]} if seed == 5 else {}
            options = Options(temperature=1.0, **extra)
            sequence = Sequence([0], 1, options, Sampler(options, [0], seed))
            result = Result(logits=random_logits(seed, (1, 128256), 3))
            yield Work(sequence, 0, 1), Row(0, 0, [0], Outputs.LOGITS), result, Outcome()

    together, alone, chooser = list(jobs()), list(jobs()), TokenChooser()
    chooser.choose(together)
    for job in alone:
        chooser.choose([job])
    chooser.close()
    assert [job[3].tokens for job in together] == [job[3].tokens for job in alone]
    assert [index for index, job in enumerate(together) if job[3].error] == [5]


@pytest.mark.parametrize(
    ("options", "exact", "approximate"),
    [
        ({}, GREEDY, GREEDY),
        ({"temperature": 1.0, "top_k": 1, "top_p": 0.1, "seed": 3}, GREEDY, GREEDY),
        ({"temperature": 0.7, "top_k": 256}, (256, 1, 0.7), (256, 1, 0.7)),
        ({"temperature": 0.7, "top_k": 257}, None, (256, 1, 0.7)),
        ({"temperature": 0.7, "top_k": 9, "top_p": 0.9}, None, (9, 0.9, 0.7)),
        ({"temperature": 1.0}, None, (256, 1, 1)),
        ({"temperature": 500.0, "top_k": 2}, None, None),
        ({"temperature": 1.0, "top_k": 9, "seed": 0}, None, None),
        ({"temperature": 1.0, "top_k": 9, "min_p": 0.1}, None, None),
        ({"repetition_penalty": 1.1}, None, None),
        ({"has_grammar": True}, None, None),
        ({"logprobs": 0}, GREEDY, GREEDY),
    ],
)
def test_routing(options, exact, approximate):
    chosen = [Options(**options).library_sampling(256, each) for each in (False, True)]
    assert chosen == [each and LibrarySampling(*each) for each in (exact, approximate)]
    assert Options(**options).library_sampling(0, True) is None
