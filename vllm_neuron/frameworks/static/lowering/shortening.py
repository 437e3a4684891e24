"""Shortens a model, so that a check of its graphs takes seconds."""

from __future__ import annotations

from dataclasses import replace

from vllm_neuron.device.spec import Spec
from vllm_neuron.model.config import load_config

_FEWEST_LAYERS = 2


def with_few_layers(spec: Spec) -> Spec:
    """Returns the Spec with the fewest layers that still include each kind of layer."""
    loaded, config = load_config(spec.model), dict(spec.model.config)
    kinds = getattr(loaded, "layer_types", None) or [None]
    dense = config.get("first_k_dense_replace") or 0
    count = max(_FEWEST_LAYERS, dense + 1, *(kinds.index(kind) + 1 for kind in set(kinds)))
    if config.get("num_kv_shared_layers"):  # The layers that share a cache repeat all the kinds.
        config["num_kv_shared_layers"], count = count, 2 * count
    if count >= loaded.num_hidden_layers or spec.stages:
        return spec
    for key, value in config.items():
        is_by_layer = isinstance(value, str if key == "hybrid_override_pattern" else list)
        if is_by_layer and len(value) == loaded.num_hidden_layers:
            config[key] = value[:count]
    if by_layer := config.get("per_layer_config"):
        config["per_layer_config"] = {at: each for at, each in by_layer.items() if int(at) < count}
    config[loaded.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = count
    return replace(spec, model=replace(spec.model, config=config))
