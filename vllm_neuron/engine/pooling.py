"""Serves the requests of a model that embeds or classifies, on both engines."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vllm_neuron.compat import versions
from vllm_neuron.core.stepper import Stepper
from vllm_neuron.device.spec import Spec
from vllm_neuron.engine import pooling_layers
from vllm_neuron.model import activations
from vllm_neuron.model.checkpoint import Checkpoint, Task
from vllm_neuron.settings import pooling, sentence_modules


def supported_tasks(spec: Spec) -> tuple[str, ...]:
    """Returns vLLM's names of the tasks that the model serves. vLLM opens its routes by them."""
    from vllm.tasks import POOLING_TASKS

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
        self._layers = pooling_layers.load(checkpoint, model_config)
        self._activation: activations.Activation = pooling_layers.normalized
        self._saved_width: int | None = None
        if self._task is Task.EMBED:
            self._saved_width = sentence_modules.settings(model_config).get("truncate_dim")
        else:
            self._activation = pooling.activation(checkpoint, model_config)

    def run(
        self, stepper: Stepper, requests: list[tuple[list[int], Any]]
    ) -> list[Tensor | Exception]:
        """Takes prompts with their PoolingParams, and returns an output or an error for each."""
        results = stepper.embed(
            [list(prompt) for prompt, _ in requests],
            [() if versions.IS_V0 else _second_text(params, prompt) for prompt, params in requests],
        )
        return [
            each if isinstance(each, Exception) else self._output(torch.from_numpy(each), params)
            for each, (_, params) in zip(results, requests, strict=True)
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
