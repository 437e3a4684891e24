"""The exact sampler of the graphs picks the host's token, however the vocabulary is split."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import stats

from vllm_neuron.core.options import Options
from vllm_neuron.core.sampler import Sampler
from vllm_neuron.sampling import graph_format, graph_ops, in_graph, ranking, reference
from vllm_neuron.sampling.types import ExactSampling, PenaltyUpdate

PENALTIES = {"repetition_penalty": 1.4, "frequency_penalty": 0.3, "presence_penalty": -0.5}
SETTINGS = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.6, "top_p": 0.9},
    {"temperature": 1.5, "top_p": 0.7},
    {"temperature": 1.0, "top_p": 1e-9},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20, **PENALTIES},
    {"temperature": 2.0, "top_p": 0.99, "top_k": 64},
    {"temperature": 2.0, "top_k": 150},
    {"temperature": 1.0, "top_k": 1},
    {"temperature": 1.2, "min_p": 0.001, "top_p": 0.9},
    {"temperature": 1.2, "min_p": 0.01, "top_p": 0.9, "min_p_last": True},
    {"temperature": 1e-5},
    {"temperature": 1e6, "top_k": 5},
    {"temperature": 1.0, "min_p": 1.0},
    PENALTIES,
    {"suppressed_tokens": range(16), **PENALTIES},
    {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "suppressed_tokens": range(3, 40, 3)},
    # float32 cannot hold these.
    {"temperature": 1.0, "top_p": 1e-300},
    {"temperature": 1.0, "min_p": 1e-300},
]


def sample_on_cores(logits, samplings, cores, histories=None):
    """Returns each row's summary. A history is a prompt and an output."""
    batch, vocabulary = logits.shape
    sizes, width = graph_format.Sizes(vocabulary, batch, 1, 1, 16), -(-vocabulary // cores)
    padded = torch.nn.functional.pad(
        torch.from_numpy(logits), (0, width * cores - vocabulary), value=9
    )
    counts, lines = torch.zeros(batch + 1, width * cores, dtype=torch.int32), []
    for slot, sampling in enumerate(samplings):
        prompt, output = histories[slot] if histories else ([], [0])
        counts[slot, prompt] = 1
        for token in output[:-2]:
            counts[slot, token] += 2
        lines.append(graph_format.encode(sizes, slot, sampling, output[-1]))
    barrier, posted = threading.Barrier(cores, timeout=60), [None] * cores

    def run(core):
        def gather(values):
            posted[core] = values
            barrier.wait()
            joined = torch.cat(posted, -1)
            barrier.wait()
            return joined

        share = slice(core * width, (core + 1) * width)
        state = in_graph.State(counts[:, share], torch.zeros(batch + 1, dtype=torch.int32))
        shard = in_graph.Shard(torch.tensor([core]), gather)
        settings = torch.tensor(lines, dtype=torch.float32)
        return in_graph.sample(padded[:, None, share], None, settings, state, shard, sizes).summary

    with ThreadPoolExecutor(cores) as pool:
        first, *others = pool.map(run, range(cores))
    assert all(torch.equal(first.nan_to_num(), other.nan_to_num()) for other in others)
    return first[:, 0].tolist()


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs", "processed_logits"])
@pytest.mark.parametrize(
    ("vocabulary", "cores", "has_ties"),
    [(40, 1, False), (515, 2, True), (3001, 1, True), (20000, 8, False)],
)
def test_it_equals_the_host(vocabulary, cores, has_ties, mode):
    chance = np.random.default_rng(vocabulary)
    options = [Options(**each, logprobs=4, logprobs_mode=mode) for each in SETTINGS * 6]
    spreads = chance.uniform(1, 5, (len(options), 1))
    logits = (chance.normal(size=(len(options), vocabulary)) * spreads).astype(np.float32)
    logits = torch.from_numpy(logits).bfloat16().float().numpy() if has_ties else logits
    logits[:, 7] = -np.inf
    histories, samplers, samplings = [], [], []
    for seed, (each, row) in enumerate(zip(options, logits, strict=True)):
        likely = np.argsort(-row)[:8]
        prompt, output = (chance.choice(likely, count).tolist() for count in (3, 6))
        update = PenaltyUpdate(*PENALTIES.values(), None, output[-2:-1], True)
        histories.append((prompt, output))
        samplers.append(Sampler(each, prompt, seed))
        samplings.append(samplers[-1].exact_sampling(9, 1, update if each.has_penalties else None))
    decided = reported = 0
    for index, values in enumerate(sample_on_cores(logits, samplings, cores, histories)):
        summary, (prompt, output) = graph_format.summary_of(values), histories[index]
        token, logprobs = samplers[index].sample(prompt + output, logits[index])
        assert reference.distribution(logits[index], samplings[index], prompt, output)[token] > 0
        if not summary.is_decided:
            continue
        decided += 1
        assert summary.token == token, options[index]
        if ours := graph_format.logprobs_of(values, samplings[index]):
            reported += 1
            assert ours.values == pytest.approx(logprobs.values, rel=1e-4, abs=2e-4), options[index]
            assert ours.rank == logprobs.rank or has_ties
            finite = int(np.isfinite(logprobs.values).sum())
            assert ours.tokens[:finite] == logprobs.tokens[:finite] or has_ties
    assert decided >= 0.9 * len(options) and reported >= 0.7 * len(options)


@pytest.mark.parametrize("settings", [{"top_p": 0.6}, {"top_k": 90}, {"top_p": 0.9, "min_p": 0.1}])
def test_a_wide_cut_keeps_the_exact_distribution(settings):
    """Many tries fail here, so the host's draw after them counts too."""
    logits = np.random.default_rng(0).normal(size=400).astype(np.float32) * 0.7
    samplers = [Sampler(Options(temperature=1.0, **settings), [], seed) for seed in range(1200)]
    samplings = [each.exact_sampling(0) for each in samplers]
    summaries = sample_on_cores(np.tile(logits, (len(samplers), 1)), samplings, 2)
    tokens = [
        int(summary.token) if summary.is_decided else sampler.sample([], logits)[0]
        for summary, sampler in zip(map(graph_format.summary_of, summaries), samplers, strict=True)
    ]
    chances, counts = (
        reference.distribution(logits, samplings[0]),
        np.bincount(tokens, minlength=400),
    )
    assert np.count_nonzero(chances) > 64 and not counts[chances == 0].any()
    assert stats.chisquare(counts[chances > 0], chances[chances > 0] * len(tokens)).pvalue > 1e-3


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_logit_that_is_not_finite_shows_and_spares_the_other_rows(fault):
    logits = np.random.default_rng(1).normal(size=(3, 1000)).astype(np.float32)
    logits[0, 900], logits[1] = fault, fault
    summaries = sample_on_cores(logits, [ExactSampling([0.5, 0.5])] * 3, 2)
    totals = [graph_format.summary_of(each).log_total for each in summaries]
    assert list(np.isfinite(totals)) == [False, False, True]
    assert summaries[2][0] == logits[2].argmax()


@pytest.mark.parametrize("length", [64, 129, 1000, 64128])
@pytest.mark.parametrize("count", [20, 64])
def test_top_equals_a_sort_even_with_ties(length, count):
    values = torch.randn(2, 3, length, generator=torch.manual_seed(0)).mul(4).round()
    found, places = ranking.top(values, count)
    assert torch.equal(found, values.topk(count).values)
    assert torch.equal(graph_ops.take(values, places), found)
    assert all(len(set(row)) == count for row in places.flatten(0, 1).tolist())
    assert torch.equal(places[..., 0].long(), values.argmax(-1))
