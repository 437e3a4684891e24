"""Makes the module that runs a checkpoint's tower, and finds its weights."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
import transformers
from torch import Tensor

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.static.graph.ops import KnownOperators
from vllm_neuron.model.weights.decoder_weights import read
from vllm_neuron.model.weights.files import Weights
from vllm_neuron.model.weights.formats import StoredFormat
from vllm_neuron.model.weights.lazy import Lazy, Random, Stored
from vllm_neuron.model.weights.loader import parameters_on_meta
from vllm_neuron.model.weights.quantized_layers import unpacked
from vllm_neuron.model.weights.validation import is_quantized
from vllm_neuron.towers.registry import tower_of

# Releases of transformers differ in whether a name has these parts.
_OPTIONAL = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")


class Encoder(torch.nn.Module):
    """A tower's adapter, with Hugging Face's base model less its decoder."""

    def __init__(self, spec: GraphSpec) -> None:
        super().__init__()
        self.tower = tower_of(spec.model)
        # The decoder is dropped below, so it is made as small as it can be.
        smallest = {"num_hidden_layers": 0, "vocab_size": 2, "pad_token_id": None}
        self.tower.config.get_text_config().update(smallest)
        self.model = transformers.AutoModel.from_config(
            self.tower.config,
            torch_dtype=getattr(torch, spec.dtype),
            attn_implementation="sdpa" if spec.cpu else "eager",
        )
        delattr(self.model, self.tower.decoder_name)
        graph = functools.partial(self.tower.forward, self.model)

        @functools.wraps(graph)  # NxD reads the names of a graph's inputs from this signature.
        def forward(*args: Tensor, **inputs: Tensor) -> tuple[Tensor, ...]:
            with KnownOperators():
                return (graph(*args, **inputs).float(),)

        self.forward = forward


def graphs(spec: GraphSpec) -> dict[str, int]:
    """Returns each graph's bucket, by its tag."""
    return {f"vision_{bucket}": bucket for bucket in tower_of(spec.model).buckets(spec.max_len)}


def empty_model(spec: GraphSpec) -> Encoder:
    """Returns the module with its parameters on the meta device."""
    with parameters_on_meta():
        return Encoder(spec).eval()


def sources(encoder: Encoder, spec: GraphSpec) -> dict[str, Lazy]:
    """Returns the stored tensor for each parameter, or raises if one is missing or does not fit."""
    if spec.model.is_random:  # The check at start may compare towers under two releases.
        parameters = encoder.model.named_parameters()
        return {name: Random(_OPTIONAL.sub("", name), each.shape) for name, each in parameters}
    weights, path = Weights(spec.model.path), spec.model.path
    parts = tuple(f"{name}." for name, _ in encoder.model.named_children())
    named = {_OPTIONAL.sub("", name): name for name in weights}
    stored: Any = {
        key: Stored(weights, name) for key, name in named.items() if key.startswith(parts)
    }
    if spec.model.stored_format:
        stored = unpacked(stored, StoredFormat(**spec.model.stored_format), path)
    found = {}
    for name, parameter in encoder.model.named_parameters():
        source = stored.get(_OPTIONAL.sub("", name))
        if not source or tuple(source.shape) != parameter.shape or is_quantized(source.header()):
            raise UnsupportedError(
                f"{path} has no float weight {name} of the shape {list(parameter.shape)} for its "
                """vision tower. Use a whole checkpoint, or --limit-mm-per-prompt '{"image": 0}'."""
            )
        found[name] = source
    return found


def filled(spec: GraphSpec) -> Any:
    encoder = empty_model(spec)
    for name, source in sources(encoder, spec).items():
        owner, _, leaf = name.rpartition(".")
        values = read(source, encoder.model.get_parameter(name).dtype)
        setattr(encoder.model.get_submodule(owner), leaf, torch.nn.Parameter(values, False))
    return encoder
