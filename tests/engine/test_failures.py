"""A failed request fails alone and learns why, however many fail in one step."""

import asyncio
import math

import pytest
import torch

from tests.engine.test_options import grammar
from tests.support import failing, sdk
from tests.support.engines import PAGED, SLOT_CACHE, Request, engine, params
from tests.support.failing import IMPOSSIBLE, NO_TOKEN_LEFT, OVERFLOWING_TOKEN
from tests.support.features import NGRAM
from tests.support.models import prompt
from vllm_neuron.ipc.watchdog import WatchedDevice

KINDS = {"paged": PAGED, "speculating": SLOT_CACHE | {"speculative_config": NGRAM}}
only_v0 = pytest.mark.skipif(not sdk.IS_V0, reason="0.9.2's engine")


@pytest.fixture(scope="module", params=KINDS)
def running(request, llama):
    with engine(llama, **KINDS[request.param]) as started:
        yield started


def generate(running, *settings):
    prompts = [{"prompt_token_ids": prompt(3 + index)} for index in range(len(settings))]
    return running.llm.generate(prompts, list(settings), use_tqdm=False)


def impossible(running, **options):
    if running.spec.speculation and failing.SPECULATION_REFUSES_IT:
        return params(**grammar(regex=failing.FAILS_AT_ONCE), **failing.ONLY_DIGITS, **options)
    return params(**IMPOSSIBLE, **options)


def assert_failed(output):
    assert {each.finish_reason for each in output.outputs} == {"error"}
    assert all(NO_TOKEN_LEFT in each.stop_reason for each in output.outputs)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_a_whole_batch_fails_and_the_next_is_served(running, count):
    outputs = generate(running, *(impossible(running) for _ in range(count)))
    assert len(outputs) == count
    for output in outputs:
        assert_failed(output)
    running.assert_greedy(*running.run(Request(prompt(5))))


def test_neighbours_finish_before_with_and_after_the_failures(running):
    def late(**options):
        constraint = grammar(regex=failing.FAILS_LATER) | failing.ONLY_DIGITS
        return params(**constraint, **options)

    sampled = {"n": 2, "temperature": 1.0}
    for length in 2, 3, 4, 9:
        settings = params(length), late(), late(**sampled), impossible(running, **sampled)
        plain, *failed, last = generate(running, *settings, params(length))
        for output in plain, last:
            expected = running.model.greedy(output.prompt_token_ids, length)
            assert list(output.outputs[0].token_ids) == expected
        for output in failed:
            assert_failed(output)
        assert [len(output.outputs) for output in failed] == [1, 2, 2]
        assert 1 <= len(failed[0].outputs[0].token_ids) <= 3  # Drafts may go with the failure.


def test_embeddings_fail_alone(llama):
    prompts = [prompt(5), [4, OVERFLOWING_TOKEN], [OVERFLOWING_TOKEN], prompt(9), prompt(2)]
    with engine(failing.overflowing(llama), **failing.EMBED) as running:
        for batch in prompts, prompts[1:3], prompts[:1]:
            outputs = running.llm.embed([{"prompt_token_ids": each} for each in batch])
            for given, output in zip(batch, outputs, strict=True):
                if OVERFLOWING_TOKEN in given:
                    assert output.outputs.embedding == [] and "not finite" in output.error.message
                    continue
                state = llama.hf.model(torch.tensor([given]))[0][0, -1]
                expected = (state / state.norm()).tolist()
                assert output.outputs.embedding == pytest.approx(expected, abs=1e-4)
                assert output.error is None
        # The prompts are texts from here on, so the tokenizer has to give the overflowing token.
        overflows = running.llm.get_tokenizer().convert_ids_to_tokens(OVERFLOWING_TOKEN)
        good, bad = running.llm.score("the rain", ["in line", overflows])
        first, second = (
            each.outputs.embedding for each in running.llm.embed(["the rain", "in line"])
        )
        assert good.outputs.score == pytest.approx(
            float(torch.tensor(first) @ torch.tensor(second)), abs=1e-4
        )
        assert good.error is None
        for each in bad, *running.llm.score(overflows, ["in line", "stone"]):
            assert math.isnan(each.outputs.score) and "not finite" in each.error.message
        task = {} if sdk.IS_V0 else {"pooling_task": "embed"}
        (encoded,) = running.llm.encode(overflows, **task)
        assert not encoded.outputs.data.numel() and "not finite" in encoded.error.message


@pytest.mark.parametrize("seconds", ["", "600"])
def test_cpu_mode_limits_a_step_only_if_asked(llama, seconds):
    with engine(llama, env={"VLLM_NEURON_STEP_TIMEOUT": seconds}) as running:
        device = running.worker.model_runner.stepper.device
        assert isinstance(device, WatchedDevice) == bool(seconds)
        running.assert_greedy(*running.run(Request(prompt(5))))


def drain(core):
    """The causes and the answers, by request id, as vLLM's server would get them."""
    from vllm.worker.model_runner_base import InputProcessingError

    causes, answers = {}, {}
    for _ in range(50):
        try:
            answers |= {each.request_id: list(each.outputs[0].token_ids) for each in core.step()}
        except InputProcessingError as error:
            causes[error.request_id] = str(error.__cause__)
        if not core.has_unfinished_requests():
            return causes, answers
    raise TimeoutError("The engine stalled.")


@only_v0
def test_two_processors_raise_in_one_step(running):
    def broken(output, logits):
        raise KeyError

    core = running.llm.llm_engine
    for name in "ab":
        core.add_request(name, {"prompt_token_ids": prompt(4)}, params(logits_processors=[broken]))
    assert drain(core) == ({"a": "KeyError()", "b": "KeyError()"}, {})
    running.assert_greedy(*running.run(Request(prompt(5))))


@only_v0
def test_nothing_is_inferred_from_a_request_id(running):
    core, given = running.llm.llm_engine, {"prompt_token_ids": prompt(4)}
    core.add_request("job", given, params())
    core.add_request("job_parallel_sample_7", given, params(**IMPOSSIBLE))
    core.add_request("pair", given, params(n=2, temperature=1.0, **IMPOSSIBLE))
    with pytest.raises(ValueError, match="is in use"):
        core.add_request("pair_parallel_sample_1", given, params())
    causes, answers = drain(core)
    assert set(causes) == {"job_parallel_sample_7", "pair"}
    assert answers == {"job": running.model.greedy(prompt(4), 8)}


@only_v0
def test_the_engine_that_runs_inside_the_server(llama):
    """It serves under --disable-frontend-multiprocessing."""
    from vllm import AsyncEngineArgs, AsyncLLMEngine

    async def main():
        arguments = AsyncEngineArgs(model=llama.path, dtype="float32", max_model_len=64)
        server = AsyncLLMEngine.from_engine_args(arguments)

        async def ask(name, settings):
            outputs = server.generate({"prompt_token_ids": prompt(4)}, settings, name)
            return [list(each.outputs[0].token_ids) async for each in outputs][-1]

        asked = ask("a", params(**IMPOSSIBLE)), ask("b", params(**IMPOSSIBLE)), ask("c", params())
        try:
            return await asyncio.wait_for(asyncio.gather(*asked, return_exceptions=True), 120)
        finally:
            server.shutdown_background_loop()

    *errors, tokens = asyncio.run(main())
    assert all(NO_TOKEN_LEFT in str(each) for each in errors)
    assert tokens == llama.greedy(prompt(4), 8)
