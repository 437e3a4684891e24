"""The model of a part and its weights, which model/weights/loader.py reads one tensor at a time."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.static.graph.parallel import stage
from vllm_neuron.model import draft_heads
from vllm_neuron.model.weights import head_weights, loader
from vllm_neuron.model.weights.lazy import Lazy


def empty_model(spec: GraphSpec) -> Any:
    """Returns the model with its parameters on the meta device, and its buffers real."""
    model = loader.empty_model(spec.model, getattr(torch, spec.dtype))
    with loader.parameters_on_meta():
        return draft_heads.attached(model, spec.draft_head)


def stream(
    model: Any, spec: GraphSpec, copied: Container[str] = ()
) -> Iterator[tuple[list[str], Tensor]]:
    """Yields each tensor of the model's state, with all the names that are tied to it.

    ``copied`` names the layers or the parameters that the caller will copy, and not keep.
    """
    return loader.stream(model, spec.model, copied, stage.owns(spec), _of_head(model, spec))


def fill(model: Any, spec: GraphSpec) -> Any:
    """Reads the checkpoint's weights into a model from ``empty_model``, and returns the model.

    A pipeline's stage reads and keeps only its own layers.
    """
    loader.fill(model, spec.model, stage.owns(spec), _of_head(model, spec))
    return stage.keep_own_layers(model, spec)


def _of_head(model: Any, spec: GraphSpec) -> dict[str, Lazy]:
    if not spec.draft_head:
        return {}
    tensors = head_weights.tensors(draft_heads.of(model), spec.draft_head, spec.model)
    return {f"{draft_heads.NAME}.{name}": each for name, each in tensors.items()}
