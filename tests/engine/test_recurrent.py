"""A hybrid of recurrent and attention layers through the engine, under transformers 5."""

from contextlib import suppress

import pytest

from tests.support import engines, sdk
from tests.support.architectures import tiny
from tests.support.engines import Request, metric, params
from tests.support.models import prompt
from vllm_neuron.builds import key
from vllm_neuron.builds.failures import Failure
from vllm_neuron.device.spec import NO_SNAPSHOTS
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.settings import memory_budget, paging, prebuilt
from vllm_neuron.settings.fallbacks import FallbackChain, NoFallbackError
from vllm_neuron.settings.resolve import spec_of

pytestmark = pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
UNNAMED = {"VLLM_NEURON_FRAMEWORK": ""}


@pytest.mark.parametrize("where", ["cpu", "static"])
def test_chunks_preemption_and_a_lost_device(models, where, monkeypatch):
    sizes = {"max_model_len": 128, "num_gpu_blocks_override": 12, "max_num_batched_tokens": 24}
    model = tiny(models, "qwen3_next")
    with engines.engine(model, where, UNNAMED, **engines.PAGED, **sizes) as running:
        assert running.spec.snapshots
        assert running.spec.newer_transformers == (where == "static")
        device, calls = running.worker.model_runner.stepper.device, iter(range(10**6))
        submit = device.submit

        def lose_once(rows):
            if next(calls) == 20:
                raise RuntimeError("The device is lost.")
            return submit(rows)

        monkeypatch.setattr(device, "submit", lose_once)
        names = "neuron:device_restarts_total", "vllm:num_preemptions_total"
        before = list(map(metric, names))
        requests = running.run(
            *(Request(prompt(32) + prompt(5 + at, at), params(30), 2 * at) for at in range(4))
        )
        restarts, preemptions = (
            metric(each) - old for each, old in zip(names, before, strict=True)
        )
        assert restarts == 1 and preemptions
        running.assert_greedy(*requests)

        # Top-p keeps hundreds of tokens here, so the host samples some of them.
        wide = {"temperature": 1.5, "top_p": 0.6, "seed": 1}
        scored = Request(prompt(30), params(40, prompt_logprobs=0))
        sampled, _ = running.run(Request(prompt(9), params(40, **wide)), scored)
        running.assert_greedy(scored)
        assert (
            sum(row.start == 0 and row.tokens[0] == scored.prompt[0] for row in running.rows) == 1
        )
        (on_host,) = running.run(Request(prompt(9), params(40, logit_bias={5: 0.0}, **wide)))
        assert sampled.tokens == on_host.tokens


@pytest.mark.parametrize(
    ("where", "model_type"),
    [("cpu", "granitemoehybrid"), pytest.param("static", "qwen3_5_text", marks=pytest.mark.slow)],
)
def test_conversations_resume_from_snapshots_beside_drafts(models, where, model_type):
    ngram = {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_max": 2,
        "prompt_lookup_min": 1,
    }
    sizes = {"max_model_len": 768, "max_num_batched_tokens": 256, "speculative_config": ngram}
    model = tiny(models, model_type, max_position_embeddings=768)
    with engines.engine(model, where, UNNAMED, **sizes) as running:

        def turn(tokens, answer=4):
            """Returns the conversation, and how many of its tokens were cached."""
            (request,) = running.run(Request(tokens, params(answer, logprobs=0)))
            whole = tokens + request.tokens
            expected = model.logits(whole)[len(tokens) - 1 : -1].log_softmax(-1).max(-1)
            assert request.tokens == expected.indices.tolist()
            ours = [
                each[token].logprob
                for each, token in zip(request.completion.logprobs, request.tokens, strict=True)
            ]
            assert ours == pytest.approx(expected.values.tolist(), abs=1e-3)
            computed = sum(len(row.tokens) for row in running.rows if row.is_prefill)
            assert computed == len(tokens) - request.output.num_cached_tokens
            return whole, request.output.num_cached_tokens

        system = prompt(420)
        first, cached = turn(system + prompt(140, 1), 90)
        assert cached == 0 and any(
            len(row.tokens) > 1 and not row.is_prefill for row in running.rows
        )
        assert turn(first + prompt(20, 2))[1] >= len(first) - 100
        # A template drops the answer's thinking, and with it the prompt's last tokens.
        assert turn(first[:556] + prompt(30, 3))[1] == 544
        assert turn(system + prompt(40, 4))[1] == 256
        assert turn(system + prompt(50, 5))[1] == 416


def test_snapshots_beside_adapters_sleep_and_a_recurrent_draft_model(models):
    from vllm.lora.request import LoRARequest

    model = tiny(models, "qwen3_5_text")
    adapted = model.with_adapter("snapshots", 1, r=2, target_modules=["in_proj_qkv", "up_proj"])
    draft = {"model": model.perturbed("draft", 0.002).path, "num_speculative_tokens": 3}
    features = {"enable_lora": True, "enable_sleep_mode": True, "speculative_config": draft}
    with engines.engine(model, **features) as running:

        def cached(reference, **extra):
            (request,) = running.run(Request(prompt(200), params(10), extra=extra))
            running.assert_greedy(request, model=reference)
            return request.output.num_cached_tokens

        before = metric("vllm:spec_decode_num_accepted_tokens_total")
        adapter = {"lora_request": LoRARequest("a", 1, adapted.path)}
        assert [cached(model), cached(adapted, **adapter)] == [0, 0]
        assert [cached(model), cached(adapted, **adapter)] == [160, 160]
        assert metric("vllm:spec_decode_num_accepted_tokens_total") > before
        running.llm.sleep()
        running.llm.wake_up()
        assert [cached(model), cached(model)] == [0, 160]


def test_prefix_caching_that_was_asked_for_keeps_its_snapshots(models):
    model, sizes = tiny(models, "qwen3_5_text"), {"max_model_len": 64, "max_num_seqs": 4}
    sizes["num_gpu_blocks_override"] = 9
    built = spec_of(engines.configure(model, "static", **sizes))
    for flags in {}, {"enable_prefix_caching": True}:
        chain, spec = FallbackChain(built, sizes | flags), built
        with suppress(NoFallbackError):
            while spec.snapshots:
                spec = chain.step_down(spec, Failure("compile", "An unknown error."))[0]
        assert bool(spec.snapshots) == bool(flags)
    sizes["kv_cache_memory_bytes"] = Footprint.of(built.after(NO_SNAPSHOTS)).cache
    assert not spec_of(engines.configure(model, "static", **sizes)).snapshots
    with pytest.raises(ValueError, match="no snapshot of the recurrent layers fits"):
        engines.configure(model, "static", enable_prefix_caching=True, **sizes)


def test_snapshots_give_way_to_the_cache_unless_a_build_has_them(models):
    model, sizes = tiny(models, "qwen3_5_text"), {"max_model_len": 64, "max_num_seqs": 4}
    built = spec_of(engines.configure(model, "static", **sizes))
    without = Footprint.of(built.after(NO_SNAPSHOTS)).cache
    each = (Footprint.of(built).cache - without) // 16

    def snapshots(room, **stored):
        flags = sizes | stored | {"num_gpu_blocks_override": built.num_blocks}
        flags["kv_cache_memory_bytes"] = without + room * each
        spec = paging.laid_out(built, 32, flags)
        return paging.filled(spec, flags, memory_budget.for_flags(spec, flags)).snapshots

    assert [snapshots(room) for room in (0, 7, 99)] == [0, 3, 16]
    cache = prebuilt.BuiltCache.of(key.of_graphs(built.target, str).fields)
    assert snapshots(20, **{prebuilt.CACHE: cache}) == 16


def test_only_a_model_that_needs_transformers_5_gets_it(models, monkeypatch):
    for name, value in engines.variables("static").items():
        monkeypatch.setenv(name, value)
    dense = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "mamba_n_heads": 8}
    assert spec_of(
        engines.configure(models.get("granitemoehybrid", **dense), "static")
    ).newer_transformers
    for model_type, release in ("qwen3_moe", "4"), ("gpt_oss", "5"), ("ministral3", "5"):
        spec = spec_of(engines.configure(tiny(models, model_type), "static"))
        assert key.of_graphs(spec.target, str).fields["version.transformers"][0] == release
