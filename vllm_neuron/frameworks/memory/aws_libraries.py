"""The memory estimate that NxDI and TNX share, since both split layers in the same way."""

from __future__ import annotations

import itertools
import re
from abc import abstractmethod
from typing import Any

from vllm_neuron.device.buckets import covering, geometric_buckets, round_up
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.memory.estimate import MemoryEstimate
from vllm_neuron.frameworks.memory.loaded_graphs import Layers
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket
from vllm_neuron.model.architecture import ModelDims, itemsize, shared_config, shared_meta_model
from vllm_neuron.model.checkpoint import Checkpoint

TILE = 128  # Both libraries round a slot's length up to a multiple of this.
FLOAT32 = 4
_EVERY_EXPERT_TOKENS = 512  # From this many tokens on, NxDI computes only the picked experts.
_ATTENTION_OUTPUTS = "o_proj", "out_proj"
SPLIT_BY_INPUT = (*_ATTENTION_OUTPUTS, "down_proj", "w2")
_ROUTER = re.compile(r"\.(gate|router|router\.layer)$")


def share(size: int, shards: int) -> int:
    """Returns the size of one shard. It is rounded up, because the libraries pad uneven sizes."""
    return -(-size // shards)


def slot_length(part: GraphSpec) -> int:
    return round_up(part.max_len + part.verify_width, TILE)


def slot_buckets(part: GraphSpec, chosen: list[int] | None, longest: int) -> list[int]:
    """Returns the lengths of one kind of graph over a slot cache. ``chosen`` are the user's."""
    default = [] if part.few_buckets else geometric_buckets(TILE, longest)
    return covering(chosen or default, longest)


def layer_widths(name: str, widths: tuple[int, int], shape: ModelDims, tp: int) -> tuple[int, int]:
    """Returns the input and output widths of one core's shard of a linear layer.

    ``widths`` are the input and output widths of the whole layer.
    """
    inputs, outputs = widths
    queries = share(shape.heads, tp) * shape.head_dim
    keys = shape.kv_heads_per_core(tp) * shape.head_dim
    layer = name.rpartition(".")[2]
    if layer in SPLIT_BY_INPUT:
        return queries if layer in _ATTENTION_OUTPUTS else share(inputs, tp), outputs
    by_heads = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "Wqkv": queries + 2 * keys}
    return inputs, by_heads.get(layer, share(outputs, tp))


class LibraryEstimate(MemoryEstimate):
    """The base of the estimates for NxDI and TNX. Its subclasses supply what differs."""

    def __init__(self, checkpoint: Checkpoint, part: GraphSpec) -> None:
        config = shared_config(checkpoint).get_text_config()
        self.shape = ModelDims.of(checkpoint)
        self.hidden: int = config.hidden_size
        self.vocabulary: int = config.vocab_size
        model = shared_meta_model(checkpoint)
        self.weights = self._count_weights(model, part)
        self.layers = Layers.of(model.named_parameters(), self.hidden, self.shape.heads, part.tp)
        self._is_target = checkpoint is part.model
        dtype = self.cache_dtype(checkpoint, part)
        self.per_token = self.shape.cache_bytes_per_token(dtype, self.attention_degrees(part)[0])

    def slot_cache_positions(self, part: GraphSpec) -> int:
        return part.slots * slot_length(part)

    def graphs(self, part: GraphSpec) -> list[Bucket]:
        prefills, context_lens = self.buckets(part)
        widths = [1, part.verify_width] if part.verify_width else [1]
        if part.is_fused:  # One graph holds the target's verify, and each of the draft's decodes.
            widths = [part.verify_width] if self._is_target else [1] * part.verify_width
        sizes = itertools.product(widths, context_lens)
        return prefills + [Bucket("decode", part.slots, *each) for each in sizes]

    def scratchpad(self, graph: Bucket, part: GraphSpec) -> int:
        gathered = self.per_token if part.paging else 0
        tokens = min(graph.batch * graph.width, _EVERY_EXPERT_TOKENS)
        return self.layers.scratchpad_bytes(graph, itemsize(part.dtype), gathered, tokens)

    def buckets(self, part: GraphSpec) -> tuple[list[Bucket], list[int]]:
        """Returns the prefill graphs, and the context lengths of the decode graphs."""
        length = slot_length(part)
        widths = slot_buckets(part, part.prefill_buckets, length)
        context_lens = slot_buckets(part, part.decode_buckets, length)
        return [Bucket("prefill", 1, width) for width in widths], context_lens

    def attention_degrees(self, part: GraphSpec) -> list[int]:
        """Returns, for each copy of the attention weights, how many cores it is split over.

        The first copy is the one that decodes use.
        """
        return [part.tp]

    def norm_itemsize(self, part: GraphSpec) -> int:
        return itemsize(part.dtype)

    @abstractmethod
    def embedding_elements(self, tokens: int, width: int, part: GraphSpec) -> int:
        """Returns how many elements of a [tokens, width] embedding each core holds."""

    @abstractmethod
    def cache_dtype(self, checkpoint: Checkpoint, part: GraphSpec) -> str:
        """Returns a dtype that is as wide as the elements of this model's cache."""

    @abstractmethod
    def is_quantized(self, layer: str, part: GraphSpec) -> bool: ...

    def _count_weights(self, model: Any, part: GraphSpec) -> int:
        """Returns the bytes of the weights on each core.

        A tied output head is counted as a tensor of its own, since it is split differently from the
        embedding.
        """
        float_bytes, embeddings = itemsize(part.dtype), model.get_input_embeddings()
        # Each layer also holds a few numbers, such as its core's rank.
        total = (self.shape.layers + 1) * 4 * FLOAT32
        for name, module in model.named_modules():
            for leaf, parameter in module.named_parameters(recurse=False):
                if parameter.dim() == 1:  # Norms and biases are counted whole.
                    total += parameter.numel() * self.norm_itemsize(part)
                # Each core holds a whole MoE router, and NxDI may keep a transposed copy as well.
                elif _ROUTER.search(name):
                    total += 2 * parameter.numel() * FLOAT32
                elif module is embeddings:
                    tokens, width = parameter.shape
                    total += self.embedding_elements(tokens, width, part) * float_bytes
                elif leaf != "weight":  # This tensor holds all the experts of a layer.
                    total += share(parameter.numel(), part.tp) * float_bytes
                else:
                    for tp in self.attention_degrees(part) if "attn" in name else [part.tp]:
                        inputs, outputs = layer_widths(name, parameter.shape[::-1], self.shape, tp)
                        # An 8-bit layer also has a float32 scale for each output.
                        is_8_bit = self.is_quantized(name, part)
                        total += outputs * (inputs + FLOAT32 if is_8_bit else inputs * float_bytes)
        return total
