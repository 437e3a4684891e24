"""Scripts and folders of the other Neuron backends."""

import pytest
import torch

from tests.device.test_nxdi_traps import contents
from tests.support import sdk
from tests.support.engines import Request, configure, engine, only_on, params
from tests.support.models import prompt
from vllm_neuron.cli.compile import engine_arguments
from vllm_neuron.frameworks.registry import NXDI, TNX
from vllm_neuron.settings import flags
from vllm_neuron.settings.resolve import spec_of


def test_the_keywords_of_awss_recipes(llama):
    old = {"device": "neuron", "use_v2_block_manager": True, "swap_space": 4, "block_size": 256}
    with engine(llama, **old, override_neuron_config={"batch_size": 3}) as running:
        running.assert_greedy(*running.run(Request(prompt(40), params(40))))
        assert running.spec.slots == 3


@pytest.mark.parametrize(
    "words",
    [
        ["--override-neuron-config", '{"batch_size": 3}', "--device", "neuron"],
        ["--override_neuron_config", '{"batch_size": 3}', "--use-v2-block-manager"],
        ["--override-neuron-config.batch_size", "3", "--block-size", "1024"],
        ["--override-neuron-config", "batch_size=3,tp_degree=1", "--swap-space", "4"],
        ["--additional-config", '{"override-neuron-config": {"batch_size": 3}}'],
    ],
    ids=" ".join,
)
def test_each_spelling_on_the_command_line(llama, words):
    assert spec_of(engine_arguments([llama.path, *words]).create_engine_config()).slots == 3


def test_the_flat_speculation_flags(llama):
    words = ["--speculative-model", llama.path, "--num-speculative-tokens", "3"]
    words += ["--speculative-max-model-len", "1024"]
    spec = spec_of(engine_arguments([llama.path, *words]).create_engine_config())
    assert (spec.draft.path, spec.lookahead) == (llama.path, 3)


@pytest.mark.parametrize("name", flags.REFUSED_VARIABLES)
def test_a_variable_that_we_do_not_read_is_refused(llama, name):
    with pytest.raises(ValueError, match=name):
        configure(llama, env={name: "true"})


@pytest.mark.parametrize("overrides", [{"logical_nc_config": 2}, {"qkv_kernel_enabled": True}])
def test_a_key_for_trn2_is_refused(llama, overrides):
    only_on(NXDI, "neuron")
    with pytest.raises(ValueError, match=f"{next(iter(overrides))} needs Trn2"):
        configure(llama, "neuron", override_neuron_config=overrides)
    assert configure(
        llama,
        "neuron",
        {"NEURON_PLATFORM_TARGET_OVERRIDE": "trn2"},
        override_neuron_config=overrides,
    )


def test_neuron_quant(llama):
    with engine(llama, "neuron", quantization="neuron_quant", max_model_len=64) as running:
        (request,) = running.run(Request(prompt(9), params(1, logprobs=0)))
    (reported,) = request.completion.logprobs[0].values()
    exact = llama.logits(prompt(9))[-1].log_softmax(-1)[request.tokens[0]]
    assert 1e-4 < abs(reported.logprob - float(exact)) < 0.3


def built_by_aws(model, folder, **settings):
    """With the settings that AWS's backends give NxDI."""
    sdk.require(NXDI, in_process=True)
    from neuronx_distributed_inference.models.config import NeuronConfig, OnDeviceSamplingConfig
    from neuronx_distributed_inference.models.llama import modeling_llama
    from neuronx_distributed_inference.utils.hf_adapter import load_pretrained_config

    cls = modeling_llama.NeuronLlamaForCausalLM
    defaults = {
        "batch_size": 3,
        "ctx_batch_size": 1,
        "seq_len": 256,
        "is_continuous_batching": True,
        "enable_bucketing": True,
        "torch_dtype": torch.float32,
        "on_device_sampling_config": OnDeviceSamplingConfig(dynamic=True, deterministic=False),
    }
    config = NeuronConfig(**defaults | settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BASE_COMPILE_WORK_DIR", f"{folder}-work")
        cls(
            model.path, cls.get_config_cls()(config, load_config=load_pretrained_config(model.path))
        ).compile(str(folder))
    return {"NEURON_COMPILED_ARTIFACTS": str(folder), "VLLM_NEURON_DISABLE_WARMUP_COMPILE": "1"}


PAGED_BY_AWS = {"is_block_kv_layout": True, "is_prefix_caching": True, "pa_block_size": 32}
PAGED_BY_AWS["pa_num_blocks"] = 25


@pytest.mark.parametrize(
    "settings",
    [
        {"tp_degree": 2},
        {"on_device_sampling_config": None},
        {"batch_size": 1, "is_continuous_batching": False},
        PAGED_BY_AWS,
    ],
    ids=["sampler", "logits", "one-slot", "paged"],
)
def test_a_folder_that_aws_built_runs(llama, models, tmp_path, settings):
    env = built_by_aws(models.get("llama", 5), tmp_path / "built", **settings)  # Other weights.
    if "on_device_sampling_config" not in settings:  # It then returns no logits.
        with pytest.raises(ValueError, match=r"returns no logits.*VLLM_NEURON_SAMPLING=device"):
            configure(llama, "neuron", env, max_num_seqs=None, max_model_len=None)
        env["VLLM_NEURON_SAMPLING"] = "device"
    before = contents(tmp_path / "built")
    with engine(llama, "neuron", env, max_num_seqs=None, max_model_len=None) as running:
        assert running.spec.slots == settings.get("batch_size", 3)
        requests = [Request(prompt(n), params(6), arrives=n % 4) for n in (1, 9, 128, 130, 252)]
        running.assert_greedy(*running.run(*requests, Request(prompt(130) + prompt(3), arrives=20)))
        penalised = Request(prompt(3), params(presence_penalty=1))
        if "on_device_sampling_config" in settings:
            assert len(running.run(penalised)[0].tokens) == 8
        else:
            with pytest.raises(Exception, match="needs logits for presence_penalty"):
                running.run(penalised)
    assert contents(tmp_path / "built") == before


def test_a_folder_that_aws_built_is_compared_with_the_flags(llama, models, tmp_path):
    env = built_by_aws(llama, tmp_path / "built")
    for model, arguments, message in [
        (llama, {"max_num_seqs": 8}, "max_num_seqs is 3 in the build and 8 here"),
        (llama, {"dtype": "half"}, "dtype is float32 in the build and float16 here"),
        (llama, {"override_neuron_config": {"fused_qkv": True}}, "fused_qkv is False in the build"),
        (llama, {"enable_lora": True}, "graphs of our own"),
        (models.get("llama", hidden_size=32), {}, "hidden_size is 64 in the build and 32 here"),
    ]:
        with pytest.raises(ValueError, match=message):
            configure(model, "neuron", env, **arguments)
    (tmp_path / "built" / "model.pt").unlink()
    with pytest.raises(ValueError, match="unfinished or damaged"):
        configure(llama, "neuron", env)


@pytest.mark.skipif(sdk.IS_V0, reason="NxDI 0.5 has no sliding window")
def test_a_folder_that_aws_built_is_compared_with_the_models_window(models, tmp_path):
    model = models.get("mistral", sliding_window=None, head_dim=16)
    env = built_by_aws(model, tmp_path / "built")
    env["VLLM_NEURON_SAMPLING"] = "device"
    assert configure(model, "neuron", env)
    with pytest.raises(ValueError, match=r"sliding_window is .* in the build and 128 here"):
        configure(models.get("mistral", sliding_window=128, head_dim=16), "neuron", env)


def test_open_flags_take_the_values_of_our_own_folder(llama, tmp_path):
    env = {"NEURON_COMPILED_ARTIFACTS": str(tmp_path / "built")}
    with engine(llama, "neuron", env, max_num_seqs=3, max_model_len=70) as running:
        first = running.spec
    with engine(llama, "neuron", env, max_num_seqs=None, max_model_len=None) as running:
        assert running.spec == first
    with pytest.raises(ValueError, match="max_num_seqs is 3 in the build and 5 here"):
        configure(llama, "neuron", env, max_num_seqs=5)


def test_a_folder_that_tnx_saved(llama, tmp_path):
    sdk.require(TNX, in_process=True)
    from transformers_neuronx import NeuronAutoModelForCausalLM, config

    settings = config.NeuronConfig(
        attention_layout="BSH",
        collectives_layout="BSH",
        fuse_qkv=True,
        continuous_batching=config.ContinuousBatchingConfig(batch_size_for_shared_caches=4),
    )
    sizes = {"batch_size": 4, "n_positions": [128], "context_length_estimate": [128]}
    model = NeuronAutoModelForCausalLM.from_pretrained(
        llama.path, tp_degree=1, amp="f32", neuron_config=settings, **sizes
    )
    model.to_neuron()
    model.save(str(tmp_path))
    env = {"NEURON_COMPILED_ARTIFACTS": str(tmp_path), "VLLM_NEURON_DISABLE_WARMUP_COMPILE": "1"}
    with engine(llama, "neuron", env, max_model_len=128) as running:
        running.assert_greedy(*running.run(Request(prompt(1)), Request(prompt(30), arrives=2)))
    with (
        pytest.raises(ValueError, match="lacks a graph for these settings"),
        engine(llama, "neuron", env, max_model_len=128, max_num_seqs=2),
    ):
        pass


def test_flags_from_a_file(llama, tmp_path):
    (tmp_path / "flags.yaml").write_text(f"model: {llama.path}\nmax-num-seqs: 3\n")
    spec = spec_of(
        engine_arguments(["--config", str(tmp_path / "flags.yaml")]).create_engine_config()
    )
    assert (spec.model.path, spec.slots) == (llama.path, 3)
