"""From flags to a Spec, through vLLM's own EngineArgs. No engine is started."""

import copy
import json
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from vllm.platforms import current_platform

from tests.support import sdk
from tests.support.engines import configure, only_on
from tests.support.models import LLAMA_8B
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.frameworks.static.support import why_unsupported
from vllm_neuron.settings import sentence_modules
from vllm_neuron.settings.resolve import spec_of


@pytest.fixture
def described(llama, tmp_path):
    """A model that has a config.json and no weights."""

    def make(**changes):
        (tmp_path / "config.json").write_text(json.dumps(llama.checkpoint.config | changes))
        return SimpleNamespace(path=str(tmp_path))

    return make


def overriding(**overrides):
    return {"additional_config": {"override_neuron_config": overrides}}


def test_we_win_over_the_in_tree_backend():
    assert type(current_platform).__module__ == "vllm_neuron.platform"


def test_cpu_mode_serves_the_models_own_length(described, log):
    config = configure(described(max_position_embeddings=131072))
    assert (config.model_config.max_model_len, config.scheduler_config.max_num_seqs) == (131072, 8)
    assert "max_model_len=131072 and max_num_seqs=8" in log.text
    assert config.cache_config.enable_prefix_caching == (not sdk.IS_V0)


def test_a_choice_that_equals_vllms_default_is_kept(llama):
    assert spec_of(configure(llama, max_num_seqs=256)).slots == 256


def test_defaults_shrink_to_what_fits(described):
    arguments = {"tensor_parallel_size": 2, "dtype": "bfloat16", "max_num_seqs": 64}
    model = described(**LLAMA_8B)
    slots = spec_of(configure(model, "neuron", enable_prefix_caching=False, **arguments))
    assert slots.max_len == 1024
    if sdk.FRAMEWORK == NXDI:  # The sequences share a paged cache, so they need not all fit.
        paged = spec_of(configure(model, "neuron", enable_prefix_caching=True, **arguments))
        assert paged.max_len == 8192 and paged.num_blocks * paged.block_size < 64 * 4096


def test_what_cannot_fit_is_refused_with_sizes_that_do(described):
    arguments = {"tensor_parallel_size": 2, "dtype": "bfloat16", "enable_prefix_caching": False}
    model = described(**LLAMA_8B)
    with pytest.raises(ValueError, match=r"needs 39\.5 GiB.*10\.8 GiB.*5\.1 GiB of graphs.*seqs 1"):
        configure(model, "neuron", max_model_len=32768, max_num_seqs=16, **arguments)
    assert configure(model, "neuron", max_model_len=32768, max_num_seqs=1, **arguments)


@pytest.mark.parametrize("block_size", [8, 16, 100])
def test_a_slot_cache_takes_any_block_size(llama, block_size):
    config = configure(llama, max_model_len=100, enable_prefix_caching=False, block_size=block_size)
    assert (config.cache_config.block_size, spec_of(config).paging) == (100, None)
    assert not config.scheduler_config.enable_chunked_prefill


def test_a_small_token_budget_without_chunking_is_raised(llama):
    config = configure(
        llama, enable_prefix_caching=False, max_num_batched_tokens=64, max_num_seqs=2
    )
    assert config.scheduler_config.max_num_batched_tokens >= 1024


def test_paging_that_a_framework_lacks_is_off_by_default_and_refused_if_asked(llama, log):
    env = {"VLLM_NEURON_SCORING_WIDTH": "32"} if sdk.FRAMEWORK == NXDI else {}
    config = configure(llama, "neuron", env)
    assert not (config.cache_config.enable_prefix_caching or spec_of(config).paging)
    assert sdk.IS_V0 or "Prefix caching and chunked prefill are off" in log.text
    with pytest.raises(ValueError, match="--enable-chunked-prefill cannot be honoured"):
        configure(llama, "neuron", env, enable_chunked_prefill=True)


@pytest.mark.parametrize("spelling", ["override_neuron_config", "override-neuron-config"])
def test_overrides_win_and_are_left_unchanged(llama, spelling):
    only_on(NXDI, "neuron")
    chosen = {"batch_size": 3, "seq_len": 200, "tp_degree": 2, "torch_dtype": torch.float16}
    additional = {spelling: chosen | {"on_device_sampling_config": None, "fused_qkv": True}}
    before = copy.deepcopy(additional)
    config = configure(llama, "neuron", max_num_seqs=9, additional_config=additional)
    spec = spec_of(config)
    assert (spec.slots, spec.max_len, spec.tp, spec.dtype) == (3, 200, 2, "float16")
    assert (spec.sampling, spec.overrides) == ("host", {"fused_qkv": True})
    assert (config.scheduler_config.max_num_seqs, additional) == (3, before)


def test_limits_and_overrides_by_variable(llama):
    env = {
        "VLLM_NEURON_MAX_NUM_SEQS": "2",
        "VLLM_NEURON_MAX_MODEL_LEN": "300",
        "VLLM_NEURON_OVERRIDES": '{"on_device_sampling_config": null}',
        "NEURON_CONTEXT_LENGTH_BUCKETS": "64,,32,",
    }
    spec = spec_of(configure(llama, env=env, max_num_seqs=128))
    assert (spec.slots, spec.max_len, spec.sampling) == (2, 300, "host")
    assert spec.prefill_buckets == [32, 64]


@pytest.mark.parametrize(
    ("env", "mode"),
    [
        ({}, "exact"),
        ({"VLLM_NEURON_SAMPLING": "device"}, "device"),
        ({"NEURON_ON_DEVICE_SAMPLING_DISABLED": "1"}, "host"),
        ({"NEURON_ON_DEVICE_SAMPLING_DISABLED": "0"}, "exact"),
    ],
)
def test_sampling_modes(llama, env, mode):
    assert spec_of(configure(llama, env=env)).sampling == mode


def test_a_degree_that_does_not_divide_the_heads(llama):
    assert spec_of(configure(llama, "neuron", tensor_parallel_size=8)).tp == 8


def test_hf_overrides_reach_the_device(llama):
    config = configure(llama, hf_overrides={"rms_norm_eps": 0.5})
    assert spec_of(config).model.config["rms_norm_eps"] == 0.5


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ({"cpu_offload_gb": 1}, {}, "--cpu-offload-gb"),
        ({"kv_cache_dtype": "fp8_inc"}, {}, "cache_dtype" if sdk.IS_V0 else "--kv-cache-dtype"),
        ({"quantization": "awq"}, {}, "neuron_quant"),
        ({"load_format": "tensorizer"}, {}, "--load-format"),
        ({"distributed_executor_backend": "ray"}, {}, "--distributed-executor-backend"),
        ({"tensor_parallel_size": 2}, {}, "CPU mode has no NeuronCores"),
        ({"num_gpu_blocks_override": 3, "enable_prefix_caching": True}, {}, "cannot hold one"),
        ({"num_gpu_blocks_override": 99, "enable_prefix_caching": False}, {}, "slot cache"),
        ({"additional_config": {"neuron_config": {}}}, {}, "override_neuron_config"),
        (overriding(max_batch_size=7), {}, "must equal max_num_seqs"),
        (overriding(speculation_length=4), {}, "--speculative-config"),
        ({}, {"VLLM_NEURON_SAMPLING": "fast"}, "`exact`, `device` or `host`"),
        (
            {},
            {"VLLM_NEURON_FRAMEWORK": "nxd"},
            "(?s)nxd is unknown.*transformers-neuronx.*install.sh",
        ),
        ({}, {"VLLM_NEURON_FRAMEWORK": NXDI}, "Unset one of them"),
    ],
)
def test_refusals(llama, arguments, env, message):
    with pytest.raises(ValueError, match=message):
        configure(llama, env=env, **arguments)


@pytest.mark.skipif(not sdk.IS_V0, reason="V1 can do both")
def test_v0_cannot_chunk_by_priority(llama):
    with pytest.raises(ValueError, match="ignores priorities"):
        configure(llama, enable_chunked_prefill=True, scheduling_policy="priority")


def test_too_few_cores(llama):
    with pytest.raises(ValueError, match="needs 8 NeuronCores, and 2 are visible"):
        configure(llama, "neuron", {"NEURON_RT_VISIBLE_CORES": "0-1"}, tensor_parallel_size=8)


def test_a_multimodal_model_is_refused_with_what_runs(described):
    with pytest.raises(ValueError, match=r"multimodal.*Llama, Mistral"):
        configure(described(vision_config={}))


def test_a_placeholder_counts_as_uninstalled(llama, tmp_path, monkeypatch):
    other, package = (TNX, "transformers_neuronx")
    if sdk.FRAMEWORK == TNX:
        other, package = NXDI, "neuronx_distributed_inference"
    if installed.is_installed(other):
        pytest.skip(f"{other} is really installed")
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").write_text("raise ImportError('a placeholder')")
    monkeypatch.syspath_prepend(tmp_path)
    env = {"VLLM_NEURON_CPU_MODE": "0", "VLLM_NEURON_FRAMEWORK": other}
    with pytest.raises(ValueError, match=f"(?s){other} is not installed.*install.sh"):
        configure(llama, env=env)


def test_a_torch_that_the_sdk_was_not_built_for(llama, tmp_path, monkeypatch):
    sdk.require(in_process=True)
    folder = tmp_path / "torch_neuronx-2.1.2.2.4.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: torch-neuronx\nVersion: 2.1.2.2.4.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=r"torch-neuronx 2\.1\.2\S* was built for another torch"):
        configure(llama, "neuron")


def test_bidirectional_attention_needs_a_transformers_that_knows_it(models):
    saved = models.get("gemma3_text", head_dim=16).checkpoint
    config = saved.config | {"use_bidirectional_attention": True}
    spec = Spec(STATIC, replace(saved, config=config, pooling="mean"), "float32", 64, 2, cpu=True)
    assert ("use_bidirectional_attention" in (why_unsupported(spec.target) or "")) == sdk.IS_V0


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_file_that_the_hub_did_not_answer_for_is_not_taken_for_absent(monkeypatch, is_offline):
    def unanswered(*_, **__):
        raise huggingface_hub.errors.LocalEntryNotFoundError("503")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unanswered)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
    model = SimpleNamespace(model="some/embedder", revision=None, hf_token=None)
    with nullcontext() if is_offline else pytest.raises(ValueError, match="did not say whether"):
        assert sentence_modules.fetch(model, "config_sentence_transformers.json") is None
