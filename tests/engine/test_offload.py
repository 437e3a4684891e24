"""Blocks that the device has evicted come back from host memory, and are not computed again.

Computing them again would give the same answer, so the tests count the computed tokens.
"""

import itertools
import shutil
from unittest import mock

import pytest
import torch
from vllm.lora.request import LoRARequest

from tests.device.test_attention_backends import GEMMA, fill
from tests.engine.test_cache_groups import at_call, computed, crash, preemptions
from tests.support import sdk
from tests.support.architectures import tiny
from tests.support.engines import Request, configure, engine, metric, params
from tests.support.features import NGRAM
from tests.support.models import prompt
from tests.support.pictures import drawn, with_processor
from tests.support.server import serve
from vllm_neuron.compat import versions
from vllm_neuron.errors import StartError
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.machine import hardware
from vllm_neuron.settings import offload
from vllm_neuron.settings.resolve import spec_of

pytestmark = pytest.mark.skipif(
    versions.RELEASE[:2] not in ((0, 16), (0, 35)), reason="This release refuses the flag"
)
IS_OLDER = versions.RELEASE < (0, 17)
BLOCK = 8
SIZES = {"max_model_len": 128, "block_size": BLOCK, "max_num_batched_tokens": 32}
OFFLOAD = SIZES | {"kv_offloading_size": 0.02, "num_gpu_blocks_override": 20}
WINDOWS = OFFLOAD | ({} if IS_OLDER else {"num_gpu_blocks_override": 60})
_seeds = itertools.count(1000)


@pytest.fixture(scope="module")
def gemma(models):
    return models.get("gemma2", **GEMMA, sliding_window=12)


# The connector of 0.16 takes one cache group, so there windows add little to the first case.
@pytest.fixture(
    scope="module", params=["full", pytest.param("windows", marks=[pytest.mark.slow] * IS_OLDER)]
)
def running(request, llama, gemma):
    model, arguments = (llama, OFFLOAD) if request.param == "full" else (gemma, WINDOWS)
    with engine(model, **arguments) as started:
        assert started.spec.frees_blocks == (model is gemma and not IS_OLDER)
        assert started.llm.llm_engine.vllm_config.scheduler_config.async_scheduling
        yield started


def device_of(running):
    return running.worker.model_runner.stepper.device


def answer(running, tokens, count=1, model=None, **extra):
    """Returns the request, after checking its answer."""
    (request,) = running.run(Request(tokens, params(count), extra=extra))
    running.assert_greedy(request, model=model)
    return request


def evict(running):
    """Runs prompts that take every block of the device."""
    for _ in range(2):
        running.run(Request(prompt(120, next(_seeds)), params(1)))


def reused(running, tokens, **options):
    """Returns how many tokens of a prompt were not computed."""
    request = answer(running, tokens, **options)
    assert request.output.num_cached_tokens == len(tokens) - computed(running)
    return request.output.num_cached_tokens


def test_evicted_conversations_come_back_with_their_answers(running):
    firsts = [Request(prompt(37 + 9 * seed, seed), params(14)) for seed in range(2)]
    running.run(*firsts)
    evict(running)
    turns = [Request(each.prompt + each.tokens + prompt(5, 9), params(4)) for each in firsts]
    running.assert_greedy(*running.run(*turns))
    assert [each.output.num_cached_tokens for each in turns] == [48, 56]
    assert computed(running) == (56 - 48 + 3) + (65 - 56 + 3)


def test_a_prompt_that_the_host_has_in_full(running):
    answer(running, tokens := prompt(48, 10))
    evict(running)
    assert reused(running, tokens) == (40 if IS_OLDER else 47)


def test_the_metrics_tell_the_host_from_the_device(running):
    def counts():
        moved = "vllm:kv_offload_total_bytes_total", {"transfer_type": "CPU_to_GPU"}
        name, labels = moved if IS_OLDER else ("vllm:kv_offload_load_bytes_total", {})
        return torch.tensor([
            metric("vllm:prefix_cache_hits_total"),
            metric("vllm:external_prefix_cache_hits_total"),
            metric("neuron:positions_total", kind="real"),
            metric(name, **labels),
        ])  # fmt: skip

    answer(running, tokens := prompt(60, 11))
    evict(running)
    answer(running, tokens[:17])
    before = counts()
    assert reused(running, tokens) == 56
    *tokens, loaded = (counts() - before).tolist()
    assert tokens == [16, 40, 4]
    blocks = loaded / (device_of(running).capabilities.cache_bytes / (running.spec.num_blocks + 1))
    assert blocks == (5 + 3 * 3 if running.spec.frees_blocks else 5)


def test_a_preempted_request_is_copied_back(running):
    requests = [Request(prompt(20 + seed, 20 + seed), params(24)) for seed in range(4)]
    with preemptions(running) as preempted:
        running.assert_greedy(*running.run(*requests))
    least = sum(len(each.prompt) + 23 for each in requests)
    assert preempted.called and computed(running) <= least + 2 * BLOCK * preempted.call_count


def test_conversations_that_fill_the_device_come_back_together(running):
    prompts = [prompt(75 + seed, 30 + seed) for seed in range(4)]
    running.run(*(Request(each, params(1)) for each in prompts))
    evict(running)
    requests = [Request(each + prompt(30, 35), params(3)) for each in prompts]
    running.assert_greedy(*running.run(*requests))
    assert [each.output.num_cached_tokens for each in requests] == [72] * 4


def test_saves_leave_most_steps_their_overlap(running):
    device = device_of(running)
    with mock.patch.object(device, "copy_blocks", wraps=device.copy_blocks) as copies:
        running.run(*(Request(prompt(9 + seed, 40 + seed), params(50)) for seed in range(2)))
    assert copies.call_count <= 3


def test_the_host_outlasts_a_crash_and_gets_what_the_crash_lost(running):
    answer(running, kept := prompt(50, 50))
    evict(running)
    (lost,) = running.run(Request(prompt(90, 51), params(1), aborts=2))  # No result checks it.
    with at_call(running, 0, crash):
        answer(running, prompt(9, 52))
    assert reused(running, kept) == 48
    answer(running, lost.prompt)
    evict(running)
    assert reused(running, lost.prompt) == 88


def test_a_crash_during_a_copy_fails_no_request(running):
    answer(running, tokens := prompt(50, 60))
    evict(running)
    with mock.patch.object(device_of(running), "copy_blocks", side_effect=RuntimeError) as copies:
        answer(running, tokens, 3)
    assert copies.called and computed(running) >= 52
    evict(running)
    assert reused(running, tokens) == 48


def test_a_nan_does_not_reach_the_host(running):
    def spoil():
        fill(device_of(running), running.rows[-1].blocks[3], torch.nan)

    with at_call(running, 1, spoil):
        answer(running, tokens := prompt(70, 70))
    for _ in range(2):  # The first turn may find that the host has lost it, and put it back.
        evict(running)
        count = reused(running, tokens)
    assert count == 64


def test_resetting_the_prefix_cache(running):
    core = running.llm.llm_engine
    answer(running, tokens := prompt(50, 80))
    assert running.llm.reset_prefix_cache()
    assert reused(running, tokens) == 48
    assert running.llm.reset_prefix_cache(reset_connector=True)
    assert reused(running, tokens) == 0
    core.add_request("reset", {"prompt_token_ids": tokens}, params(20))
    outputs = [each for _ in range(9) for each in core.step()]
    assert running.llm.reset_prefix_cache(reset_running_requests=True)
    running.calls.clear()
    while core.has_unfinished_requests():
        outputs += core.step()
    assert list(outputs[-1].outputs[0].token_ids) == running.model.greedy(tokens, 20)
    assert computed(running) <= 20 + BLOCK


def test_a_sleep_forgets_the_host_since_the_weights_may_change(running):
    """It comes last, since the engine then has another device, whose calls are not recorded."""
    answer(running, tokens := prompt(50, 90))
    evict(running)
    running.llm.sleep()
    running.llm.wake_up()
    assert answer(running, tokens).output.num_cached_tokens == 0
    evict(running)
    assert answer(running, tokens).output.num_cached_tokens == 48


@pytest.mark.slow
def test_drafts_and_a_replaced_adapter(llama, adapters, tmp_path):
    lora = {"enable_lora": True, "max_lora_rank": 8}
    folder, tokens = tmp_path / "adapter", prompt(7, 100) * 7
    using = {"lora_request": LoRARequest("adapter", 1, str(folder))}
    with engine(llama, **OFFLOAD, **lora, speculative_config=NGRAM) as running:
        answer(running, tokens)
        for adapter in adapters[:2]:
            shutil.copytree(adapter.path, folder, dirs_exist_ok=True)
            first = answer(running, tokens, 30, adapter, **using)
            assert first.output.num_cached_tokens == 0
            assert any(len(row.tokens) > 1 and not row.is_prefill for row in running.rows)
            evict(running)
            assert reused(running, tokens + first.tokens, model=adapter, **using) == 72
            evict(running)
        assert reused(running, tokens) == 48


@pytest.mark.slow
def test_images_with_one_uuid(models):
    model, placeholder = with_processor(models, "qwen2_5_vl")

    def ask(picture):
        given = {"prompt": placeholder + " the tin hen sat in the rain" * 2}
        given |= {"multi_modal_data": {"image": picture}, "multi_modal_uuids": {"image": "same"}}
        running.calls.clear()
        (output,) = running.llm.generate(given, params(1, logprobs=0), use_tqdm=False)
        assert computed(running) == len(output.prompt_token_ids) - output.num_cached_tokens
        assert running.llm.reset_prefix_cache() and running.llm.reset_mm_cache() is None
        return computed(running), output.outputs[0].cumulative_logprob

    pictures = drawn("circle", "red", (40, 24)), drawn("square", "blue", (40, 24))
    with engine(model, **OFFLOAD, limit_mm_per_prompt={"image": 1}) as running:
        firsts, seconds = ([ask(each) for each in pictures] for _ in range(2))
    assert firsts[0][0] == firsts[1][0] > 2 * BLOCK and abs(firsts[0][1] - firsts[1][1]) > 1e-3
    for (_, expected), (count, logprob) in zip(firsts, seconds, strict=True):
        assert count <= BLOCK and logprob == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("has_windows", [False, True])
def test_compiled_graphs_on_two_cores_and_a_killed_child(llama, gemma, has_windows):
    """Prompts that share steps have the ends of their chunks held back, after vLLM saved them."""
    model, sizes = (gemma, WINDOWS) if has_windows else (llama, OFFLOAD)
    env = {"VLLM_NEURON_PYTHON": sdk.child_python()}
    with engine(model, "static", env, **sizes, tensor_parallel_size=2) as running:
        assert running.spec.framework == STATIC and device_of(running).is_remote
        firsts = [Request(prompt(length, length), params(12)) for length in (11, 70)]
        running.assert_greedy(*running.run(*firsts))
        evict(running)
        device_of(running)._child._process.kill()
        restarts = metric("neuron:device_restarts_total")
        answer(running, prompt(5, 110))
        assert metric("neuron:device_restarts_total") == restarts + 1
        assert [reused(running, each.prompt + each.tokens) for each in firsts] == [16, 80]


@pytest.mark.slow
def test_a_server_publishes_our_metrics_and_the_connectors(llama, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OFFLOAD.items()]
    with serve(llama.path, "cpu", tmp_path, "--served-model-name=m", *flags) as server:
        for tokens in prompt(50), prompt(120, 1), prompt(120, 2), prompt(50):
            assert server.complete(tokens, 2) == llama.greedy(tokens, 2)
        names = "vllm:kv_offload_total_bytes_total", "vllm:kv_offload_store_bytes_total"
        assert server.metric(names[not IS_OLDER]) > 0
        assert server.metric("vllm:external_prefix_cache_hits_total") == 48
        assert server.metric("neuron:positions_total", kind="real") == 340 + 4 - 48


@pytest.mark.slow
def test_the_check_at_start_finds_a_runtime_that_ignores_offsets(llama):
    with (
        pytest.raises(StartError, match=r"copied to the host and back.*--kv-offloading-size"),
        engine(llama, "static", {"SDK_ON_CPU_WRONG": "offset"}, **OFFLOAD),
    ):
        pass


def test_the_flag_chooses_static_graphs(llama):
    sdk.require_model_builder(in_process=False)
    unnamed = {"VLLM_NEURON_FRAMEWORK": ""}
    assert spec_of(configure(llama, "neuron", unnamed, kv_offloading_size=0)).framework == NXDI
    assert spec_of(configure(llama, "neuron", unnamed, kv_offloading_size=0.1)).framework == STATIC
    with pytest.raises(ValueError, match=f"remove --kv-offloading-size.*={STATIC}"):
        configure(llama, "neuron", kv_offloading_size=0.1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"kv_offloading_size": -1}, "positive number"),
        ({"kv_offloading_size": 1e-7}, "too small.*Raise it to 0.001"),
        ({"kv_offloading_size": 7}, "has 8.0 GiB of memory.*Lower it to 6.3"),
        ({"kv_offloading_size": 4, "data_parallel_size": 2}, "its 2 replicas. Lower it to 3.1"),
        ({"enable_prefix_caching": False}, "prefix cache, which is off"),
        ({"pipeline_parallel_size": 2}, "does not work with --pipeline-parallel-size"),
        ({"runner": "pooling"}, "a model that generates text"),
        ({"kv_offloading_backend": "lmcache"}, "vLLM's own connector"),
    ],
)
def test_refusals(llama, arguments, words, monkeypatch, tmp_path):
    (limit := tmp_path / "memory.max").write_text(str(8 << 30))
    monkeypatch.setattr(hardware, "MEMORY_LIMITS", (limit,))
    with pytest.raises(ValueError, match=words):
        configure(llama, **{"kv_offloading_size": 0.1} | arguments)


@pytest.mark.skipif(IS_OLDER, reason="needs transformers 5")
def test_a_recurrent_model_is_refused(models):
    with pytest.raises(ValueError, match="recurrent states"):
        configure(tiny(models, "qwen3_next"), **OFFLOAD)


def test_another_release_is_refused(llama, monkeypatch):
    config = configure(llama, **OFFLOAD)
    monkeypatch.setattr(versions, "RELEASE", (0, 24, 0))
    with pytest.raises(ValueError, match=r"needs vLLM 0\.16 or 0\.35"):
        offload.read(spec_of(config), config)
