"""Makes a checkpoint's vision tower, and finds its weights."""

from __future__ import annotations

import re
from typing import Any

import torch
import transformers

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.static.graph.encoders.patch_lists import PixtralTower, QwenTower
from vllm_neuron.frameworks.static.graph.encoders.tiles import TileTower
from vllm_neuron.model import vision
from vllm_neuron.model.weights.decoder_weights import read
from vllm_neuron.model.weights.files import Weights
from vllm_neuron.model.weights.formats import StoredFormat
from vllm_neuron.model.weights.lazy import Lazy, Stored
from vllm_neuron.model.weights.loader import parameters_on_meta
from vllm_neuron.model.weights.quantized_layers import unpacked
from vllm_neuron.model.weights.random_weights import Random
from vllm_neuron.model.weights.validation import is_quantized

_DECODERS = "language_model", "text_model"
# Releases of transformers differ in whether a name has these parts.
_OPTIONAL = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")


def with_random_weights(spec: GraphSpec) -> Any:
    config, dtype = vision.whole_config(spec.model), getattr(torch, spec.dtype)
    # The decoder is dropped below, so it is made as small as it can be.
    config.get_text_config().update({"num_hidden_layers": 0, "vocab_size": 2, "pad_token_id": None})
    attention = "sdpa" if spec.cpu else "eager"
    model = transformers.AutoModel.from_config(
        config, torch_dtype=dtype, attn_implementation=attention
    )
    for name in set(_DECODERS) & set(model._modules):
        delattr(model, name)
    if config.model_type in vision.TILED:
        return TileTower(model, dtype).eval()
    facts = vision.Vision.of(spec.model)
    tower = QwenTower if config.model_type in vision.QWEN else PixtralTower
    return tower(model, dtype, facts.merge, min(spec.max_len, facts.most_tokens)).eval()


def empty_model(spec: GraphSpec) -> Any:
    """Returns the tower with its parameters on the meta device."""
    with parameters_on_meta():
        return with_random_weights(spec)


def sources(tower: Any, spec: GraphSpec) -> dict[str, Lazy]:
    """Returns the stored tensor for each parameter, or raises if one is missing or does not fit."""
    if spec.model.is_random:  # The check at start may compare towers under two releases.
        parameters = tower.model.named_parameters()
        return {name: Random(_OPTIONAL.sub("", name), each.shape) for name, each in parameters}
    weights, path = Weights(spec.model.path), spec.model.path
    parts = tuple(f"{name}." for name, _ in tower.model.named_children())
    named = {_OPTIONAL.sub("", name): name for name in weights}
    stored: Any = {
        key: Stored(weights, name) for key, name in named.items() if key.startswith(parts)
    }
    if spec.model.stored_format:
        stored = unpacked(stored, StoredFormat(**spec.model.stored_format), path)
    found = {}
    for name, parameter in tower.model.named_parameters():
        source = stored.get(_OPTIONAL.sub("", name))
        if not source or tuple(source.shape) != parameter.shape or is_quantized(source.header()):
            raise UnsupportedError(
                f"{path} has no float weight {name} of the shape {list(parameter.shape)} for its "
                """vision tower. Use a whole checkpoint, or --limit-mm-per-prompt '{"image": 0}'."""
            )
        found[name] = source
    return found


def filled(spec: GraphSpec) -> Any:
    tower = empty_model(spec)
    for name, source in sources(tower, spec).items():
        owner, _, leaf = name.rpartition(".")
        values = read(source, tower.model.get_parameter(name).dtype)
        setattr(tower.model.get_submodule(owner), leaf, torch.nn.Parameter(values, False))
    return tower
