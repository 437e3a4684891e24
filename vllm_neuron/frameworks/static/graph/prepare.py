"""Replaces the layers of a Hugging Face model that a static graph needs in another form."""

from __future__ import annotations

import functools
import json
from dataclasses import asdict
from typing import Any

import torch

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.static.graph.attention import cross, mla
from vllm_neuron.frameworks.static.graph.layers import moe_weights, recurrent
from vllm_neuron.frameworks.static.graph.layers.moe import Method
from vllm_neuron.model import draft_heads
from vllm_neuron.model.architecture import meta_model, shared_meta_model
from vllm_neuron.model.checkpoint import Checkpoint, DraftHead
from vllm_neuron.model.peft import EXPERTS


def prepare(model: Any, spec: GraphSpec) -> Any:
    """Changes the model in place, and returns it. It need not have its weights."""
    return _prepare(model, spec.task.generates, expert_method(spec))


def prepared_meta_model(spec: GraphSpec) -> Any:
    """Returns the prepared model on the meta device. It is shared, so callers keep its shapes."""
    head = spec.draft_head and json.dumps(asdict(spec.draft_head), default=str)
    return _cached_meta_model(spec.model.as_json(), head, spec.dtype, expert_method(spec))


def expert_method(spec: GraphSpec) -> Method | None:
    """Returns how experts are computed, or None if the model's own code does it."""
    # That code already computes only the picked experts, but needs float weights and no adapters.
    if spec.cpu:
        return Method.LOOP if spec.quantization or EXPERTS in (spec.lora_modules or ()) else None
    # Gathers of 8-bit experts have taken a hundred times as long as their size explains.
    return Method.ALL if spec.plain_graphs or spec.quantization else Method.FASTEST


def _prepare(model: Any, generates: bool, method: Method | None) -> Any:
    if method:
        moe_weights.make_static(model, method)
    if generates:
        recurrent.patch(model)
        mla.patch(model)
        cross.patch(model)
    return model


@functools.lru_cache(maxsize=4)
def _cached_meta_model(
    target: str, draft_head: str | None, dtype: str, method: Method | None
) -> Any:
    checkpoint, head = Checkpoint(**json.loads(target)), json.loads(draft_head or "{}")
    model, kind = None, getattr(torch, dtype)
    if method and checkpoint.config["model_type"] in moe_weights.TYPES_UNDER_TRANSFORMERS_4:
        model = moe_weights.static_copy(shared_meta_model(checkpoint), kind, method)
    if model is None:
        model = meta_model(checkpoint, kind)
    if head:
        draft = head["draft"] and Checkpoint(**head["draft"])
        with torch.device("meta"):
            draft_heads.attached(model, DraftHead(**head | {"draft": draft}))
    return _prepare(model, checkpoint.task.generates, method)
