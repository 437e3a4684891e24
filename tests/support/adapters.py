"""Adapters that PEFT itself makes, saves and applies."""

import copy

import peft
import torch

from tests.support.models import Model

EVERYTHING = ["all-linear", "embed_tokens", "experts", "lm_head"]
ENDS = ["embed_tokens", "lm_head"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def adapted(model, folder, seed=0, hf=None, **settings):
    """Returns PEFT's model unmerged, since merging a tied head would change the embedding too."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": []} | settings)
    made = peft.get_peft_model(hf or copy.deepcopy(model.hf), config)
    for name, each in made.named_parameters():
        if "lora_" in name:
            each.data.normal_(std=0.1)
    made.save_pretrained(folder)
    return Model(folder, made)


def of_experts(model, folder, seed=0, **settings):
    """PEFT adapts whichever layout this transformers has."""
    if any(name.endswith("experts.down_proj") for name in model.hf.state_dict()):
        return adapted(model, folder, seed, **{"target_parameters": STACKS} | settings)
    return adapted(
        model, folder, seed, **settings | {"target_modules": r".*experts\.\d+\.(w\d|\w+_proj)"}
    )
