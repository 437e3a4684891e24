"""The length and the batch that a model gets if no flag gives them."""

import json
from types import SimpleNamespace

import openai
import pytest

from tests.support import published, sdk
from tests.support.engines import configure
from tests.support.models import LLAMA_8B, prompt
from tests.support.server import serve
from vllm_neuron import _CLAIMED
from vllm_neuron.frameworks.memory.footprint import Footprint, most_instructions
from vllm_neuron.frameworks.memory.loaded_graphs import LOAD_LIMIT, MOST_INSTRUCTIONS
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.settings import framework, paging
from vllm_neuron.settings.resolve import CUT_KEY, spec_of

LONGEST = 131072
FEW_LAYERS = {"num_hidden_layers": 4}  # Sizing is then quicker.
needs_v1 = pytest.mark.skipif(sdk.IS_V0, reason="its default is a slot cache")


@pytest.fixture
def resolved(tmp_path, monkeypatch):
    """Gives the Spec of a Llama 3.1 8B with some changes, and why its length was cut."""

    def resolve(changes=FEW_LAYERS, names=(STATIC,), env=None, tp=8, **flags):
        config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **LLAMA_8B}
        config |= {"max_position_embeddings": LONGEST, "torch_dtype": "bfloat16"} | changes
        (tmp_path / "config.json").write_text(json.dumps(config))
        monkeypatch.setattr(framework, "candidates", lambda _: list(names))
        env = {"VLLM_NEURON_CPU_MODE": "0", _CLAIMED: "1"} | (env or {})
        model = SimpleNamespace(path=str(tmp_path))
        flags |= {"tensor_parallel_size": tp, "skip_tokenizer_init": True}
        made = configure(model, "cpu", env, **flags)
        spec, scheduler = spec_of(made), made.scheduler_config
        assert (made.model_config.max_model_len, scheduler.max_num_seqs) == sizes(spec)
        return spec, made.additional_config.get(CUT_KEY)

    return resolve


def sizes(spec):
    return spec.max_len, spec.slots


@needs_v1
def test_a_model_that_fits_gets_its_own_length_and_a_batch_by_memory(resolved):
    spec, cut = resolved({}, [NXDI, STATIC])
    assert (*sizes(spec), cut, spec.framework) == (LONGEST, 32, None, STATIC)
    assert spec.num_blocks * spec.block_size > LONGEST + 31 * 4096
    assert sizes(resolved(max_model_len=-1)[0]) == (LONGEST, 32)


@needs_v1
def test_memory_cuts_the_length_and_leaves_the_usual_batch(resolved):
    spec, cut = resolved({}, tp=2)
    assert 32768 < spec.max_len < 65536 and spec.slots == 8 and not spec.few_buckets
    assert f"takes {LONGEST} tokens, and this server {spec.max_len}" in cut
    assert "would not fit in memory. --max-model-len" in cut
    assert Footprint.of(spec).with_graphs < LOAD_LIMIT and paging.sequences_held(spec) > 1


@needs_v1
def test_the_compilers_limit_cuts_the_length_on_the_framework_that_was_named(resolved):
    spec, cut = resolved({}, [NXDI])
    assert 4096 < spec.max_len < 32768 and "compiler's limit" in cut
    assert MOST_INSTRUCTIONS / 2 < most_instructions(spec) <= MOST_INSTRUCTIONS


@pytest.mark.skipif(sdk.IS_V0, reason="it has no --kv-cache-memory-bytes")
def test_a_slot_cache_keeps_its_slots(resolved):
    room = 8 * 21000 * 4 * 2 * 128 * 2  # For 8 sequences, in 4 layers with one head on a core.
    flags = {"enable_prefix_caching": False, "kv_cache_memory_bytes": room}
    spec, cut = resolved(enable_chunked_prefill=False, **flags)
    assert sizes(spec) == (20480, 8) and "memory" in cut


@needs_v1
def test_without_prefix_caching_pages_replace_only_slots_that_do_not_fit(resolved):
    flags = {"enable_prefix_caching": False, "kv_cache_memory_bytes": 2**29, "max_num_seqs": 8}
    assert not resolved(max_model_len=8192, **flags)[0].paging
    assert resolved(max_model_len=65536, **flags)[0].paging
    assert sizes(resolved(**flags)[0]) == (LONGEST, 8)


@needs_v1
@pytest.mark.parametrize(
    ("flags", "expected", "cause"),
    [
        ({"max_model_len": 2048}, (2048, 32), None),
        ({"max_num_seqs": 3}, (LONGEST, 3), None),
        ({"max_num_batched_tokens": 20}, (LONGEST, 16), None),
        ({"max_num_batched_tokens": 4}, (LONGEST, 4), None),
        ({"num_gpu_blocks_override": 100}, (3072, 8), "your other settings"),
        ({"num_gpu_blocks_override": 500}, (8192, 8), "memory"),
        (
            {"enable_chunked_prefill": False, "max_num_batched_tokens": 9000},
            (8192, 32),
            "--max-num-batched-tokens",
        ),
        (
            {"env": {"VLLM_NEURON_OVERRIDES": '{"compilation_worker_count": 1}'}},
            (LONGEST, 32),
            None,
        ),
        ({"env": {"NEURON_TOKEN_GEN_BUCKETS": "512,1024"}}, (4096, 8), "your buckets"),
    ],
)
def test_defaults_give_way_to_flags(resolved, flags, expected, cause):
    spec, cut = resolved(**flags)
    assert sizes(spec) == expected and (cause in cut if cause else not cut)


@needs_v1
def test_a_library_keeps_room_for_its_slot_cache(resolved):
    room = 16 * 9000 * 4 * 2 * 128 * 2
    spec, cut = resolved(names=[NXDI], max_num_seqs=16, kv_cache_memory_bytes=room)
    assert spec.paging and spec.max_len == 8192 and "no room to fall back" in cut
    assert resolved(names=[NXDI], max_num_batched_tokens=4096)[0].max_len == 4096


def test_the_length_gives_way_to_a_framework_that_cannot_run_it(resolved):
    window = FEW_LAYERS | {"model_type": "mistral", "sliding_window": 1024}
    window["architectures"] = ["MistralForCausalLM"]
    assert resolved(window, ["transformers-neuronx"])[0].max_len == 1024


def test_longrope_keeps_its_short_factors(resolved):
    phi = published.CHECKPOINTS["microsoft/Phi-4-mini-instruct"] | FEW_LAYERS
    rope = {"type": "longrope", "short_factor": [1.0] * 64, "long_factor": [4.0] * 64}
    phi |= {"rope_scaling": rope, "original_max_position_embeddings": 8192}
    phi |= {"architectures": ["Phi3ForCausalLM"], "max_position_embeddings": LONGEST}
    assert resolved(phi | {"head_dim": 128}, enable_prefix_caching=True)[0].max_len == 8192


def test_a_model_that_does_not_fit_is_told_the_degree(resolved):
    with pytest.raises(ValueError, match="It fits with --tensor-parallel-size 2, as on inf2"):
        resolved({}, tp=1)


@pytest.mark.slow
def test_a_refused_prompt_learns_of_the_cut(llama, tmp_path):
    flags = "--served-model-name", "m", "--num-gpu-blocks-override", "13", "--enable-prefix-caching"
    with serve(llama.path, "cpu", tmp_path, *flags) as server:
        for tokens, count in (prompt(400), 1), (prompt(9), 500):
            with pytest.raises(openai.BadRequestError, match=r"takes 1024 .*--max-model-len"):
                server.client.completions.create(model="m", prompt=tokens, max_tokens=count)
        assert server.complete(prompt(300), 3) and "this server 384, because" in server.log
