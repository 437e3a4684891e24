"""Speculation changes the speed and never the answer."""

import functools
import math
from itertools import pairwise

import pytest

from tests.engine.test_options import assert_logprobs, grammar, penalised
from tests.support import sdk
from tests.support.engines import Request, configure, engine, metric, only_on, params
from tests.support.models import eagle3_pair, eagle_pair, prompt
from vllm_neuron.device.interface import Mode
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.settings.resolve import spec_of

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
NGRAM["prompt_lookup_min"] = 1
LIMIT = 100


def drafted_by(draft, **others):
    return {"model": draft.path, "num_speculative_tokens": 3} | others


@pytest.fixture(scope="module")
def pair(llama):
    target = llama.favouring(0)
    return target, target.perturbed("draft", 0.004)


@pytest.fixture(
    scope="module",
    params=["cpu-ngram", "cpu-draft", "neuron-ngram", "neuron-draft", "neuron-eagle"],
)
def speculating(request, models, pair):
    where, method = request.param.split("-")
    target, draft = pair
    config = NGRAM if method == "ngram" else drafted_by(draft)
    if method == "eagle":
        only_on(NXDI, where)
        target, draft = eagle_pair(models)
        config = drafted_by(draft, method="eagle")
    with engine(target, where, speculative_config=config, max_model_len=LIMIT) as running:
        yield running


@functools.cache
def looping(model):
    """A prompt whose answer varies and repeats itself, so that lookup is right too."""

    def novelty(given):
        answer = model.greedy(given, 24)
        return len(set(pairwise(answer))) if len(set(answer)) > 3 else 24

    return min((prompt(6, seed) for seed in range(12)), key=novelty)


def test_greedy_output_is_unchanged_up_to_the_limit(speculating):
    requests = [Request(prompt(1 + 9 * i), params(14 + i), arrives=i) for i in range(6)]
    requests += [Request(prompt(LIMIT - i), params(50), arrives=i) for i in (1, 2, 3, 4, 5, 17)]
    speculating.assert_greedy(*speculating.run(*requests))
    has_zeros = any(0 in request.tokens[1:] for request in requests)
    assert has_zeros or speculating.spec.speculation.method == "eagle"


def test_a_step_gives_several_tokens_and_the_metrics_count_them(speculating):
    accepted = functools.partial(metric, "vllm:spec_decode_num_accepted_tokens_total")
    before = accepted()
    (request,) = speculating.run(Request(looping(speculating.model), params(24)))
    speculating.assert_greedy(request)
    saved = 24 - len(set(request.steps))
    assert saved >= 3
    if sdk.IS_V0:
        assert type(speculating.worker.model_runner).__name__ == "MultiStepNeuronModelRunner"
    assert accepted() - before == saved
    is_fused = {row.mode for row in speculating.rows} == {Mode.DRAFT_AND_VERIFY}
    assert is_fused == bool(speculating.spec.speculation.draft and not speculating.spec.cpu)


def test_a_stop_token_inside_an_accepted_run(speculating):
    given = looping(speculating.model)
    expected = speculating.model.greedy(given, 24)
    stops = list(dict.fromkeys(expected))[1:8]
    requests = speculating.run(*(Request(given, params(24, stop_token_ids=[s])) for s in stops))
    for request, stop in zip(requests, stops, strict=True):
        assert request.tokens == expected[: expected.index(stop) + 1]


def test_other_options_stay_right_in_the_same_batch(speculating):
    model, given = speculating.model, looping(speculating.model)
    plain, heavy, reported, scored, digits = speculating.run(
        Request(given, params(20)),
        Request(prompt(8), params(14, repetition_penalty=0.7, frequency_penalty=0.4)),
        Request(given, params(16, logprobs=2), arrives=1),
        Request(prompt(11), params(5, prompt_logprobs=1), arrives=2),
        Request(prompt(5), params(20, **grammar(regex="[0-3]{12}"), ignore_eos=False)),
    )
    speculating.assert_greedy(plain, reported, scored)
    assert heavy.tokens == model.greedy(heavy.prompt, 14, penalised(heavy.prompt, 0.7, 0.4))
    logits = model.logits(given + reported.tokens)[len(given) - 1 : -1]
    for each, row, token in zip(reported.completion.logprobs, logits, reported.tokens, strict=True):
        assert_logprobs(each, row, token, 2)
    logits = model.logits(scored.prompt)[:-1]
    for each, row, token in zip(
        scored.output.prompt_logprobs[1:], logits, scored.prompt[1:], strict=True
    ):
        assert_logprobs(each, row, token, 1)
    text = speculating.llm.get_tokenizer().decode(digits.tokens, skip_special_tokens=True)
    assert len(text) == 12 and set(text) <= set("0123")


def test_sampled_requests_keep_their_distribution(speculating):
    """Each token is the likelier of two as often as the model says, drafted or not."""
    given = looping(speculating.model)
    requests = [Request(given, params(20, temperature=2.0, top_k=2)) for _ in range(16)]
    observed = expected = variance = 0
    for request in speculating.run(*requests):
        logits = speculating.model.logits(given + request.tokens)[len(given) - 1 : -1]
        for row, token in zip(logits, request.tokens, strict=True):
            values, best = row.topk(2)
            assert row[token] > values[1] - 1e-4  # Rounding may swap the second and the third.
            shares = (values / 2).softmax(-1).tolist()
            observed += token == int(best[0])
            expected += shares[0]
            variance += shares[0] * shares[1]
    assert abs(observed - expected) < 4.5 * math.sqrt(variance) < 20 * 16 - expected
    if speculating.spec.speculation.draft:  # Text this random seldom repeats an n-gram.
        assert sum(20 - len(set(request.steps)) for request in requests) >= 10
    if not (speculating.spec.cpu or speculating.is_tnx):
        assert not any(row.outputs.logits for row in speculating.rows)


def test_drafts_change_no_token_of_a_seeded_request_with_penalties(speculating):
    """Allowing every token changes nothing, except that the host has to sample."""
    options = {"temperature": 0.4, "top_p": 0.9, "repetition_penalty": 0.9, "seed": 5}
    given = looping(speculating.model)
    drafted, plain = speculating.run(
        Request(given, params(24, **options)),
        Request(given, params(24, **options, allowed_token_ids=list(range(512)))),
    )
    assert drafted.tokens == plain.tokens and len(set(drafted.steps)) < 24


def test_eagle3(models):
    only_on(NXDI, "neuron")
    if sdk.NAME == "nxdi-0.5":
        pytest.skip("NxDI has EAGLE 3 from release 0.8")
    target, draft = eagle3_pair(models)
    config = drafted_by(draft, method="eagle3")
    with engine(target, "neuron", speculative_config=config, max_model_len=LIMIT) as running:
        (request,) = running.run(Request(prompt(9), params(20)))
        running.assert_greedy(request)
    assert len(set(request.steps)) < 17


def test_a_seed_gives_the_tokens_of_plain_decoding(pair):
    answers = []
    for arguments in {}, {"speculative_config": drafted_by(pair[1])}:
        with engine(pair[0], **arguments) as running:
            (request,) = running.run(Request(prompt(5), params(30, temperature=0.3, seed=2)))
            answers.append(request.tokens)
    assert answers[0] == answers[1] and len(set(request.steps)) < 30


def test_a_draft_with_another_vocabulary_is_refused(llama, models):
    with pytest.raises(ValueError, match=r"(?i)vocab"):
        configure(llama, speculative_config=drafted_by(models.get("llama", vocab_size=515)))


def test_fusing_is_dropped_or_refused_where_it_cannot_work(pair):
    def resolved(sampling, **overrides):
        arguments = {"additional_config": {"override_neuron_config": overrides}}
        env = {"VLLM_NEURON_SAMPLING": sampling}
        return spec_of(
            configure(pair[0], "neuron", env, speculative_config=drafted_by(pair[1]), **arguments)
        )

    assert resolved("exact").is_fused
    assert not resolved("host").is_fused
    assert not resolved("exact", enable_fused_speculation=False).is_fused
    with pytest.raises(ValueError, match="enable_fused_speculation cannot be honoured"):
        resolved("host", enable_fused_speculation=True)
