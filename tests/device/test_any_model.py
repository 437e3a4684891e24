"""Hugging Face models as static graphs, on the CPU and through NxD's ModelBuilder."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch

from tests.support import sdk
from tests.support.architectures import ARCHITECTURES, NEWER_ARCHITECTURES, tiny
from tests.support.devices import NGRAM, conforms, make_spec, opened
from tests.support.models import prompt
from vllm_neuron.checks.conformance import exact, generation
from vllm_neuron.checks.conformance.checker import Checker
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import HIGH_INSTRUCTION_LIMIT, PLAIN_GRAPHS, Lora
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.runtime import bucket_choice
from vllm_neuron.frameworks.static.graph import builder, weights
from vllm_neuron.frameworks.static.graph.attention import dense
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.frameworks.static.runtime.devices import device_for
from vllm_neuron.frameworks.static.runtime.eager import Eager
from vllm_neuron.frameworks.static.support import why_unsupported

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="the table is for transformers 4.57 and 5")
SPLIT_IN_CI = "llama", "gemma3_text", "phi3", "mixtral", "cohere", "phi", "gpt_neox"
# Each release of transformers has its own share of the table.
TYPES = [*ARCHITECTURES, *NEWER_ARCHITECTURES] if sdk.IN_CHILD else list(ARCHITECTURES)
if sdk.IN_CHILD:
    SPLIT_IN_CI = "llama4_text", "qwen3_moe", *NEWER_ARCHITECTURES


def compiled(model, **changes):
    sdk.require_model_builder()
    return make_spec(STATIC, model, **{"max_len": 64, "cpu": False} | changes)


@pytest.mark.parametrize("model_type", TYPES)
def test_architecture(models, model_type):
    """In CPU mode, and in the form that is traced."""
    model = tiny(models, model_type)
    spec = make_spec(STATIC, model, max_len=48, slots=3)
    conforms(spec, model)
    spec = replace(spec, cpu=False)
    module = builder.for_tracing(
        weights.fill(weights.empty_model(spec.target), spec.target), spec.target
    )
    with closing(device_for(Eager(module), spec.target, Plan(1))) as device:
        checker = Checker(device, spec, model.hf)
        for case in generation.staggered_batches, exact.exact_draws:
            case(checker)


@pytest.mark.parametrize(
    "model_type",
    [pytest.param(each, marks=[pytest.mark.slow] * (each not in SPLIT_IN_CI)) for each in TYPES],
)
def test_through_model_builder_on_two_cores(models, model_type):
    model = tiny(models, model_type)
    objection = why_unsupported(compiled(model, tp=2).target)
    assert not objection or ("no tp_plan" in objection and not model.hf.config.base_model_tp_plan)
    cases = generation.staggered_batches, exact.exact_draws, generation.every_position
    conforms(compiled(model, tp=1 if objection else 2), model, cases)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", NEWER_ARCHITECTURES if sdk.IN_CHILD else [])
def test_through_model_builder_on_one_core(models, model_type):
    model = tiny(models, model_type)
    conforms(compiled(model, paged=True), model)


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ({"max_len": 200}, {}),
        ({"paged": True, "tp": 2, "speculation": NGRAM, "prefill_buckets": [8, 24]}, {}),
        ({"tp": 4, "slots": 1}, {"vocab_size": 515}),
        ({"tp": 2}, {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}),
        ({"dtype": "bfloat16"}, {}),
    ],
    ids=["one-core", "paged-speculation", "copied-kv-heads", "odd-heads", "bfloat16"],
)
def test_model_builder_build(models, changes, sizes):
    model = models.get("llama", **sizes)
    assert conforms(compiled(model, **changes), model).has_exact_sampler


def test_each_core_holds_its_share_and_adapters_need_no_compile(llama, adapters):
    spec = compiled(llama, tp=4, lora=Lora(1, 8))
    with opened(spec) as device:
        graphs = device.runtime._graphs
        assert {each.shape[2] for name, each in graphs.states[3].items() if "kv" in name} == {1}
        held = sum(each.numel() for name, each in graphs.weights[0].items() if "lora" not in name)
        assert held < 0.3 * llama.hf.num_parameters()
        for first, second in adapters[:2], adapters[1:]:
            device.set_adapter(0, first.path)
            device.set_adapter(1, second.path)
            rows = [
                Row(slot, 0, prompt(5 + slot), Outputs.LOGITS, adapter=each)
                for slot, each in enumerate([1, None, 0])
            ]
            device.submit(rows)()
            decodes = [replace(row, start=row.end, tokens=[7]) for row in rows]
            for row, result, model in zip(
                rows, device.submit(decodes)(), (second, llama, first), strict=True
            ):
                assert result.logits[0] == pytest.approx(
                    model.logits([*row.tokens, 7])[-1].numpy(), abs=1e-3
                )


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("mamba", {}, "state-space"),
        ("jamba", {"num_experts": 2, "use_mamba_kernels": False}, "state-space"),
        ("rwkv", {"num_key_value_heads": ...}, "state-space"),
        ("bloom", {}, "ALiBi"),
        ("falcon", {"alibi": True}, "ALiBi"),
        (
            "llama",
            {
                "max_position_embeddings": 128,
                "rope_scaling": {"rope_type": "dynamic", "factor": 2.0},
            },
            "128 or less",
        ),
    ],
)
def test_what_cannot_be_static_is_refused(models, model_type, changes, cause):
    assert cause in why_unsupported(make_spec(STATIC, models.get(model_type, **changes)).target)


def test_a_model_whose_shapes_follow_its_data_is_refused_before_compiling(llama):
    def branch(module, inputs, output):
        return output * 2 if output.abs().max() < 0 else output

    spec = make_spec(STATIC, llama, cpu=False)
    model = weights.fill(weights.empty_model(spec.target), spec.target)
    model.model.norm.register_forward_hook(branch)
    with pytest.raises(ValueError, match="depend on its data"):
        builder.for_tracing(model, spec.target)


def test_a_checkpoint_that_lacks_a_weight_is_refused(llama, tmp_path):
    file = Path(shutil.copytree(llama.path, tmp_path / "model"), "model.safetensors")
    tensors = safetensors.torch.load(file.read_bytes())
    del tensors["model.norm.weight"]
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    spec = make_spec(STATIC, llama)
    with (
        pytest.raises(ValueError, match=r"lacks .*model\.norm\.weight"),
        opened(replace(spec, model=replace(spec.model, path=str(file.parent)))),
    ):
        pass


def test_a_small_batch_and_several_short_prompts_get_graphs_of_their_own(llama, monkeypatch):
    monkeypatch.setattr(bucket_choice, "SECONDS", 0)  # No graph is timed, so none is replaced.
    with opened(spec := compiled(llama, max_len=256, slots=8)) as device:
        checker = Checker(device, spec, llama.hf)
        checker.run(*(checker.row(slot, 5 + 20 * slot, start=0) for slot in range(5)))
        checker.run(checker.row(4, 1))
        # Each entry holds the calls, the real positions and the padding.
        assert device.graph_counts == {
            "prefill 128": [2, 225, 5 * 128 - 225],
            "decode 256": [1, 1, 1],
        }


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_long_spans_are_attended_to_in_tiles(models, model_type, monkeypatch):
    monkeypatch.setattr(dense, "TILE", 48)
    model = tiny(models, model_type)
    conforms(compiled(model, max_len=200), model, [generation.prompt_lengths])


def test_each_graph_gets_the_compiler_flags_of_its_kind(llama, monkeypatch):
    spec = compiled(llama)
    from vllm_neuron.frameworks.static.runtime.compiled import _flags

    assert "-O2" in _flags(spec.target, "decode_1x1_64", False) and "dge" in _flags(
        spec.target, "prefill_", True
    )
    plain = _flags(spec.after(PLAIN_GRAPHS).target, "decode_1x1_64", True)
    assert "-O2" not in plain and "dge" not in plain and "--model-type=transformer" in plain
    raised = _flags(spec.after(HIGH_INSTRUCTION_LIMIT).target, "prefill_1x64_64", False)
    assert raised.endswith("-O2 --internal-max-instruction-limit=15000000")
    monkeypatch.setenv("NEURON_CC_FLAGS", "-O 1")
    assert "-O2" not in _flags(spec.target, "decode_1x1_64", False)
