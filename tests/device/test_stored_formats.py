"""A quantized checkpoint gives the answers of the float model that it stands for."""

import inspect
import json
import re
from pathlib import Path

import pytest
import torch
import transformers

from tests.support import sdk
from tests.support.architectures import HEAD, MIXED, tiny
from tests.support.devices import conforms, make_spec, opened
from tests.support.models import prompt
from tests.support.multimodal import multimodal
from tests.support.quantized import (
    FORMATS,
    FP8,
    fp8,
    in_mxfp4,
    pair,
    quantize,
    quantized,
    rewritten,
    tensors_of,
)
from vllm_neuron.builds import key
from vllm_neuron.checks.conformance import generation
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import Spec, Speculation
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.frameworks.validation import audit
from vllm_neuron.model.weights import formats, loader, quantized_layers
from vllm_neuron.model.weights.decoder_weights import lazy_tensors
from vllm_neuron.settings.checkpoint import read_checkpoint

SMALL = {"max_len": 48, "slots": 3}
CASES = [generation.staggered_batches]
UP = "model.layers.1.mlp.up_proj"
needs_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="needs transformers 5")


def skip_unless_made(name):
    """Each release of compressed-tensors writes only some of its formats."""
    if name.startswith(("ct-", "modelopt-nv", "modelopt-mixed")) and sdk.IS_V0:
        pytest.skip("this compressed-tensors cannot compress a model in memory")
    if name == "ct-mxfp4" and not sdk.IN_CHILD:
        pytest.skip("this compressed-tensors cannot write MXFP4")
    if name == "ct-w4-shuffled":
        from compressed_tensors.quantization import fake_quantize

        if "g_idx" not in inspect.signature(fake_quantize).parameters:
            pytest.skip("this compressed-tensors no longer shuffles groups")


def audit_on(checkpoint, frameworks=(STATIC, NXDI, TNX)):
    for framework in frameworks:
        audit(Spec(framework, checkpoint, "float32", 48, 2))


def loaded(checkpoint):
    return loader.fill(loader.empty_model(checkpoint, torch.float32), checkpoint)


def assert_same_logits(model):
    audit_on(model.checkpoint, [STATIC])
    tokens = prompt(11)
    with torch.no_grad():
        logits = loaded(model.checkpoint)(torch.tensor([tokens]), use_cache=False).logits[0]
    torch.testing.assert_close(logits, model.logits(tokens), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_unpacks_to_its_librarys_values(llama, tmp_path, monkeypatch, name):
    skip_unless_made(name)
    monkeypatch.setattr(
        quantized_layers, "_WEIGHTS_AT_ONCE", 1
    )  # Each matrix takes several pieces.
    model = quantized(llama, name, tmp_path / name, re.compile(r".*(_proj|lm_head)\.weight"))
    audit_on(model.checkpoint)
    ours, exact = loaded(model.checkpoint).state_dict(), model.hf.state_dict()
    torch.testing.assert_close(ours, exact, atol=1e-6, rtol=1e-6)
    assert not torch.equal(exact[f"{UP}.weight"], llama.hf.state_dict()[f"{UP}.weight"])


@needs_5
@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-even-block"])
def test_fp8_equals_what_transformers_dequantizes(llama, tmp_path, name):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    model = quantized(llama, name, tmp_path / name)
    stored = tensors_of(model.path)
    theirs = Fp8Dequantize(None)._dequantize_one(
        stored[f"{UP}.weight"], stored[f"{UP}.weight_scale_inv"], torch.float32
    )
    assert torch.equal(lazy_tensors(model.checkpoint)[f"{UP}.weight"].read(torch.float32), theirs)


@pytest.mark.skipif(sdk.IS_V0, reason="this transformers has no gpt-oss")
@pytest.mark.parametrize("cores", [0, pytest.param(2, marks=needs_5)])
def test_mxfp4_experts(models, tmp_path, cores):
    """The down projection is square, as in the real model, so only its values show a mistake."""
    sizes = MIXED | HEAD | {"intermediate_size": 64, "num_local_experts": 4}
    model = in_mxfp4(models.get("gpt_oss", **sizes, num_experts_per_tok=2), tmp_path / "mxfp4")
    assert_same_logits(model)
    conforms(static_spec(model, cores), model, CASES)


def static_spec(model, cores):
    """No cores means CPU mode."""
    if cores:
        sdk.require_model_builder()
    return make_spec(STATIC, model, **SMALL, cpu=not cores, tp=cores or 1)


IN_CI = {("awq", 0), ("fp8-block", 2), ("modelopt-mixed", 0)}


@pytest.mark.parametrize(
    ("name", "cores"),
    [
        pytest.param(name, cores, marks=[pytest.mark.slow] * ((name, cores) not in IN_CI))
        for name in FORMATS
        for cores in (0, 1, 2)
    ],
)
def test_a_format_conforms_on_static_graphs(llama, tmp_path, name, cores):
    skip_unless_made(name)
    model = quantized(llama, name, tmp_path / name)
    conforms(static_spec(model, cores), model, CASES)


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("mixtral", "gptq-desc-act"), ("qwen3_moe", "fp8-block"), ("olmoe", "auto-round-gptq")],
)
def test_experts_that_are_quantized_one_by_one(models, tmp_path, model_type, name):
    assert_same_logits(quantized(tiny(models, model_type), name, tmp_path / name))


@pytest.mark.parametrize("family", ["llama4", "gemma4", "qwen3_5_moe"])
def test_a_quantizer_may_take_stacked_experts_apart(models, tmp_path, family):
    """Gate and up together are square for the last two, which hides a wrong orientation."""
    model = multimodal(models, family)
    stored = tensors_of(model.path)
    owners = [name.removesuffix("down_proj") for name in stored if name.endswith("s.down_proj")]
    turn = torch.t if family == "llama4" else torch.clone
    names = {}
    for owner in owners:
        both, downs = stored.pop(f"{owner}gate_up_proj"), stored.pop(f"{owner}down_proj")
        names[owner] = [
            [f"{owner}{each}.{kind}_proj.weight" for kind in ("gate", "up", "down")]
            for each in range(len(downs))
        ]
        for three, gate_up, down in zip(names[owner], both, downs, strict=True):
            stored |= zip(three, (*turn(gate_up).chunk(2), turn(down)), strict=True)
    packed, exact = quantize(stored, "fp8-block")
    assert any(".experts.3.up_proj.weight_scale" in name for name in packed)
    for owner, experts in names.items():
        taken = [list(map(exact.pop, three)) for three in experts]
        exact[f"{owner}gate_up_proj"] = torch.stack([turn(torch.cat(each[:2])) for each in taken])
        exact[f"{owner}down_proj"] = torch.stack([turn(each[2]) for each in taken])
    assert_same_logits(pair(model, tmp_path / "apart", packed, exact, FORMATS["fp8-block"][1]))


def test_stacked_experts_in_fp8(models, tmp_path):
    model = multimodal(models, "qwen3_vl_moe")
    packed, exact = tensors_of(model.path), tensors_of(model.path)
    for name in [name for name in exact if ".experts." in name]:
        parts, values = zip(*(fp8(each, [16, 32]) for each in exact[name]), strict=True)
        exact[name] = torch.stack(values)
        packed[name] = torch.stack([each["weight"].float() for each in parts]).to(FP8)
        packed[f"{name}_scale_inv"] = torch.stack([each["weight_scale_inv"] for each in parts])
    assert_same_logits(pair(model, tmp_path / "fp8", packed, exact, FORMATS["fp8-even-block"][1]))


def test_aws_library_reads_a_quantized_checkpoint(models, tmp_path):
    llama = models.get("llama", tie_word_embeddings=True)
    model = quantized(llama, "gptq-desc-act", tmp_path / "gptq")
    conforms(make_spec(sdk.FRAMEWORK, model, **SMALL, tp=2), model, CASES)


@pytest.mark.slow
def test_aws_library_fuses_a_quantized_target_and_draft(llama, tmp_path):
    model = quantized(llama, "gptq-desc-act", tmp_path / "target")
    draft = quantized(llama, "fp8-block", tmp_path / "draft").checkpoint
    speculation = Speculation("draft_model", 2, draft, fused=True)
    spec = make_spec(sdk.FRAMEWORK, model, **SMALL, speculation=speculation, sampling="device")
    audit(spec)
    conforms(spec, model, [generation.fused_runs])


def test_8_bit_weights_are_those_of_the_float_model(llama, tmp_path):
    from vllm_neuron import frameworks

    model, logits = quantized(llama, "awq", tmp_path / "awq"), []
    for each in model, model.floats:
        spec = make_spec(sdk.FRAMEWORK, each, **SMALL, quantization="s8")
        with opened(frameworks.with_own_settings(spec)) as device:
            (result,) = device.submit([Row(0, 0, prompt(9), Outputs.LOGITS)])()
        logits.append(torch.tensor(result.logits[0]))
    assert torch.equal(*logits)
    assert 1e-4 < (logits[0] - model.logits(prompt(9))[-1]).abs().max() < 0.5


def test_a_quantized_checkpoint_shares_the_build_of_its_float_model(llama, tmp_path):
    model = quantized(llama, "fp8-tensor", tmp_path / "fp8")
    keys = [
        key.of_graphs(make_spec(STATIC, each, cpu=False).target, str) for each in (llama, model)
    ]
    assert keys[0].digest == keys[1].digest


def test_the_audit_unpacks_nothing(llama, tmp_path, monkeypatch):
    checkpoint = quantized(llama, "awq", tmp_path / "awq").checkpoint
    monkeypatch.setattr(quantized_layers.Unpacked, "fill", lambda *_: pytest.fail("It unpacked."))
    audit_on(checkpoint)
    with pytest.raises(pytest.fail.Exception):
        loaded(checkpoint)


FAULTS = {
    "no scale": ("fp8-block", "weight_scale_inv", None, "up_proj.weight is stored as float8"),
    "other tiles": ("fp8-block", "weight_scale_inv", torch.ones(5, 2), "scales do not cover"),
    "int8 in fp8": ("fp8-block", "weight", torch.ones(96, 64).char(), "its codes are torch.int8"),
    "byte scales": ("fp8-tensor", "weight_scale_inv", torch.ones(1).byte(), "its scales are"),
    "a smoothing": ("modelopt-fp8", "pre_quant_scale", torch.ones(64), "holds .*pre_quant_scale"),
    "no zeros": ("awq", "qzeros", None, "qweight is stored as int32"),
    "few zeros": ("awq", "qzeros", torch.ones(1, 12).int(), "do not match"),
    "a real bias": ("gptq", "bias", torch.ones(96), "holds .*up_proj.bias"),
    "a short order": ("gptq", "g_idx", torch.zeros(32).int(), "its g_idx has another length"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_layer_that_does_not_fit_its_format_is_refused(llama, tmp_path, fault):
    name, role, tensor, message = FAULTS[fault]
    packed = quantize(tensors_of(llama.path), name)[0] | {f"{UP}.{role}": tensor}
    kept = {key: each for key, each in packed.items() if each is not None}
    checkpoint = read_checkpoint(str(rewritten(llama, tmp_path / "bad", kept, FORMATS[name][1])))
    for framework in STATIC, NXDI, TNX:
        with pytest.raises(UnsupportedError, match=message):
            audit_on(checkpoint, [framework])


def test_the_flag_may_name_auto_round_as_any_vllm_spells_it(llama, tmp_path):
    checkpoint = quantized(llama, "auto-round-gptq", tmp_path / "model").checkpoint
    for flag in "inc", "auto-round", "auto_round", "gptq_marlin":
        formats.require_named(checkpoint, flag)
    with pytest.raises(UnsupportedError, match="stored as AutoRound's auto_round:auto_gptq"):
        formats.require_named(checkpoint, "awq")


def test_8_bit_tensors_that_nothing_declares_are_never_cast(llama, tmp_path):
    folder = rewritten(llama, tmp_path / "bare", quantize(tensors_of(llama.path), "fp8-tensor")[0])
    with pytest.raises(UnsupportedError, match=r"stored as float8_e4m3fn .* declares"):
        loaded(read_checkpoint(str(folder)))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "the bitsandbytes format"),
        ("awq", {"version": "GEMV"}, "AWQ's gemv format"),
        ("awq", {"zero_point": False}, "without zero points"),
        ("gptq", {"bits": 3}, "GPTQ's 3-bit format"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ's marlin format"),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ format"),
        ("ct-w4", {"format": "marlin-24"}, "marlin-24 format"),
        ("ct-w4", {"transform_config": {"config_groups": {}}}, "with a transform_config"),
        ("ct-w4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("auto-round", {"packing_format": "auto_round:mlx"}, "AutoRound's auto_round:mlx format"),
        ("auto-round", {"extra_config": {"lm_head": {"bits": 3}}}, "with 3-bit int layers"),
        ("auto-round", {"data_type": "mx_int"}, "with 4-bit mx_int layers"),
        ("auto-round", {"act_bits": 8}, "with quantized activations"),
        ("auto-round", {"group_size": 48}, "groups of both 32 and 48"),
        ("auto-round", {"rotation_config": {"block_size": 32}}, "with a rotation_config"),
        ("auto-round", {"packing_format": None, "backend": "auto_round:exllamav2"}, "exllamav2"),
        ("auto-round-awq", {"bits": 8}, "auto_awq format with 8-bit int layers"),
        ("fp8-block", {"weight_block_size": 128}, "malformed"),
    ],
)
def test_an_unknown_format_is_refused_from_config_json(llama, tmp_path, name, changes, message):
    config = llama.checkpoint.config | {"quantization_config": FORMATS[name][1] | changes}
    Path(tmp_path, "config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedError, match=message) as refusal:
        read_checkpoint(str(tmp_path))
    assert ". " not in str(refusal.value)
