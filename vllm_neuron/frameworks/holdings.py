"""What each core holds of one model: its weights, its adapters and its cache, in bytes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from vllm_neuron.device.buckets import covering, ladder, round_up
from vllm_neuron.device.spec import NXDI, STATIC, TNX, Spec
from vllm_neuron.frameworks.static import sharding
from vllm_neuron.model.architecture import Shape, itemsize, skeleton
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config
from vllm_neuron.model.peft import adaptable

_TILE = 128  # AWS's libraries round a cache line up to a multiple of this.
_STATIC_BLOCK = 16  # The static graphs build a slot's cache line from blocks of this size.
_FLOAT32 = 4
_ROUTER = re.compile(r"\.(gate|router|router\.layer)$")
_ATTENTION_OUTPUTS = "o_proj", "out_proj"
_SPLIT_BY_INPUT = (*_ATTENTION_OUTPUTS, "down_proj", "w2")


@dataclass(frozen=True)
class Holding:
    """The parts of a model's memory that do not depend on the lengths and counts of a Spec."""

    weights: int
    per_token: int  # The keys and values of one position.
    hidden: int
    vocabulary: int
    adapter_tables: int = 0
    adapter_copy: int = 0  # What NxDI adds for each sequence, to hold its adapter.

    @classmethod
    def of(cls, checkpoint: Checkpoint, part: Spec) -> Holding:
        """``part`` is the one of a Spec's parts whose graphs hold this model."""
        model, shape = skeleton(checkpoint), Shape.of(checkpoint)
        config = load_config(checkpoint).get_text_config()
        sizes = config.hidden_size, getattr(config, "vocab_size", 0)
        if part.framework == STATIC:
            splits = sharding.plan(model, shape, part.tp)
            # An embedding model has no cache. One layer's worth stands for its activations.
            layers = 1 if checkpoint.task.generates else shape.layers
            pieces = sharding.key_pieces(splits) * layers
            per_token = shape.cache_bytes_per_token(part.dtype, 1) // pieces
            weights = _static_weights(model, splits, part)
            return cls(weights, per_token, *sizes, _static_adapters(splits, part))
        weights = _library_weights(model, shape, part)
        if part.speculation and part.speculation.method == "eagle" and checkpoint is part.draft:
            # One more layer joins a token's embedding with the target's hidden state.
            weights += (2 * _share(config.hidden_size, part.tp) + 1) * (
                config.hidden_size * itemsize(part.dtype)
            )
        dtype = "int8" if part.overrides.get("kv_cache_quant") else part.dtype
        per_token = shape.cache_bytes_per_token(dtype, _attention_degree(part))
        return cls(weights, per_token, *sizes, *_nxdi_adapters(shape, part))

    def cache(self, part: Spec) -> int:
        return self.per_token * _cached_positions(part)

    def buffers(self, part: Spec) -> int:
        """The tensors that stay on a core between calls, beside the weights and the cache."""
        state = self.hidden * itemsize(part.dtype)
        if part.speculation and part.speculation.method == "eagle":
            return (part.slots + 1) * part.verify_width * state  # The target's last hidden states.
        if part.framework != TNX:
            return 0
        # TNX keeps the inputs and outputs of every graph. Ids and positions go with each state.
        state += 8 * _FLOAT32
        logits = _share(self.vocabulary, part.tp) * _FLOAT32
        prefills = covering(part.prefill_buckets or ladder(_TILE, _line(part)), _line(part))
        decoded = part.slots * (1 + part.verify_width)
        return (sum(prefills) + decoded) * state + (len(prefills) + decoded + 1) * logits


def _share(size: int, pieces: int) -> int:
    """The libraries pad a size that the cores cannot divide."""
    return -(-size // pieces)


def _line(part: Spec) -> int:
    return round_up(part.max_len + part.verify_width, _TILE)


def _cached_positions(part: Spec) -> int:
    if not part.task.generates:
        return part.slots * part.max_len
    if part.paging:  # Padding writes to one more block.
        return (part.paging.num_blocks + 1) * part.paging.block_size
    if part.framework == STATIC:
        return part.slots * round_up(part.max_len, _STATIC_BLOCK) + _STATIC_BLOCK
    groups = part.overrides.get("attention_dp_degree", 1)
    spare: int = part.overrides.get("kv_cache_padding_size", 0) or int(groups > 1)
    return (_share(part.slots, groups) + spare) * _line(part)


def _attention_degree(part: Spec, key: str = "attention_dp_degree") -> int:
    """NxDI can divide the cores into groups, each of which holds all of the heads."""
    return max(part.tp // int(part.overrides.get(key, 1)), 1)


def _static_weights(model: Any, splits: dict[str, sharding.Split], part: Spec) -> int:
    buffers = sum(each.numel() * each.element_size() for each in model.buffers())
    return sharding.parameters_per_core(model, splits) * itemsize(part.dtype) + int(buffers)


def _static_adapters(splits: dict[str, sharding.Split], part: Spec) -> int:
    if not part.lora:
        return 0
    features = 0
    for name, (inputs, outputs) in adaptable(part.model, part.lora_modules).items():
        split = splits.get(name)
        features += split.width(inputs) if split and split.kind == "row" else inputs
        features += split.width(outputs) if split and split.kind == "column" else outputs
    return (part.lora.table_size + 1) * part.lora.max_rank * features * itemsize(part.dtype)


def _layer_widths(name: str, widths: tuple[int, int], shape: Shape, tp: int) -> tuple[int, int]:
    """The inputs and outputs of one core's piece of a linear layer, in AWS's libraries."""
    inputs, outputs = widths
    queries = _share(shape.heads, tp) * shape.head_dim
    keys = shape.kv_heads_per_core(tp) * shape.head_dim
    layer = name.rpartition(".")[2]
    if layer in _SPLIT_BY_INPUT:
        return queries if layer in _ATTENTION_OUTPUTS else _share(inputs, tp), outputs
    by_heads = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "Wqkv": queries + 2 * keys}
    return inputs, by_heads.get(layer, _share(outputs, tp))


def _library_weights(model: Any, shape: Shape, part: Spec) -> int:
    """A tied head is a tensor of its own, since it is split otherwise than the embedding."""
    wide = itemsize(part.dtype)
    # With context parallelism, prefill and decode each have their own attention weights.
    attention_degrees = {_attention_degree(part), _attention_degree(part, "cp_degree")}
    total = (shape.layers + 1) * 4 * _FLOAT32  # Each layer has a few numbers, such as its rank.
    for name, module in model.named_modules():
        for leaf, parameter in module.named_parameters(recurse=False):
            if parameter.dim() == 1:  # Norms and biases are counted whole, and wide.
                total += parameter.numel() * (_FLOAT32 if part.framework == TNX else wide)
            elif _ROUTER.search(name):  # Whole, and NxDI may keep it transposed as well.
                total += 2 * parameter.numel() * _FLOAT32
            elif module is model.get_input_embeddings():
                total += _embedding(len(parameter), parameter.shape[1], part) * wide
            elif leaf != "weight":  # The experts of a layer, in one tensor.
                total += _share(parameter.numel(), part.tp) * wide
            else:
                for tp in attention_degrees if "attn" in name else {part.tp}:
                    inputs, outputs = _layer_widths(name, parameter.shape[::-1], shape, tp)
                    is_narrow = _is_quantized(name, part)  # With a scale for each output.
                    total += outputs * (inputs + _FLOAT32 if is_narrow else inputs * wide)
    return total


def _embedding(tokens: int, width: int, part: Spec) -> int:
    if part.framework == TNX and not (part.is_fused or part.overrides.get("on_device_embedding")):
        return 0  # TNX looks tokens up on the host.
    if part.overrides.get("vocab_parallel"):
        return _share(tokens, part.tp) * width
    return tokens * _share(width, part.tp)


def _is_quantized(layer: str, part: Spec) -> bool:
    if part.framework == NXDI:
        is_on = part.quantization or part.overrides.get("quantized")
        kept = part.overrides.get("modules_to_not_convert") or []
    else:
        settings = part.overrides.get("quant")
        is_on, settings = part.quantization or settings is not None, settings or {}
        kept = ["lm_head", *(settings.get("no_quantize_list") or [])]
        kept += [] if settings.get("quantize_attn", True) else ["self_attn"]
    return bool(is_on) and not any(each in layer for each in kept)


def _nxdi_adapters(shape: Shape, part: Spec) -> tuple[int, int]:
    """The tables, and what one sequence's copy of its adapter takes.

    One factor is split like its layer. The other is split in the tables if the cores divide the
    rank, and is always whole in a copy. The copies take their room twice: they are state, and they
    are also in the checkpoint, all of which NxD puts on the device.
    """
    if not part.lora:
        return 0, 0
    pieces = 1 if part.lora.max_rank % part.tp else part.tp
    in_table = in_copy = 0
    for name, widths in adaptable(part.model, part.lora_modules).items():
        split, whole = _layer_widths(name, widths, shape, part.tp)
        if name.rpartition(".")[2] not in _SPLIT_BY_INPUT:
            split, whole = whole, split
        in_table += split + _share(whole, pieces)
        in_copy += split + whole
    per_feature = part.lora.max_rank * itemsize(part.dtype)
    return (part.lora.table_size + 1) * in_table * per_feature, 2 * in_copy * per_feature
