"""Makes a Hugging Face model attend through our attention backend."""

from __future__ import annotations

import inspect
from typing import Any

import transformers
from torch import Tensor

from vllm_neuron.frameworks.static.graph.attention.backend import Scoring
from vllm_neuron.frameworks.static.graph.attention.dense import DenseAttention
from vllm_neuron.frameworks.static.graph.context import current
from vllm_neuron.model.locality import Locality

_IMPLEMENTATION = "vllm_neuron"


def patch(model: Any) -> None:
    """Has a model that uses transformers' registry of attention functions call ``attend``."""
    for module in model.modules():
        if isinstance(getattr(module, "config", None), transformers.PretrainedConfig):
            module.config._attn_implementation = _IMPLEMENTATION


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Our attention function, with the signature that transformers' AttentionInterface expects."""
    context, scale = current.get(), query.shape[3] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, options.get("softcap"), options.get("s_aux"))
    mixed = context.attention.attend(context.next_layer(), module, query, key, value, scoring)
    return mixed.transpose(1, 2).contiguous(), None


class OwnAttention(transformers.DynamicCache):
    """Gives our cache the interface of transformers' cache.

    It is for a model that computes attention in its own code, and so never calls ``attend``. Such
    code needs the dense backend's keys and values.
    """

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return _dense().exchange(current.get().next_layer(), key, value)


def own_attention_inputs(model: Any) -> dict[str, Any]:
    """Returns the extra arguments for such a model. It takes one mask for all of its layers."""
    layers = current.get().cache.layout.layers
    mask = _dense().mask(layers[0].cache.locality if layers else Locality(), False, model.dtype)
    return {"attention_mask": mask, **cache_inputs(model, OwnAttention())}


def cache_inputs(model: Any, cache: OwnAttention) -> dict[str, Any]:
    """transformers 5.25 has renamed the argument, and is going to ignore its old name."""
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_renamed else "past_key_values": cache, "use_cache": True}


def _dense() -> DenseAttention:
    backend = current.get().attention
    assert isinstance(backend, DenseAttention)
    return backend


transformers.AttentionInterface.register(_IMPLEMENTATION, attend)
