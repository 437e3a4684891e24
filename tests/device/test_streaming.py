"""Weights are read one tensor at a time, also where transformers 5 renames or merges them."""

import json
import weakref
from pathlib import Path

import pytest
import torch

from tests.device.test_stored_formats import loaded, needs_5
from tests.support.architectures import EXPERTS, HEAD
from tests.support.quantized import quantized, rewritten, tensors_of
from vllm_neuron.model.weights import loader
from vllm_neuron.model.weights.files import Weights
from vllm_neuron.settings.checkpoint import read_checkpoint

# With more than ten experts, the order of their names is not the order of their numbers.
CONVERTED = {
    "mixtral": {"num_local_experts": 12},
    "qwen3_moe": EXPERTS | HEAD | {"num_experts": 12},
    "gpt_neox": {"num_key_value_heads": ...},
    "granitemoe": {"num_local_experts": 3},
}


@pytest.fixture(autouse=True)
def never_whole(monkeypatch):
    monkeypatch.setattr(loader, "_through_transformers", lambda *_: pytest.fail("Not streamed."))


def assert_streams(model):
    torch.testing.assert_close(
        loaded(model.checkpoint).state_dict(), model.hf.state_dict(), atol=0, rtol=0
    )


@pytest.mark.parametrize("model_type", CONVERTED)
def test_converted_names_are_streamed(models, model_type):
    assert_streams(models.get(model_type, **CONVERTED[model_type]))


@needs_5
def test_any_other_conversion_runs_through_transformers_own_converter(models):
    """This model's checkpoints fuse projections that the model keeps apart."""
    model = models.get("hrm_text", head_dim=16, num_key_value_heads=...)
    assert len(tensors_of(model.path)) < len(model.hf.state_dict())
    assert_streams(model)


def test_the_first_spelling_of_layer_norms_is_streamed(models, tmp_path):
    model = models.get("bert", is_decoder=True, pad_token_id=0)
    tensors = tensors_of(model.path)
    old = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): t for name, t in tensors.items()}
    assert old.keys() != tensors.keys()
    ours = loaded(read_checkpoint(str(rewritten(model, tmp_path / "old", old))))
    torch.testing.assert_close(ours.state_dict(), model.hf.state_dict(), atol=0, rtol=0)


def test_the_stream_keeps_no_tensor_that_it_has_given(models, tmp_path):
    model = quantized(models.get("mixtral", **CONVERTED["mixtral"]), "fp8-block", tmp_path / "fp8")
    checkpoint, given = model.checkpoint, []
    for _, tensor in loader.stream(loader.empty_model(checkpoint, torch.bfloat16), checkpoint):
        assert tensor.dtype == torch.bfloat16
        given.append(weakref.ref(tensor))
        assert [each() is not None for each in given].count(True) == 1
    assert len(given) == len(model.hf.state_dict())


def test_a_tensor_may_start_at_any_byte_of_its_file(tmp_path):
    """Files from before safetensors padded its header have tensors at odd addresses."""
    values = torch.arange(6.0).view(2, 3)
    header = json.dumps({"w": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}).encode()
    header += b" " * (1 - len(header) % 2)
    data = len(header).to_bytes(8, "little") + header + values.numpy().tobytes()
    Path(tmp_path, "model.safetensors").write_bytes(data)
    assert torch.equal(Weights(str(tmp_path)).apart("w"), values)
