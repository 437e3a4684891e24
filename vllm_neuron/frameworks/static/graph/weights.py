"""The model of a part and its weights, which model/weights/loader.py reads one tensor at a time."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.static.graph.parallel import stage
from vllm_neuron.model.weights import loader


def empty_model(spec: GraphSpec) -> Any:
    """Returns the model with its parameters on the meta device, and its buffers real."""
    return loader.empty_model(spec.model, getattr(torch, spec.dtype))


def stream(
    model: Any, spec: GraphSpec, copied: Container[str] = ()
) -> Iterator[tuple[list[str], Tensor]]:
    """Yields each tensor of the model's state, with all the names that are tied to it.

    ``copied`` names the layers or the parameters that the caller will copy, and not keep.
    """
    return loader.stream(model, spec.model, copied, stage.owns(spec))


def fill(model: Any, spec: GraphSpec) -> Any:
    """Reads the checkpoint's weights into a model from ``empty_model``, and returns the model.

    A pipeline's stage reads and keeps only its own layers.
    """
    return stage.keep_own_layers(loader.fill(model, spec.model, stage.owns(spec)), spec)
