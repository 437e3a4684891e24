"""Replaces the layers of a Hugging Face model that a static graph needs in another form."""

from __future__ import annotations

import functools
import json
from dataclasses import asdict
from typing import Any

import torch

from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.static import latent, recurrent, stacking
from vllm_neuron.model.architecture import skeleton
from vllm_neuron.model.checkpoint import Checkpoint


def prepare(model: Any, spec: Spec) -> Any:
    """Changes the model in place, and returns it. It need not have its weights."""
    return _prepare(model, spec.task.generates, _replaces_experts(spec))


def prepared_skeleton(spec: Spec) -> Any:
    """Returns the prepared model on the meta device. It is shared, so callers only read it."""
    fields = json.dumps(asdict(spec.model), default=str)
    return _cached_skeleton(fields, spec.dtype, _replaces_experts(spec))


def _replaces_experts(spec: Spec) -> bool:
    """On the host, the model's own code already computes only the experts that are picked."""
    return bool(spec.quantization) or not spec.cpu


def _prepare(model: Any, generates: bool, replaces_experts: bool) -> Any:
    if replaces_experts:
        stacking.make_static(model)
    if generates:
        recurrent.adopt(model)
        latent.adopt(model)
    return model


@functools.lru_cache(maxsize=4)
def _cached_skeleton(fields: str, dtype: str, replaces_experts: bool) -> Any:
    checkpoint = Checkpoint(**json.loads(fields))
    model = skeleton(checkpoint, getattr(torch, dtype))
    return _prepare(model, checkpoint.task.generates, replaces_experts)
