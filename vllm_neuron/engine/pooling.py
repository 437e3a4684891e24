"""Serves the requests of a model that embeds or classifies, on both engines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from vllm_neuron.compat import versions
from vllm_neuron.core.media import Media
from vllm_neuron.core.pooling import Prompt
from vllm_neuron.core.stepper import Stepper
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model import activations
from vllm_neuron.model.activations import Activation
from vllm_neuron.model.architecture import meta_model
from vllm_neuron.model.checkpoint import Checkpoint, Task
from vllm_neuron.model.config import load_config
from vllm_neuron.model.weights.decoder_weights import lazy_tensors
from vllm_neuron.model.weights.lazy import Lazy, Stored
from vllm_neuron.settings import pooling, sentence_modules
from vllm_neuron.towers.registry import modalities_of

_normalized = partial(functional.normalize, dim=-1)


def supported_tasks(spec: Spec) -> tuple[str, ...]:
    """Returns vLLM's names of the tasks that the model serves. vLLM opens its routes by them."""
    from vllm.tasks import POOLING_TASKS

    if spec.takes_media and modalities_of(spec.model) == ["audio"] and spec.task.generates:
        return ("transcription",) if spec.model.encoder_positions else ("generate", "transcription")
    scores = "score" in POOLING_TASKS and pooling.has_one_label(spec.model)
    return (spec.task.value, "score") if scores else (spec.task.value,)


def check(params: Any, prompt: list[int], model_config: Any) -> None:
    """Raises ValueError if a request's PoolingParams cannot be served as they are."""
    _second_text(params, prompt)
    if params.dimensions and params.dimensions > (size := model_config.embedding_size):
        raise ValueError(f"This model's embeddings have {size} dimensions. Ask for no more.")


class Pooler:
    """Runs prompts on the device, and makes each one's embedding or scores of its result."""

    def __init__(self, checkpoint: Checkpoint, model_config: Any) -> None:
        self._task, self._settings = checkpoint.task, model_config.pooler_config
        self._layers = _host_layers(checkpoint, model_config)
        self._activation: activations.Activation = _normalized
        self._saved_width: int | None = None
        if self._task is Task.EMBED:
            self._saved_width = sentence_modules.settings(model_config).get("truncate_dim")
        else:
            self._activation = pooling.activation(checkpoint, model_config)

    def run(
        self, stepper: Stepper, requests: Sequence[tuple[list[int], Any, Media | None]]
    ) -> list[Tensor | Exception]:
        """Takes prompts with their PoolingParams and media. Returns outputs or errors."""
        prompts = [
            Prompt(list(tokens), () if versions.IS_V0 else _second_text(params, tokens), media)
            for tokens, params, media in requests
        ]
        results = stepper.embed(prompts)
        return [
            each if isinstance(each, Exception) else self._output(torch.from_numpy(each), params)
            for each, (_, params, _) in zip(results, requests, strict=True)
        ]

    def _output(self, values: Tensor, params: Any) -> Tensor:
        if self._task is not Task.TOKEN_CLASSIFY:
            values = values[0]
        for layer in self._layers:
            values = layer(values)
        if self._task is Task.EMBED:
            values = values[: params.dimensions]
        else:
            # vLLM has renamed logit_bias to logit_mean. Both are subtracted.
            values = values - (self._setting("logit_mean") or self._setting("logit_bias") or 0)
            values = values / (self._setting("logit_sigma") or 1)
        if self._is_activated(params):
            values = self._activation(values)
        # sentence-transformers cuts a vector to its truncate_dim after it has normalised it.
        return values if params.dimensions else values[: self._saved_width or None]

    def _setting(self, name: str) -> float | None:
        return getattr(self._settings, name, None)

    def _is_activated(self, params: Any) -> bool:
        # Up to vLLM 0.13, an embedding's activation has a setting of its own.
        names = ["normalize"] * (self._task is Task.EMBED) + ["use_activation"]
        choices = (getattr(each, name, None) for each in (params, self._settings) for name in names)
        return next((each for each in choices if each is not None), True)


def _second_text(params: Any, prompt: list[int]) -> tuple[int, ...]:
    """Returns where the tokens of type 1 start and end. Before vLLM 0.35, only the start comes."""
    given = (params.extra_kwargs or {}).get("compressed_token_type_ids")
    if given is None:
        return ()
    span = tuple(given) if isinstance(given, list | tuple) else (given, len(prompt))
    if len(span) != 2 or not all(isinstance(each, int) and each >= 0 for each in span):
        raise ValueError(
            f"compressed_token_type_ids must say where a pair's second text lies, not {given!r}."
        )
    return span


def _host_layers(checkpoint: Checkpoint, model_config: Any) -> list[Activation]:
    """Loads the small layers that follow a pooled vector, in float32, from downloaded files."""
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
            layers.append(_normalized)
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
