"""An adapter that PEFT saved is served as PEFT applies it, or is refused by name."""

import copy
import json

import peft
import pytest
import torch

from vllm_neuron.errors import AdapterError
from vllm_neuron.model.peft import read_adapter

LAYERS = {"proj": (8, 8)}


def saved(folder, **settings):
    """Returns a layer's first weight, and the layer with an adapter that it saved in the folder."""
    torch.manual_seed(0)
    base = torch.nn.ModuleDict({"proj": torch.nn.Linear(8, 8, bias=False)})
    config = peft.LoraConfig(r=2, target_modules=["proj"], **settings)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    with torch.no_grad():
        for name, each in model.named_parameters():
            if "lora_" in name:
                each += torch.randn_like(each)  # This stands for training.
    model.save_pretrained(folder)
    return base["proj"].weight, model.eval().proj


def edit(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "start", [True, False, "gaussian", "Gaussian", "eva", "orthogonal", "mica", "MiCA", "nora"]
)
def test_initialisations_that_leave_the_base_alone(tmp_path, start):
    weight, adapted = saved(tmp_path, init_lora_weights=start)
    down, up = read_adapter(str(tmp_path), LAYERS, 2)["proj"]
    inputs = torch.randn(3, 8)
    torch.testing.assert_close(inputs @ (weight + up @ down).T, adapted(inputs))


@pytest.mark.parametrize("start", ["olora", "OLoRA", "pissa", "pissa_niter_2"])
def test_initialisations_that_change_the_base(tmp_path, start):
    weight, adapted = saved(tmp_path, init_lora_weights=start)
    assert not torch.equal(weight, adapted.base_layer.weight)
    with pytest.raises(AdapterError, match=f"init_lora_weights={start}"):
        read_adapter(str(tmp_path), LAYERS, 2)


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
def test_what_is_not_known_to_be_harmless_is_refused(tmp_path, key, value):
    saved(tmp_path)
    edit(tmp_path, **{key: None})
    read_adapter(str(tmp_path), LAYERS, 2)
    edit(tmp_path, **{key: value})
    with pytest.raises(AdapterError, match=f"it uses {key}"):
        read_adapter(str(tmp_path), LAYERS, 2)
