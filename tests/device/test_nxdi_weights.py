"""What NxDI itself does with a checkpoint's tensors."""

import importlib

import pytest
import torch

from tests.device.test_audit import altered
from tests.support.devices import make_spec, opened
from tests.support.models import Model, prompt
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.nxdi import support
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.frameworks.validation import audit

SMALL = {"max_len": 64, "slots": 2}
GAIN = "layers.0.self_attn.o_proj.gain"


def assert_right(spec, model):
    with opened(spec) as device:
        (result,) = device.submit([Row(0, 0, prompt(9), Outputs.LOGITS)])()
    exact = model.logits(prompt(9))[-1]
    torch.testing.assert_close(torch.tensor(result.logits[0]), exact, atol=1e-3, rtol=0)


def test_a_registered_class_must_use_each_tensor(llama, tmp_path, monkeypatch):
    weight = GAIN.replace("gain", "weight")
    changes = {
        f"model.{weight}": lambda each: each / 4,
        f"model.{GAIN}": torch.tensor([4.0]),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
    }
    model = Model(altered(llama, tmp_path / "gain", changes), llama.hf)
    spec = make_spec(NXDI, model, **SMALL)
    table = importlib.import_module(support.REGISTRY).MODEL_TYPES
    shipped = table["llama"]["causal-lm"]

    class Forgetful(shipped):
        pass

    class Careful(shipped):
        @staticmethod
        def convert_hf_to_neuron_state_dict(weights, config):
            gain = next(each for name, each in weights.items() if name.endswith(".gain"))
            weights[weight] = weights[weight] * gain
            return shipped.convert_hf_to_neuron_state_dict(weights, config)

    monkeypatch.setitem(table, "llama", {"causal-lm": Careful})
    audit(spec)
    assert_right(spec, model)
    monkeypatch.setitem(table, "llama", {"causal-lm": Forgetful})
    with pytest.raises(UnsupportedError, match=f"holds {GAIN}.*Forgetful"), opened(spec):
        pass


def test_a_bias_that_a_registered_class_lacks_is_noticed(llama, tmp_path, monkeypatch):
    bias = "layers.1.self_attn.k_proj.bias"
    model = Model(altered(llama, tmp_path / "bias", {f"model.{bias}": torch.ones(32)}), llama.hf)
    spec = make_spec(NXDI, model, **SMALL)
    table = importlib.import_module(support.REGISTRY).MODEL_TYPES
    house = type("House", (table["llama"]["causal-lm"],), {"__module__": __name__})
    monkeypatch.setitem(table, "llama", {"causal-lm": house})
    with pytest.raises(UnsupportedError, match=f"holds {bias}"), opened(spec):
        pass


def test_an_8_bit_model_may_keep_its_tied_head_float(models):
    model = models.get("llama", tie_word_embeddings=True)
    overrides = {
        "quantized": True,
        "quantization_type": "per_channel_symmetric",
        "modules_to_not_convert": ["lm_head"],
    }
    with opened(make_spec(NXDI, model, overrides=overrides, **SMALL)) as device:
        (result,) = device.submit([Row(0, 0, prompt(9), Outputs.LOGITS)])()
    ours, exact = torch.tensor(result.logits[0]), model.logits(prompt(9))[-1]
    assert torch.cosine_similarity(ours, exact, dim=0) > 0.99


def test_a_tied_weight_may_be_stored_under_the_name_of_the_head(models, tmp_path):
    tied = models.get("llama", tie_word_embeddings=True)
    changes = {"model.embed_tokens.weight": None, "lm_head.weight": tied.hf.lm_head.weight.data}
    model = Model(altered(tied, tmp_path / "head", changes), tied.hf)
    audit(spec := make_spec(NXDI, model, **SMALL))
    assert_right(spec, model)


@pytest.mark.parametrize(
    ("model_type", "dtype", "kind", "kept", "is_file"),
    [
        ("llama", "int8", "per_channel", None, False),
        ("llama", "int8", "per_tensor", None, True),
        ("qwen2", "int8", "per_tensor", None, False),
        ("qwen3", "f8e4m3", "per_channel", ["lm_head", "layers.0.self_attn"], False),
    ],
)
def test_the_8_bit_checkpoints_that_nxdi_writes_pass(
    models, tmp_path, model_type, dtype, kind, kept, is_file
):
    overrides = {
        "quantized": True,
        "quantization_dtype": dtype,
        "quantization_type": f"{kind}_symmetric",
        "modules_to_not_convert": kept,
        "quantized_checkpoints_path": str(path := tmp_path / "8.pt" if is_file else tmp_path),
    }
    model = models.get(model_type, tie_word_embeddings=True)
    spec = make_spec(NXDI, model, overrides=overrides)
    importlib.import_module("vllm_neuron.frameworks.nxdi.load").quantize(spec.target, path)
    assert any(tmp_path.iterdir())
    audit(spec)
