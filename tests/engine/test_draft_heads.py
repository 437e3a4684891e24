"""Draft heads through the engine: they change no answer, and draft only while that pays."""

import pytest
from vllm.sampling_params import SamplingParams

from tests.support import engines, features, heads, sdk
from tests.support.engines import Request, metric, params
from tests.support.models import eagle3_pair, prompt
from vllm_neuron.core.draft_policy import DraftPolicy, StepTimes
from vllm_neuron.device.interface import LAST_SAMPLED, Mode

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="needs vLLM 0.16 or later")


@pytest.fixture(scope="module")
def engine(models):
    """With transformers 5 it is an MTP head in CPU mode, and otherwise a compiled EAGLE-3."""
    arguments = features.engine_arguments({"chunks"}) | {
        "enable_lora": False,
        "num_gpu_blocks_override": 10,
    }
    if sdk.IN_CHILD:
        model, where = heads.mtp(models, "qwen3_next", is_good=True), "cpu"
        config = {"method": "qwen3_next_mtp"}
    else:
        (model, head), where = eagle3_pair(models), "static"
        config = {"method": "eagle3", "model": head.path}
    config["num_speculative_tokens"] = 3
    with engines.engine(model, where, speculative_config=config, **arguments) as running:
        drafter = running.worker.model_runner.stepper.drafter
        assert bool(drafter.policy) == (where == "static")
        estimates = [StepTimes(2, 128, 1, 0.5), StepTimes(4, 128, 1, 9)]
        drafter.policy = DraftPolicy(estimates, 3, is_timed=False)
        yield running


def test_it_drafts_for_few_rows_and_overlaps_the_steps_of_many(engine):
    names = (f"vllm:spec_decode_num_{each}_tokens_total" for each in ("draft", "accepted"))
    before = {name: metric(name) for name in names}
    lengths = 40, 12, 14, 16
    requests = [
        Request(prompt(5, at), params(each), 3 * bool(at)) for at, each in enumerate(lengths)
    ]
    engine.assert_greedy(*engine.run(*requests))
    drafted, accepted = (metric(name) - old for name, old in before.items())
    verified = [row for row in engine.rows if len(row.tokens) > 1 and not row.is_prefill]
    assert drafted == sum(len(row.tokens) - 1 for row in verified) and drafted > accepted > 5
    kinds = [(rows[0].mode, len(rows)) for rows in engine.calls]
    assert (Mode.PROPOSE_DRAFTS, 1) in kinds[:3] and (Mode.PROPOSE_DRAFTS, 1) in kinds[-4:]
    full = [row.tokens for rows in engine.calls if len(rows) == 4 for row in rows][8:]
    assert full and all(len(each) == 1 for each in full)
    assert engine.spec.cpu or sdk.VLLM == "0.13.0" or all(each == [LAST_SAMPLED] for each in full)


@pytest.mark.parametrize("steps", [6, 7])  # Every second step is empty, and waits for the last.
def test_a_reset_of_the_prefix_cache_loses_no_token(engine, steps, monkeypatch):
    core, count = engine.llm.llm_engine, iter(range(10**6))
    step = core.step

    def reset_once():
        if next(count) == steps:
            assert engine.llm.reset_prefix_cache(reset_running_requests=True)
        return step()

    def answer():
        return engine.run(Request(prompt(6), params(12, temperature=2.0, seed=1)))[0].tokens

    expected = answer()
    monkeypatch.setattr(core, "step", reset_once)
    assert answer() == expected and len(set(expected)) > 6


def test_grammars_and_sampling_through_hits_chunks_and_preemption(engine):
    from vllm.sampling_params import StructuredOutputsParams

    cases = [
        features.Case(at, each.features - {"adapter", "n"})
        for at, each in enumerate(features.TRAFFIC[:4])
    ]
    requests = []
    for case in cases:
        grammar = case.regex and StructuredOutputsParams(regex=case.regex)
        options = SamplingParams(structured_outputs=grammar, **case.options)
        requests.append(Request(case.prompt, options, arrives=case.index))
    before = metric("vllm:num_preemptions_total")
    for case, request in zip(cases, engine.run(*requests), strict=True):
        by_token = zip(request.completion.logprobs or (), request.tokens, strict=False)
        case.check(
            engine.model, request.tokens, [at[token].logprob for at, token in by_token] or None
        )
    assert metric("vllm:num_preemptions_total") > before

    def sampled(beside):
        seeded = Request(prompt(7), params(14, temperature=0.6, top_p=0.9, seed=3), arrives=1)
        engine.run(seeded, *(Request(prompt(5, at), params(20)) for at in range(beside)))
        return seeded.tokens

    assert sampled(beside=0) == sampled(beside=3)
