"""Prefix caching, chunked prefill, preemption and priorities."""

import itertools
from unittest import mock

import pytest

from tests.support import sdk
from tests.support.engines import PAGED, Request, engine, params
from tests.support.models import prompt

# Today's models run as static graphs beside the newest vLLM, so only there are those not slow.
STATIC = pytest.param("static", id="static-paged", marks=[pytest.mark.slow] * (not sdk.IN_CHILD))


@pytest.fixture(params=["cpu", "neuron", STATIC], scope="module")
def where(request):
    return request.param


@pytest.fixture(scope="module")
def tight(llama, where):
    """Room for one sequence at full length, and little more."""
    limits = {"num_gpu_blocks_override": 20, "max_num_batched_tokens": 64}
    with engine(llama, where, **PAGED, **limits) as running:
        yield running


def prefilled(running):
    return sum(len(row.tokens) for row in running.rows if row.is_prefill)


@pytest.mark.parametrize("slots", [1, 4])
def test_a_hit_saves_device_work(llama, where, slots):
    with engine(llama, where, **PAGED, max_num_seqs=slots) as running:
        common = prompt(140)
        first, second, same = (Request(common + tail) for tail in (prompt(3), prompt(9), prompt(3)))
        running.run(first)
        assert prefilled(running) == 143
        running.run(second, same)
        assert [row.start for row in running.rows if len(row.tokens) > 1] == [128, 128]
        running.assert_greedy(first, second, same)
        assert (first.output.num_cached_tokens, second.output.num_cached_tokens) == (0, 128)


def test_a_conversation_hits_its_own_output(tight):
    (turn,) = tight.run(Request(prompt(20, "talk"), params(30)))
    (reply,) = tight.run(Request(turn.prompt + turn.tokens + prompt(4)))
    tight.assert_greedy(turn, reply)
    assert prefilled(tight) == 54 - 48


def test_prompts_that_share_a_prefix_arrive_together(tight):
    common = prompt(150, "together")
    tight.assert_greedy(*tight.run(*(Request(common + prompt(i), params(4)) for i in range(4))))


def test_a_long_prompt_does_not_stall_a_running_request(tight):
    talking = Request(prompt(4), params(16))
    long = Request(prompt(250, "long"), params(2), arrives=3)
    tight.assert_greedy(*tight.run(talking, long))
    assert long.steps[0] - long.arrives >= 3
    assert talking.steps == list(range(talking.steps[0], talking.steps[0] + 16))


@pytest.mark.parametrize("length", [64, 65, 128, 129, 193])
def test_the_last_chunk_has_any_length(tight, length):
    tight.assert_greedy(*tight.run(Request(prompt(length, "chunks"), params(3))))


def test_a_prompt_aborted_between_chunks_leaves_no_false_hit(tight):
    given = prompt(230, "aborted")
    tight.run(Request(given, aborts=1))
    tight.assert_greedy(*tight.run(Request(given)))


def test_prompt_logprobs_span_chunks_and_hits(tight):
    given = prompt(150, "scored")
    tight.run(Request(given, params(1)))
    (request,) = tight.run(Request(given, params(1, prompt_logprobs=0)))
    expected = tight.model.logits(given).log_softmax(-1)[range(149), given[1:]]
    reported = zip(request.output.prompt_logprobs[1:], given[1:], strict=True)
    assert [each[token].logprob for each, token in reported] == pytest.approx(
        expected.tolist(), abs=1e-4
    )


def test_preempted_requests_resume_with_the_same_tokens(tight):
    def seeded():
        return Request(prompt(61, "seed"), params(40, temperature=1.0, seed=7, frequency_penalty=1))

    (alone,) = tight.run(seeded())
    greedy = [Request(prompt(60 + i, "preempt"), params(40)) for i in range(3)]
    crowded = tight.run(*greedy, seeded())[-1]
    tight.assert_greedy(*greedy)
    assert crowded.tokens == alone.tokens
    assert crowded.steps[-1] - crowded.steps[0] > 42, "it was never preempted"


def test_the_urgent_request_overtakes(llama, where):
    arguments = PAGED | {"enable_chunked_prefill": not sdk.IS_V0, "num_gpu_blocks_override": 20}
    with engine(llama, where, **arguments, scheduling_policy="priority") as running:
        patient = [Request(prompt(70 + i), params(30), extra={"priority": 9}) for i in range(6)]
        urgent = Request(prompt(40), params(30), arrives=1, extra={"priority": 1})
        running.assert_greedy(*running.run(*patient, urgent))
        assert urgent.finished_at < sorted(request.finished_at for request in patient)[-2]


@pytest.mark.skipif(not sdk.IS_V0, reason="V1 preempts only when it runs out of blocks")
def test_priority_takes_a_slot_of_a_slot_cache(llama, where):
    with engine(llama, where, scheduling_policy="priority", max_num_seqs=2) as running:
        patient = [Request(prompt(9 + i), params(12), extra={"priority": 5 + i}) for i in range(2)]
        urgent = Request(prompt(5), params(4), arrives=3, extra={"priority": 1})
        running.assert_greedy(*running.run(*patient, urgent))
        assert urgent.finished_at < patient[0].finished_at


@pytest.mark.skipif(sdk.IS_V0, reason="V0 cannot reset the cache under running requests")
def test_resetting_the_prefix_cache_under_running_requests(shared):
    core = shared.llm.llm_engine
    step, counter = core.step, itertools.count()

    def step_and_reset():
        if next(counter) == 5:
            core.reset_prefix_cache(reset_running_requests=True)
        return step()

    with mock.patch.object(core, "step", step_and_reset):
        requests = shared.run(Request(prompt(20), params(14)), Request(prompt(7), params(12)))
    shared.assert_greedy(*requests)
