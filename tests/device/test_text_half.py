"""The decoder of a multimodal checkpoint answers text as the whole model does."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from tests.device.test_stored_formats import (
    CASES,
    SMALL,
    assert_same_logits,
    audit_on,
    loaded,
    static_spec,
)
from tests.support import sdk
from tests.support.devices import conforms, make_spec
from tests.support.models import prompt
from tests.support.multimodal import FAMILIES, multimodal
from tests.support.quantized import Stored, quantized, rewritten, tensors_of
from vllm_neuron.cli import comparing
from vllm_neuron.errors import AdapterError, UnsupportedError
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.model import peft
from vllm_neuron.settings.checkpoint import read_checkpoint, read_config


def with_config(model, folder, config):
    rewritten(model, folder, tensors_of(model.path))
    Path(folder, "config.json").write_text(json.dumps(config))
    return Stored(folder, model.hf)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_decoder_alone_equals_the_whole_model(models, family):
    model = multimodal(models, family)
    assert model.checkpoint.config["model_type"] == FAMILIES[family][0]
    assert model.checkpoint.whole_config == read_config(model.path)
    assert_same_logits(model)


IN_CI = {("gemma3", 0), ("qwen3_5", 0), ("qwen3_vl_moe", 2)}


@pytest.mark.parametrize(
    ("family", "cores"),
    [
        pytest.param(family, cores, marks=[pytest.mark.slow] * ((family, cores) not in IN_CI))
        for family in FAMILIES
        for cores in (0, 1, 2)
    ],
)
def test_a_family_conforms_on_static_graphs(models, family, cores):
    model = multimodal(models, family)
    conforms(static_spec(model, cores), model, CASES)


@pytest.mark.parametrize(
    "family",
    [
        "gemma3",
        "llava",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("mistral3", "smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "llama4")
        ),
    ],
)
def test_a_family_conforms_on_aws_library(models, family):
    if family != "llava" and (sdk.IS_V0 or sdk.FRAMEWORK != NXDI):
        pytest.skip("needs the classes of NxDI 0.8")
    changes = {"attention_chunk_size": 64, "floor_scale": 64} if family == "llama4" else {}
    model = multimodal(models, family, **changes)
    spec = make_spec(sdk.FRAMEWORK, model, **SMALL, tp=2)
    audit_on(spec.model, [spec.framework])
    conforms(spec, model, CASES)


def test_a_quantized_multimodal_checkpoint(models, tmp_path):
    model = quantized(multimodal(models, "mistral3"), "fp8-tensor", tmp_path / "fp8")
    assert_same_logits(model)
    reference = comparing._reference(make_spec(STATIC, model))  # What `verify` compares with.
    torch.testing.assert_close(Stored("", reference).logits(prompt(7)), model.logits(prompt(7)))


def test_qwen2_vl_as_it_was_first_published(models, tmp_path):
    """The decoder's settings are at the top level, and its RoPE has the type mrope."""
    model = multimodal(models, "qwen2_vl")
    saved = read_config(model.path)
    config = saved.pop("text_config") | saved
    config.pop("rope_parameters", None)
    config |= {"rope_theta": 500.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    assert_same_logits(with_config(model, tmp_path / "flat", config))


def test_a_text_config_may_leave_its_type_out(models, tmp_path):
    model = multimodal(models, "llava")
    config = read_config(model.path)
    del config["text_config"]["model_type"]
    assert_same_logits(with_config(model, tmp_path / "untyped", config))


def test_the_two_configs_may_disagree_on_the_tie(models, tmp_path):
    for name, family in ("stored", "llava"), ("left-out", "llava_onevision"):
        model = multimodal(models, family)
        config = read_config(model.path) | {"tie_word_embeddings": False}
        config["text_config"]["tie_word_embeddings"] = True
        assert any("lm_head" in each for each in tensors_of(model.path)) == (name == "stored")
        assert_same_logits(with_config(model, tmp_path / name, config))


def test_overrides_reach_the_decoder_and_amend_its_config(models):
    model = multimodal(models, "llava")
    for changes in {"num_hidden_layers": 1}, {"text_config": {"num_hidden_layers": 1}}:
        checkpoint = read_checkpoint(model.path, changes=changes | {"eos_token_id": [3, 4]})
        expected = {"num_hidden_layers": 1, "eos_token_id": [3, 4]}
        assert checkpoint.config == model.checkpoint.config | expected
        assert checkpoint.whole_config["text_config"]["hidden_size"] == 64
        audit_on(checkpoint)  # The second layer is spare, since the user cut it off.


def test_the_decoder_can_embed(models):
    model, ids = multimodal(models, "llava"), torch.tensor([prompt(9)])
    checkpoint = replace(model.checkpoint, pooling="last")
    audit_on(checkpoint, [STATIC])
    expected = model.hf.model.language_model(ids).last_hidden_state
    torch.testing.assert_close(loaded(checkpoint)(ids).last_hidden_state, expected)


@pytest.mark.parametrize("fault", ["lacks", "holds"])
def test_the_decoder_is_audited(models, tmp_path, fault):
    model = multimodal(models, "llava")
    tensors = tensors_of(model.path)
    name = next(each for each in tensors if each.endswith("layers.1.mlp.up_proj.weight"))
    if fault == "lacks":
        del tensors[name]
    else:
        tensors[name.replace("up_proj", "image_gate")] = torch.ones(3)
    with pytest.raises(UnsupportedError, match=rf"{fault} .*layers\.1\.mlp"):
        audit_on(read_checkpoint(str(rewritten(model, tmp_path / fault, tensors))))


@pytest.mark.parametrize(
    ("model_type", "message"),
    [
        ("mllama", "attend to the image inside its decoder"),
        ("paligemma", "in both directions"),
        ("t5", "encoder-decoder model t5"),
        ("clip", "is no causal decoder"),
        ("git", "describes no decoder by itself"),
    ],
)
def test_a_model_without_a_separable_decoder_is_refused(tmp_path, model_type, message):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match=message) as refusal:
        read_checkpoint(str(tmp_path))
    assert ". " not in str(refusal.value)


@pytest.mark.parametrize("family", ["llava", "smolvlm", "qwen2_5_vl"])
def test_an_adapter_of_the_whole_model_applies_to_the_decoder(models, family):
    model = multimodal(models, family)
    targets, layers = ["q_proj", "down_proj", "qkv"], peft.adaptable(model.checkpoint, None)
    adapter = model.with_adapter("a", 1, r=2, target_modules=targets, rank_pattern={"q_proj": 3})
    decoder = copy.deepcopy(loaded(model.checkpoint))
    for name, factors in peft.read_adapter(adapter.path, layers, 8).items():
        decoder.get_submodule(name).weight.data += factors.up @ factors.down
    merged, tokens = Stored("", decoder), prompt(9)
    torch.testing.assert_close(merged.logits(tokens), adapter.logits(tokens), atol=2e-4, rtol=0)
    assert not torch.allclose(merged.logits(tokens), model.logits(tokens), atol=0.01)


def test_an_adapter_of_the_image_half_alone_is_refused(models):
    model = multimodal(models, "llava")
    adapter = model.with_adapter("vision", 1, r=2, target_modules=["fc1"])
    with pytest.raises(AdapterError, match="only the image or audio half"):
        peft.read_adapter(adapter.path, peft.adaptable(model.checkpoint, None), 8)
