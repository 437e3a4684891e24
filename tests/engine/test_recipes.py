"""The launch lines of AWS's plugin and of AWS's guides, scaled down to a tiny model."""

import json
import os
import shlex
from typing import NamedTuple
from unittest import mock

import pytest

from tests.support import sdk
from tests.support.devices import conforms, make_spec
from tests.support.engines import Request, configure, engine, only_on, params, variables
from tests.support.models import eagle_pair, prompt
from vllm_neuron.cli.compile import engine_arguments
from vllm_neuron.device.spec import PLAIN_GRAPHS
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.settings.resolve import spec_of

SIZES = "--tensor-parallel-size 2 --max-model-len 256 --max-num-seqs 4"
PREFIXES = "--enable-prefix-caching --block-size 32"
NO_PREFIXES = "--no-enable-prefix-caching"
CHUNKS = "--enable-chunked-prefill --block-size 32 --max-num-batched-tokens 128"
EAGLE = """--speculative-config '{"model": "DRAFT", "method": "eagle", "max_model_len": 256, \
"num_speculative_tokens": 5}'"""
QUICK_START = {"skip_warmup": True, "save_sharded_checkpoint": True}
BLOCKS = {"is_prefix_caching": True, "is_block_kv_layout": True, "pa_block_size": 32}
CHUNKING = {"max_num_seqs": 4, "kernel_q_tile_size": 128, "kernel_kv_tile_size": 4096}
CHUNKED = {"is_block_kv_layout": True, "chunked_prefill_config": CHUNKING}
UNBUCKETED = {"enable_bucketing": False}


class Line(NamedTuple):
    """The flags after SIZES, the overrides, and what they must resolve to."""

    flags: str
    overrides: dict
    blocks: int | None = None  # None means a slot cache.
    caches_prefixes: bool = False
    slots: int = 4


LINES = {
    "continuous batching": Line(f"{NO_PREFIXES} --no-enable-chunked-prefill", QUICK_START),
    "own buckets": Line(
        NO_PREFIXES,
        {"context_encoding_buckets": [128, 256], "token_generation_buckets": [128, 256]},
    ),
    "no bucketing": Line("--block-size 32 --swap-space 0", UNBUCKETED),
    "host sampling": Line(NO_PREFIXES, {"on_device_sampling_config": None}),
    "the guide's top-k limit": Line(
        NO_PREFIXES, {"on_device_sampling_config": {"do_sample": True, "global_top_k": 64}}
    ),
    "sequence parallelism": Line(NO_PREFIXES, {"sequence_parallel_enabled": True}),
    "sizes given twice": Line(
        NO_PREFIXES, {"tp_degree": 2, "batch_size": 4, "seq_len": 256, "max_context_length": 256}
    ),
    "one sequence": Line(
        f"{NO_PREFIXES} --max-num-seqs 1", {"is_continuous_batching": False}, slots=1
    ),
    "blocks counted for a slot cache": Line(
        f"{NO_PREFIXES} --block-size 32 --num-gpu-blocks-override 32", {}
    ),
    "prefix caching": Line(
        f"{PREFIXES} --num-gpu-blocks-override 64",
        BLOCKS | QUICK_START | {"pa_num_blocks": 64, "async_mode": False},
        64,
        True,
    ),
    "prefix caching by overrides alone": Line("", BLOCKS | {"pa_num_blocks": 64}, 64, True),
    "prefix caching for one sequence": Line(
        f"{PREFIXES} --max-num-seqs 1 --num-gpu-blocks-override 8", {}, 9, True, slots=1
    ),
    "prefix caching without bucketing": Line(
        f"{PREFIXES} --num-gpu-blocks-override 64", UNBUCKETED | QUICK_START, 64, True
    ),
    "chunked prefill": Line(
        f"{CHUNKS} {NO_PREFIXES} --num-gpu-blocks-override 32",
        CHUNKED | QUICK_START | {"sequence_parallel_enabled": True},
        32,
    ),
    "chunked prefill in one row": Line(
        f"{NO_PREFIXES} --block-size 32 --max-num-seqs 2",
        CHUNKED | {"batch_size": 1, "is_continuous_batching": False, "max_context_length": 128},
        33,
    ),
    "8-bit weights": Line(
        NO_PREFIXES,
        {"quantized": True, "quantization_dtype": "int8", "modules_to_not_convert": ["lm_head"]}
        | {"quantization_type": "per_channel_symmetric", "quantized_checkpoints_path": "weights"},
    ),
    "LoRA": Line(
        f"{NO_PREFIXES} --enable-lora --max-loras 4 --max-cpu-loras 0 --max-lora-rank 256", {}
    ),
    "EAGLE": Line(f"{EAGLE} {NO_PREFIXES} --no-enable-chunked-prefill", {}),
    "EAGLE with prefix caching": Line(f"{EAGLE} {PREFIXES} --num-gpu-blocks-override 64", {}),
}


@pytest.fixture(scope="module")
def eagle(models):
    return eagle_pair(models)


def launch(model, flags, overrides):
    only_on(NXDI, "neuron")
    words = [model.path, *shlex.split(f"{SIZES} {flags}")]
    words += ["--additional-config", json.dumps({"override_neuron_config": overrides})]
    with mock.patch.dict(
        os.environ, variables("neuron") | {"DISABLE_NEURON_CUSTOM_SCHEDULER": "1"}
    ):
        return engine_arguments(words).create_engine_config()


def library_settings(spec):
    from vllm_neuron.frameworks.nxdi.config import inference_config, model_class

    return inference_config(spec.target, model_class("llama")).neuron_config


@pytest.mark.parametrize("name", LINES)
def test_a_launch_line_resolves(eagle, name):
    line, (target, draft) = LINES[name], eagle
    config = launch(target, line.flags.replace("DRAFT", draft.path), line.overrides)
    spec = spec_of(config)
    assert (spec.framework, spec.tp, spec.max_len, spec.slots) == (NXDI, 2, 256, line.slots)
    assert (spec.paging and spec.num_blocks) == line.blocks
    assert config.cache_config.enable_prefix_caching == line.caches_prefixes
    assert spec.is_eagle == name.startswith("EAGLE")
    if not sdk.IN_CHILD:  # The keys that are left are checked only where NxDI can be imported.
        assert library_settings(spec).batch_size == line.slots


@pytest.mark.parametrize(
    ("flags", "overrides", "message"),
    [
        (PREFIXES, {"attn_block_tkg_nki_kernel_enabled": True}, "needs Trn2.*Remove"),
        ("", {"text_neuron_config": {}, "vision_neuron_config": {}}, "up a level"),
        ("--no-enable-chunked-prefill", CHUNKED, "contradicts --no-enable-chunked-prefill"),
        (CHUNKS, {"chunked_prefill_config": {"max_num_seq": 4}}, "Did you mean 'max_num_seqs'"),
        (CHUNKS, {"chunked_prefill_config": True}, "must be a dictionary"),
    ],
)
def test_a_launch_line_is_refused_with_a_remedy(llama, flags, overrides, message):
    with pytest.raises(ValueError, match=message):
        launch(llama, flags, overrides)


def test_eagle_turns_prefix_caching_off_only_for_a_line_of_aws(eagle, log):
    flags = f"{EAGLE} {PREFIXES}".replace("DRAFT", eagle[1].path)
    with pytest.raises(ValueError, match="--enable-prefix-caching cannot be honoured"):
        launch(eagle[0], flags, {})
    launch(eagle[0], flags, QUICK_START)
    assert "Prefix caching is off, although it was asked for" in log.text


@pytest.mark.slow
def test_the_first_fallback_of_prefix_caching_without_bucketing(llama):
    conforms(
        make_spec(NXDI, llama, paged=True, overrides=UNBUCKETED, fallbacks={PLAIN_GRAPHS}), llama
    )


def test_prefix_caching_without_bucketing(llama, log):
    flags = {"enable_prefix_caching": True, "block_size": 32, "num_gpu_blocks_override": 64}
    with engine(llama, "neuron", **flags, override_neuron_config=UNBUCKETED | QUICK_START) as it:
        shared = prompt(100)
        first, second = Request(shared + prompt(5)), Request(shared + prompt(9), arrives=4)
        it.assert_greedy(*it.run(first, second, Request(prompt(1)), Request(prompt(250))))
        assert any(row.is_prefill and row.start == 96 for row in it.rows)
        if not sdk.IN_CHILD:
            built = library_settings(it.spec)
            assert built.context_encoding_buckets == built.token_generation_buckets == [256]
            assert built.prefix_buckets == [256]
    assert "one length for prefills and one for decodes" in log.text


def test_chunked_prefill_config(llama, log):
    only_on(NXDI, "neuron")
    sampler = {"dynamic": False, "do_sample": False, "top_k": 1, "global_topk": 256}
    if not sdk.IN_CHILD:  # AWS's own test passes the library's object.
        from neuronx_distributed_inference.models.config import OnDeviceSamplingConfig

        sampler = OnDeviceSamplingConfig()
    overrides = CHUNKED | QUICK_START | {"sequence_parallel_enabled": True}
    flags = {"enable_chunked_prefill": True, "enable_prefix_caching": False, "block_size": 32}
    flags |= {"max_num_batched_tokens": 128, "num_gpu_blocks_override": 32}
    flags["override_neuron_config"] = overrides | {"on_device_sampling_config": sampler}
    with engine(llama, "neuron", tensor_parallel_size=2, **flags) as it:
        requests = [Request(prompt(n), params(6), arrives=n % 3) for n in (1, 9, 129, 250)]
        it.assert_greedy(*it.run(*requests))
        assert it.spec.paging.chunk == 128
        assert max(len(row.tokens) for row in it.rows) < 250
        assert any(row.is_prefill and row.start for row in it.rows)
    assert "no use for kernel_q_tile_size, kernel_kv_tile_size" in log.text


def test_without_bucketing_the_default_is_still_a_slot_cache(llama):
    """Builds are stored for these settings, and a paged cache would have another key."""
    only_on(NXDI, "neuron")
    spec = spec_of(configure(llama, "neuron", override_neuron_config=UNBUCKETED))
    assert (spec.paging, spec.overrides) == (None, UNBUCKETED)
