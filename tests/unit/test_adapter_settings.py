"""An adapter that PEFT saved is served as PEFT applies it, or is refused by name."""

import copy
import json

import peft
import pytest
import safetensors.torch
import torch
import transformers

from tests.support.architectures import NEWER_ARCHITECTURES
from tests.support.models import Model, prompt
from vllm_neuron.errors import AdapterError
from vllm_neuron.model.peft import adaptable, read_adapter

LAYER = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def layers(llama):
    return adaptable(llama.checkpoint, None)


def saved(folder, **settings):
    """Returns a layer's first weight, and the layer with an adapter that it saved in the folder."""
    torch.manual_seed(0)
    base = torch.nn.Linear(64, 64, bias=False)
    for name in reversed(LAYER.split(".")):
        base = torch.nn.ModuleDict({name: base})
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], **settings)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    with torch.no_grad():
        for name, each in model.named_parameters():
            if "lora_" in name:
                each += torch.randn_like(each)  # This stands for training.
    model.save_pretrained(folder)
    return base.get_submodule(LAYER).weight, model.eval().get_base_model().get_submodule(LAYER)


def edit(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "start", [True, False, "gaussian", "Gaussian", "eva", "orthogonal", "mica", "MiCA", "nora"]
)
def test_initialisations_that_leave_the_base_alone(layers, tmp_path, start):
    weight, adapted = saved(tmp_path, init_lora_weights=start)
    down, up = read_adapter(str(tmp_path), layers, 2)[LAYER]
    inputs = torch.randn(3, 64)
    torch.testing.assert_close(
        inputs @ (weight + up @ down).T, adapted(inputs), atol=1e-3, rtol=1e-5
    )


@pytest.mark.parametrize("start", ["olora", "OLoRA", "pissa", "pissa_niter_2"])
def test_initialisations_that_change_the_base(layers, tmp_path, start):
    weight, adapted = saved(tmp_path, init_lora_weights=start)
    assert not torch.equal(weight, adapted.base_layer.weight)
    with pytest.raises(AdapterError, match=f"init_lora_weights={start}"):
        read_adapter(str(tmp_path), layers, 2)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("init_lora_weights", each) for each in ("astra", "lora_ga", "corda", "loftq", "new")),
        ("bias", "all"),
        ("use_dora", True),
        ("kasa_config", {"beta": 1}),
        ("use_bdlora", {"nblocks": 2}),
        ("setting_of_a_later_peft", 1),
    ],
)
def test_what_is_not_known_to_be_harmless_is_refused(layers, tmp_path, key, value):
    saved(tmp_path)
    edit(tmp_path, **{key: None})
    read_adapter(str(tmp_path), layers, 2)
    edit(tmp_path, **{key: value})
    with pytest.raises(AdapterError, match=f"it uses {key}"):
        read_adapter(str(tmp_path), layers, 2)


def assert_as_peft(model, folder, reference):
    """The base model with the adapter's factors gives the logits of ``reference``."""
    merged, tokens = copy.deepcopy(model.hf), prompt(9)
    for name, (down, up) in read_adapter(
        str(folder), adaptable(model.checkpoint, None), 16
    ).items():
        layer = merged.get_submodule(name)
        is_linear = isinstance(layer, torch.nn.Linear)
        layer.weight.data += up @ down if is_linear else (up @ down).T
    expected = Model("", reference).logits(tokens)
    torch.testing.assert_close(Model("", merged).logits(tokens), expected, atol=2e-3, rtol=0)
    assert not torch.allclose(model.logits(tokens), expected, atol=0.01)


def trained(adapted):
    with torch.no_grad():
        for each in adapted.parameters():
            each += 0.05 * torch.randn_like(each) * each.requires_grad
    return adapted


def adapt(model, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"]} | settings)
    return peft.get_peft_model(copy.deepcopy(model.hf), config)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "exclude_modules": ["k_proj"], "task_type": "CAUSAL_LM"},
        {"use_rslora": True, "lora_alpha": 5, "lora_dropout": 0.5},
        {"layers_to_transform": 0, "layers_pattern": "layers"},
        {
            "rank_pattern": {"q_proj": 2, r"^model.layers.1.*down_proj": 6},
            "alpha_pattern": {"down_proj": 3, "0.self_attn.q_proj": 20},
            "use_rslora": True,
        },
        {"ensure_weight_tying": True},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.filterwarnings("ignore")
def test_settings_that_are_applied(llama, tmp_path, settings):
    trained(adapt(llama, **settings)).save_pretrained(tmp_path)
    assert_as_peft(
        llama, tmp_path, peft.PeftModel.from_pretrained(copy.deepcopy(llama.hf), tmp_path)
    )


@pytest.mark.filterwarnings("ignore")
def test_pissa_is_served_once_peft_has_converted_it(llama, tmp_path):
    adapted = adapt(llama, init_lora_weights="pissa", use_rslora=True)
    adapted.peft_config["default"].init_lora_weights = True
    adapted.save_pretrained(tmp_path / "start")
    adapted.peft_config["default"].init_lora_weights = "pissa"
    trained(adapted).save_pretrained(
        tmp_path / "end", path_initial_model_for_weight_conversion=str(tmp_path / "start")
    )
    assert_as_peft(llama, tmp_path / "end", adapted)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "lora_only"},
        {"modules_to_save": ["norm"]},
        {"trainable_token_indices": [0]},
        {"layer_replication": [(0, 2), (1, 2)]},
        {"alora_invocation_tokens": [0], "task_type": "CAUSAL_LM"},
        {"target_parameters": ["mlp.up_proj.weight"]},
        {"kasa_config": peft.KasaConfig()},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.filterwarnings("ignore")
def test_settings_that_are_refused(llama, tmp_path, settings):
    adapt(llama, **settings).save_pretrained(tmp_path)
    with pytest.raises(AdapterError, match=f"it uses {next(iter(settings))}"):
        read_adapter(str(tmp_path), adaptable(llama.checkpoint, None), 16)


@pytest.mark.parametrize("key", ["kasa_config", "use_bdlora", "arrow_config", "monteclora_config"])
def test_a_variant_with_no_settings_of_its_own_is_still_switched_on(layers, tmp_path, key):
    saved(tmp_path)
    edit(tmp_path, **{key: {}})
    with pytest.raises(AdapterError, match=f"it uses {key}"):
        read_adapter(str(tmp_path), layers, 2)


@pytest.mark.parametrize(
    ("model_type", "targets", "own", "stored"),
    [
        ("gpt2", ["c_attn"], "transformer.h.", "h."),
        ("llama", ["q_proj"], "model.layers.", "layers."),
        ("nemotron_h", ["q_proj", "in_proj"], "model.layers.", "backbone.layers."),
        ("nemotron_h", ["q_proj"], "model.layers.", "language_model.backbone.layers."),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_under_a_checkpoints_own_names(models, model_type, targets, own, stored):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("needs transformers 5")
    model = models.get(model_type, **NEWER_ARCHITECTURES.get(model_type, [{}])[0])
    adapter = model.with_adapter(stored, 1, r=2, target_modules=targets)
    file = f"{adapter.path}/adapter_model.safetensors"
    tensors = {
        k.replace(own, stored): v.clone() for k, v in safetensors.torch.load_file(file).items()
    }
    assert all(f"base_model.model.{stored}" in name for name in tensors)
    safetensors.torch.save_file(tensors, file)
    assert_as_peft(model, adapter.path, adapter.hf)
