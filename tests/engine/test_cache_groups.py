"""Layers with a window keep only their window, and answers stay those of Hugging Face."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from tests.device.test_attention_backends import GEMMA, fill
from tests.device.test_layer_kinds import tiny
from tests.engine.test_shared_names import part_of_stream, streams_input
from tests.support import sdk
from tests.support.devices import conforms
from tests.support.engines import Request, configure, engine, params
from tests.support.features import NGRAM
from tests.support.models import prompt
from vllm_neuron.builds.compiling import CompileError
from vllm_neuron.builds.loader import BuildLoader
from vllm_neuron.core.sleep import is_asleep
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.model.locality import Locality
from vllm_neuron.settings import paging
from vllm_neuron.settings.resolve import spec_of

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="0.9.2 has no cache groups")
WINDOW, BLOCK = 12, 8
SIZES = {"max_model_len": 128, "block_size": BLOCK, "max_num_batched_tokens": 16}
FEW = SIZES | {"num_gpu_blocks_override": 56}  # Two conversations of 90 tokens fit, and not three.


@pytest.fixture(scope="module")
def gemma(models):
    return models.get("gemma2", **GEMMA, sliding_window=WINDOW)


def scheduler_of(running):
    return running.llm.llm_engine.engine_core.engine_core.scheduler


@contextmanager
def spoiling(model, **arguments):
    """An engine in which a block fills with large values once it holds nothing that is cached."""
    with engine(model, **arguments) as running:
        pool = scheduler_of(running).kv_cache_manager.block_pool
        take, free = pool.get_new_blocks, pool.free_blocks

        def spoil(blocks):
            stepper = running.worker.model_runner.stepper
            for block in () if is_asleep(stepper) else blocks:
                fill(stepper.device, block.block_id, 1e4)
            return blocks

        def free_and_spoil(blocks, **options):
            free(blocks := list(blocks), **options)
            spoil([each for each in blocks if not each.ref_cnt and each.block_hash is None])

        pool.get_new_blocks, pool.free_blocks = lambda count: spoil(take(count)), free_and_spoil
        yield running


@pytest.fixture(scope="module")
def running(gemma):
    with spoiling(gemma, **FEW) as started:
        yield started


def computed(running):
    return sum(len(row.tokens) for row in running.rows)


@contextmanager
def preemptions(running):
    scheduler = scheduler_of(running)
    with mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as spy:
        yield spy


def at_call(running, number, action):
    """Patches the device, so that ``action`` comes before one of its next calls."""
    device = running.worker.model_runner.stepper.device
    submit, calls = device.submit, iter(range(10**6))

    def patched(rows):
        if next(calls) == number:
            action()
        return submit(rows)

    return mock.patch.object(device, "submit", patched)


def crash():
    raise RuntimeError("The runtime has failed.")


def test_the_groups_and_what_turns_them_off(gemma, llama):
    def groups(model, **arguments):
        return spec_of(configure(model, **SIZES | arguments)).cache_groups

    assert groups(gemma) == (Locality(), *[Locality(window=WINDOW)] * 3)
    assert groups(gemma, disable_hybrid_kv_cache_manager=True) == (Locality(),)
    assert groups(gemma, max_model_len=WINDOW + 4) == groups(llama) == (Locality(),)


def test_long_conversations_are_preempted_and_stay_right(running):
    requests = [Request(prompt(27 + seed, seed), params(64)) for seed in range(3)]
    with preemptions(running) as preempted:
        running.assert_greedy(*running.run(*requests))
    assert preempted.called


def test_more_conversations_fit_than_in_one_group(running, gemma):
    one_group = SIZES | {"num_gpu_blocks_override": 17, "disable_hybrid_kv_cache_manager": True}
    least = spec_of(configure(gemma, **one_group))  # It holds one sequence of 128 tokens.
    assert Footprint.of(running.spec).cache < Footprint.of(least).cache
    requests = [Request(prompt(60, seed), params(20)) for seed in (5, 6)]
    with preemptions(running) as preempted:
        running.assert_greedy(*running.run(*requests))
    assert not preempted.called and requests[1].steps[0] < requests[0].finished_at - 10


def test_the_second_request_with_a_prefix_gets_its_hit(running):
    shared = prompt(50, 7)
    for turn in range(2):
        (request,) = running.run(Request(shared + prompt(20, 8 + turn), params(1)))
        running.assert_greedy(request)
    assert (request.output.num_cached_tokens, computed(running)) == (48, 22)


def test_prompt_logprobs(running):
    tokens = prompt(70, 10)
    scored = Request(tokens, params(2, prompt_logprobs=0))
    with at_call(running, 5, crash):
        running.assert_greedy(*running.run(Request(prompt(9, 11), params(20)), scored))
    expected = torch.as_tensor(running.model.logits(tokens)).log_softmax(-1)[range(69), tokens[1:]]
    pairs = zip(scored.output.prompt_logprobs[1:], tokens[1:], strict=True)
    assert [each[token].logprob for each, token in pairs] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("call", [3, 12])
def test_a_crash_fails_no_request_and_leaves_no_bad_hit(running, call):
    earlier = prompt(41, 12 + call)
    running.run(Request(earlier, params(1)))
    requests = [Request(prompt(45, seed + call), params(14)) for seed in (30, 31)]
    with at_call(running, call, crash), preemptions(running) as preempted:
        running.assert_greedy(*running.run(*requests))
        assert 1 <= preempted.call_count <= 2
        preempted.reset_mock()
        for hit in 0, 40:  # The cache has forgotten the lost prefix, and takes it in again.
            (request,) = running.run(Request(earlier, params(1)))
            running.assert_greedy(request)
            assert (request.output.num_cached_tokens, computed(running)) == (hit, 41 - hit)
        assert not preempted.called


def test_a_nan_in_the_newest_block_needs_no_preemption(running):
    def spoil():
        block = running.rows[-1].other_blocks[0][-1]
        fill(running.worker.model_runner.stepper.device, block, torch.nan)

    with at_call(running, 6, spoil), preemptions(running) as preempted:
        running.assert_greedy(*running.run(Request(prompt(50, 50), params(12))))
    assert not preempted.called and 61 < computed(running) < 61 + 2 * BLOCK


def test_the_health_probe_disturbs_nothing(running):
    core, tokens = running.llm.llm_engine, {}
    prompts = {f"probed-{seed}": prompt(30, seed) for seed in range(60, 64)}
    for name, each in prompts.items():
        core.add_request(name, {"prompt_token_ids": each}, params(12))
    while core.has_unfinished_requests():
        tokens |= {each.request_id: list(each.outputs[0].token_ids) for each in core.step()}
        assert running.worker.probe_forward() is None
    assert tokens == {name: running.model.greedy(each, 12) for name, each in prompts.items()}


@streams_input
def test_a_streamed_prompt_goes_on_where_it_was(running):
    client, tokens = running.llm.llm_engine.engine_core, []
    with preemptions(running) as preempted:
        for seed, length in enumerate((45, 5, 30), 70):
            part = {"prompt_token_ids": prompt(length, seed)}
            client.add_request(part_of_stream(running, part, params(4)))
            outputs = [each for _ in range(12) for each in client.get_output().outputs]
            answer = [token for each in outputs for token in each.new_token_ids]
            tokens += prompt(length, seed)
            assert answer == running.model.greedy(tokens, 4)
            tokens += answer[:-1]  # vLLM drops the last token of each part's answer.
    client.abort_requests(["stream"])
    assert not preempted.called


def test_a_request_goes_on_through_a_sleep(running):
    """It comes last, since the engine then has another device, whose calls are not recorded."""
    core, outputs = running.llm.llm_engine, []
    core.add_request("sleeper", {"prompt_token_ids": prompt(40, 80)}, params(12))
    with preemptions(running) as preempted:
        for step in range(40):
            outputs += core.step() if core.has_unfinished_requests() else []
            if step == 7:
                running.worker.sleep()
    assert list(outputs[-1].outputs[0].token_ids) == running.model.greedy(prompt(40, 80), 12)
    assert preempted.call_count == 1


def test_drafts_without_a_prefix_cache(gemma):
    flags = {"enable_prefix_caching": False, "enable_chunked_prefill": True}
    with spoiling(gemma, **FEW, **flags, speculative_config=NGRAM) as running:
        requests = [Request(prompt(5, seed) * 8, params(45)) for seed in range(3)]
        with at_call(running, 20, crash):
            running.assert_greedy(*running.run(*requests))
        assert sum(len(row.tokens) > 1 and not row.is_prefill for row in running.rows) > 10


@pytest.mark.parametrize(
    ("model_type", "block"),
    [("mistral", 6), pytest.param("llama4_text", 4, marks=pytest.mark.slow)],
)
def test_other_kinds_of_group_in_the_smallest_cache(models, model_type, block):
    """One model has only windows, and blocks that are no power of two. The other has chunks."""
    is_mistral = model_type == "mistral"
    model = models.get(model_type, sliding_window=10) if is_mistral else tiny(models, model_type)
    sizes = SIZES | {"block_size": block}
    fewest = paging.blocks_for(1, spec_of(configure(model, **sizes)), sizes)
    with spoiling(model, **sizes, num_gpu_blocks_override=fewest) as running:
        assert running.spec.frees_blocks and running.spec.num_blocks == fewest
        requests = [Request(prompt(length, length), params(28)) for length in (100, 30)]
        with at_call(running, 9, crash):
            running.assert_greedy(*running.run(*requests))


@pytest.mark.parametrize(
    ("blocks", "length"), [(41, 128), pytest.param(230, 400, marks=pytest.mark.slow)]
)
def test_the_conformance_cases_with_few_blocks(gemma, blocks, length):
    sizes = SIZES | {"num_gpu_blocks_override": blocks, "max_model_len": length}
    spec = spec_of(configure(gemma, **sizes, max_num_seqs=3))
    assert spec.frees_blocks
    conforms(spec, gemma)


@pytest.mark.slow
def test_compiled_graphs_and_a_killed_child(gemma):
    with engine(gemma, "static", **FEW) as running:
        assert running.spec.frees_blocks
        device = running.worker.model_runner.stepper.device
        kill = (lambda: device._child._process.kill()) if device.is_remote else crash
        requests = [Request(prompt(40 + 9 * seed, seed), params(30)) for seed in range(3)]
        with at_call(running, 15, kill):
            running.assert_greedy(*running.run(*requests))


@pytest.mark.slow
def test_vllm_follows_a_fallback_to_one_group(gemma, tmp_path):
    def fail_with_groups(loader, spec):
        if spec.frees_blocks:
            raise CompileError("The compiler failed.")
        return prepare(loader, spec)

    prepare, env = BuildLoader.prepare, {"VLLM_CACHE_ROOT": sdk.fresh_cache(tmp_path)}
    assert spec_of(configure(gemma, "static", **SIZES)).frees_blocks
    with (
        mock.patch.object(BuildLoader, "prepare", fail_with_groups),
        engine(gemma, "static", env, **SIZES) as running,
    ):
        assert running.spec.paging and not running.spec.frees_blocks
        running.assert_greedy(*running.run(Request(prompt(100), params(9)), Request(prompt(9))))
