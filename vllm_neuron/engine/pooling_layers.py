"""Loads the small layers that follow a pooled vector. They run on the host, in float32."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model import activations
from vllm_neuron.model.activations import Activation
from vllm_neuron.model.architecture import meta_model
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config
from vllm_neuron.model.weights.decoder_weights import lazy_tensors
from vllm_neuron.model.weights.lazy import Lazy, Stored
from vllm_neuron.settings import pooling, sentence_modules

normalized = partial(functional.normalize, dim=-1)


def load(checkpoint: Checkpoint, model_config: Any) -> list[Activation]:
    """Returns the layers in order. The checkpoint must have been downloaded."""
    if checkpoint.label_tokens:
        return [_label_head(checkpoint, checkpoint.label_tokens)]
    return [] if checkpoint.classifier else _dense_layers(checkpoint, model_config)


def _dense_layers(checkpoint: Checkpoint, model_config: Any) -> list[Activation]:
    modules = sentence_modules.listed(model_config)
    # A Normalize after the last Dense is left to each request, which may cut the vector first.
    while modules and modules[-1].kind != "Dense":
        modules.pop()
    layers: list[Activation] = []
    width = load_config(checkpoint).hidden_size if modules else 0
    for module in modules:
        if module.kind == "Normalize":
            layers.append(normalized)
        elif module.kind == "Dense":
            weight, bias = _dense_weights(module, model_config, width)
            width = len(weight)
            layers.append(partial(functional.linear, weight=weight, bias=bias))
            layers.append(activations.named(module.activation))
    return layers


def _dense_weights(
    module: sentence_modules.Module, model_config: Any, width: int
) -> tuple[Tensor, Tensor | None]:
    stored = {}
    if file := sentence_modules.fetch(model_config, f"{module.folder}/model.safetensors"):
        stored = safetensors.torch.load_file(file)
    elif file := sentence_modules.fetch(model_config, f"{module.folder}/pytorch_model.bin"):
        stored = torch.load(file, map_location="cpu", weights_only=True)
    outputs = module.settings.get("out_features")
    wanted: dict[str, tuple[int | None, ...]] = {"linear.weight": (outputs, width)}
    if module.settings.get("bias", True):
        wanted["linear.bias"] = (outputs,)
    if {name: tuple(each.shape) for name, each in stored.items()} != wanted:
        raise UnsupportedError(
            f"The Dense module {module.folder} of {model_config.model} lacks the weights of a "
            f"layer from {width} to {outputs} values, so use a whole checkpoint of one revision."
        )
    bias = stored.get("linear.bias")
    return stored["linear.weight"].float(), None if bias is None else bias.float()


def _label_head(checkpoint: Checkpoint, tokens: list[int]) -> Activation:
    """Returns the rows of the language model's output head that give these tokens' logits."""
    model = meta_model(replace(checkpoint, pooling=None))
    head, stored = model.get_output_embeddings(), lazy_tensors(checkpoint)
    wanted = model.state_dict(keep_vars=True)

    def rows(parameter: Tensor) -> Tensor:
        tied = [name for name, each in wanted.items() if each is parameter]
        names = [*reversed(tied), *(name.partition(".")[2] for name in tied)]
        if not (found := [stored[name] for name in names if name in stored]):
            raise UnsupportedError(
                f"{checkpoint.path} has no {tied[-1]} for classifier_from_token to read, so "
                "remove that setting if the checkpoint has been converted to a classifier."
            )
        picked = _rows(found[0], tokens)
        return picked[1:] - picked[:1] if pooling.subtracts_labels(checkpoint) else picked

    bias = None if head.bias is None else rows(head.bias)
    return partial(functional.linear, weight=rows(head.weight), bias=bias)


def _rows(tensor: Lazy, indices: list[int]) -> Tensor:
    if isinstance(tensor, Stored):  # The whole head may take gigabytes.
        return torch.stack([tensor.at(index).read(torch.float32) for index in indices])
    return tensor.read(torch.float32)[indices]
