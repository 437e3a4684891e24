"""The memory of a model in NxDI and in TNX, which split layers over the cores in the same way."""

from __future__ import annotations

import re
from abc import abstractmethod
from typing import Any

from vllm_neuron.device.buckets import round_up
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.holdings import Holding
from vllm_neuron.model.architecture import Shape, itemsize, skeleton
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config

TILE = 128  # Both libraries round a slot's length up to a multiple of this.
FLOAT32 = 4
_ATTENTION_OUTPUTS = "o_proj", "out_proj"
SPLIT_BY_INPUT = (*_ATTENTION_OUTPUTS, "down_proj", "w2")
_ROUTER = re.compile(r"\.(gate|router|router\.layer)$")


def share(size: int, pieces: int) -> int:
    """The libraries pad a size that the cores cannot divide."""
    return -(-size // pieces)


def slot_length(part: Spec) -> int:
    return round_up(part.max_len + part.verify_width, TILE)


def layer_widths(name: str, widths: tuple[int, int], shape: Shape, tp: int) -> tuple[int, int]:
    """The inputs and outputs of one core's piece of a linear layer, in AWS's libraries."""
    inputs, outputs = widths
    queries = share(shape.heads, tp) * shape.head_dim
    keys = shape.kv_heads_per_core(tp) * shape.head_dim
    layer = name.rpartition(".")[2]
    if layer in SPLIT_BY_INPUT:
        return queries if layer in _ATTENTION_OUTPUTS else share(inputs, tp), outputs
    by_heads = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "Wqkv": queries + 2 * keys}
    return inputs, by_heads.get(layer, share(outputs, tp))


class LibraryHolding(Holding):
    def __init__(self, checkpoint: Checkpoint, part: Spec) -> None:
        config = load_config(checkpoint).get_text_config()
        self.shape = Shape.of(checkpoint)
        self.hidden: int = config.hidden_size
        self.vocabulary: int = config.vocab_size
        self.weights = self._count_weights(skeleton(checkpoint), part)
        dtype = "int8" if part.overrides.get("kv_cache_quant") else part.dtype
        self.per_token = self.shape.cache_bytes_per_token(dtype, self.attention_degrees(part)[0])

    def slot_cache_positions(self, part: Spec) -> int:
        return part.slots * slot_length(part)

    def first_release_estimate(self, spec: Spec) -> tuple[int, int]:
        shape, wide = self.shape, itemsize(spec.dtype)
        width = 1 if spec.quantization or spec.overrides.get("quantized") else wide
        per_token = 2 * shape.layers * shape.kv_heads_per_core(spec.tp) * shape.head_dim * wide
        return shape.parameters * width, per_token

    def attention_degrees(self, part: Spec) -> list[int]:
        """Over how many cores each copy of the attention weights is split. The first decodes."""
        return [part.tp]

    def norm_itemsize(self, part: Spec) -> int:
        return itemsize(part.dtype)

    @abstractmethod
    def embedding_elements(self, tokens: int, width: int, part: Spec) -> int: ...

    @abstractmethod
    def is_quantized(self, layer: str, part: Spec) -> bool: ...

    def _count_weights(self, model: Any, part: Spec) -> int:
        """A tied head is a tensor of its own, since it is split otherwise than the embedding."""
        wide = itemsize(part.dtype)
        total = (
            (self.shape.layers + 1) * 4 * FLOAT32
        )  # A layer has a few numbers, such as its rank.
        for name, module in model.named_modules():
            for leaf, parameter in module.named_parameters(recurse=False):
                if parameter.dim() == 1:  # Norms and biases are counted whole.
                    total += parameter.numel() * self.norm_itemsize(part)
                elif _ROUTER.search(name):  # It is whole, and NxDI may keep it transposed as well.
                    total += 2 * parameter.numel() * FLOAT32
                elif module is model.get_input_embeddings():
                    tokens, width = parameter.shape
                    total += self.embedding_elements(tokens, width, part) * wide
                elif leaf != "weight":  # The experts of a layer, in one tensor.
                    total += share(parameter.numel(), part.tp) * wide
                else:
                    for tp in self.attention_degrees(part) if "attn" in name else [part.tp]:
                        inputs, outputs = layer_widths(name, parameter.shape[::-1], self.shape, tp)
                        is_narrow = self.is_quantized(name, part)  # With a scale for each output.
                        total += outputs * (inputs + FLOAT32 if is_narrow else inputs * wide)
        return total
