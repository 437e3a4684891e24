"""Makes the module that runs a checkpoint's tower, and finds its weights."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.spec import SMALLER_TOWER, GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.static.graph.ops import KnownOperators
from vllm_neuron.model.config import DTYPE_KEYWORD
from vllm_neuron.model.weights.decoder_weights import read
from vllm_neuron.model.weights.files import Weights
from vllm_neuron.model.weights.formats import StoredFormat
from vllm_neuron.model.weights.lazy import Lazy, Random, Stored
from vllm_neuron.model.weights.loader import parameters_on_meta
from vllm_neuron.model.weights.quantized_layers import unpacked
from vllm_neuron.model.weights.validation import is_quantized
from vllm_neuron.towers.base import Tower
from vllm_neuron.towers.registry import tower_of

# Releases of transformers differ in whether a name has these parts.
_OPTIONAL = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")
# The patches of the largest graph, and of that after a fallback. For a tower of 27 layers, the
# first is about where its products and softmax alone reach the compiler's limit on instructions.
# The second keeps it by the estimate in memory/loaded_graphs.py. The host encodes a larger image.
_MOST_PATCHES = 10_240, 4_096


class Encoder(torch.nn.Module):
    """A tower's adapter, with Hugging Face's base model less its decoder."""

    def __init__(self, spec: GraphSpec) -> None:
        super().__init__()
        self.tower = tower_of(spec.model)
        self.model = self.tower.make_model(
            attn_implementation="sdpa" if spec.cpu else "eager",
            **{DTYPE_KEYWORD: getattr(torch, spec.dtype)},
        )
        graph = functools.partial(self.tower.forward, self.model)

        @functools.wraps(graph)  # NxD reads the names of a graph's inputs from this signature.
        def forward(*args: Tensor, **inputs: Tensor) -> tuple[Tensor, ...]:
            with KnownOperators():
                return (graph(*args, **inputs).float(),)

        self.forward = forward


def buckets(tower: Tower, spec: GraphSpec) -> list[int]:
    return tower.buckets(spec.max_len, _MOST_PATCHES[SMALLER_TOWER in spec.fallbacks])


def graphs(spec: GraphSpec) -> dict[str, int]:
    """Returns each graph's bucket, by its tag."""
    tower = tower_of(spec.model)
    return {f"{tower.kind}_{bucket}": bucket for bucket in buckets(tower, spec)}


def empty_model(spec: GraphSpec) -> Encoder:
    """Returns the module with its parameters on the meta device."""
    with parameters_on_meta():
        return Encoder(spec).eval()


def sources(encoder: Encoder, spec: GraphSpec) -> dict[str, Lazy]:
    """Returns the stored tensor for each weight, or raises if one is missing or does not fit."""
    # Some weights are buffers, such as those with which Gemma 4 standardizes its vectors.
    wanted = {k: v for k, v in encoder.model.state_dict().items() if v.is_floating_point()}
    if spec.model.is_random:  # The check at start may compare towers under two releases.
        return {name: Random(_OPTIONAL.sub("", name), each.shape) for name, each in wanted.items()}
    weights, path = Weights(spec.model.path), spec.model.path
    parts = tuple(f"{name}." for name, _ in encoder.model.named_children())
    named = {_OPTIONAL.sub("", encoder.tower.own_name(name)): name for name in weights}
    stored: Any = {
        key: Stored(weights, name) for key, name in named.items() if key.startswith(parts)
    }
    if spec.model.stored_format:
        stored = unpacked(stored, StoredFormat(**spec.model.stored_format), path)
    found = {}
    for name, tensor in wanted.items():
        source = stored.get(_OPTIONAL.sub("", name))
        if not source or tuple(source.shape) != tensor.shape or is_quantized(source.header()):
            text_alone = ", or --limit-mm-per-prompt with 0 for each kind" * (
                not spec.model.encoder_positions
            )
            raise UnsupportedError(
                f"{path} has no float weight {name} of the shape {list(tensor.shape)} for its "
                f"{encoder.tower.kind} tower. Use a whole checkpoint{text_alone}."
            )
        found[name] = source
    return found


def filled(spec: GraphSpec) -> Any:
    encoder = empty_model(spec)
    empty = encoder.model.state_dict()
    values = {name: read(each, empty[name].dtype) for name, each in sources(encoder, spec).items()}
    encoder.model.load_state_dict(values, strict=False, assign=True)
    return encoder
