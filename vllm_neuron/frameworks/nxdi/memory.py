"""Estimates the memory that a model takes on each core with NxDI."""

from __future__ import annotations

from vllm_neuron.device.buckets import round_up
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.memory.aws_libraries import (
    SPLIT_BY_INPUT,
    LibraryEstimate,
    layer_widths,
    share,
    slot_buckets,
    slot_length,
)
from vllm_neuron.frameworks.memory.estimate import sampler_state_bytes
from vllm_neuron.frameworks.nxdi import fp8_cache, support
from vllm_neuron.frameworks.nxdi.paged_buckets import paged_buckets, prefill_pairs
from vllm_neuron.frameworks.runtime import mask_graphs
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket
from vllm_neuron.model.architecture import ModelDims, itemsize
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.peft import adaptable


class NxdiEstimate(LibraryEstimate):
    def __init__(self, checkpoint: Checkpoint, part: GraphSpec) -> None:
        super().__init__(checkpoint, part)
        # This many of the target's hidden states go to an EAGLE draft for each token.
        self._states = 3 if support.is_eagle3(part) else int(part.is_eagle)
        if part.is_eagle and not self._is_target:
            # The draft has one more layer, which joins its inputs. EAGLE 3 also has another norm,
            # and queries, keys and values that read two vectors.
            rows = max(self._states, 2) * share(self.hidden, part.tp) + 1
            if self._states > 1:
                rows += layer_widths("Wqkv", (0, 0), self.shape, part.tp)[1]
            self.weights += rows * self.hidden * itemsize(part.dtype)
        self._adapter_tables, self._adapter_copy = _adapters(self.shape, part)
        # Before release 0.8, NxDI keeps no copy of an adapter for each sequence.
        if part.lora and support.release() < (0, 8):
            self._adapter_copy = 0

    def adapters(self, part: GraphSpec) -> int:
        return self._adapter_tables + part.slots * self._adapter_copy

    def buffers(self, part: GraphSpec) -> int:
        """EAGLE keeps the target's last hidden states, and the exact sampler counts and logits."""
        states = (part.slots + 1) * part.verify_width * self._states
        has_sampler = self._is_target and support.has_exact_sampler(part)
        width = share(self.vocabulary, part.tp)
        counts = sampler_state_bytes(part, width) if has_sampler else 0
        logits = mask_graphs.kept_bytes(part, width) if support.applies_masks(part) else 0
        return states * self.hidden * itemsize(part.dtype) + counts + logits

    def graphs(self, part: GraphSpec) -> list[Bucket]:
        samplers = mask_graphs.buckets(part) if support.applies_masks(part) else []
        return super().graphs(part) + samplers

    def slot_cache_positions(self, part: GraphSpec) -> int:
        groups = part.overrides.get("attention_dp_degree", 1)
        spare: int = part.overrides.get("kv_cache_padding_size", 0) or int(groups > 1)
        return (share(part.slots, groups) + spare) * slot_length(part)

    def buckets(self, part: GraphSpec) -> tuple[list[Bucket], list[int]]:
        """This follows config.py, which cannot be imported without NxDI."""
        length = round_up(slot_length(part), part.paging.block_size if part.paging else 1)
        settings = {"seq_len": length, "max_context_length": length, **part.overrides}
        widths = settings.get("context_encoding_buckets") or part.prefill_buckets
        context_lens = settings.get("token_generation_buckets") or part.decode_buckets
        if not part.paging:
            longest = settings["max_context_length"]
            if not settings.get("enable_bucketing", True):
                widths, context_lens = [longest], [length]
            prefills = [Bucket("prefill", 1, each) for each in slot_buckets(part, widths, longest)]
            return prefills, slot_buckets(part, context_lens, length)
        chosen = paged_buckets(part, settings, widths, context_lens)
        widths, prefixes = chosen["context_encoding_buckets"], [0, *chosen["prefix_buckets"]]
        pairs = [[width, prefix] for width in widths for prefix in prefixes]
        if support.has_additions(part):
            pairs = prefill_pairs(part, pairs)
        return [Bucket("prefill", 1, *pair) for pair in pairs], chosen["token_generation_buckets"]

    def attention_degrees(self, part: GraphSpec) -> list[int]:
        """Decode and prefill can each divide the cores into groups, each of which has all heads."""
        groups = (int(part.overrides.get(key, 1)) for key in ("attention_dp_degree", "cp_degree"))
        return list(dict.fromkeys(max(part.tp // each, 1) for each in groups))

    def embedding_elements(self, tokens: int, width: int, part: GraphSpec) -> int:
        if part.overrides.get("vocab_parallel"):
            return share(tokens, part.tp) * width
        return tokens * share(width, part.tp)

    def cache_dtype(self, checkpoint: Checkpoint, part: GraphSpec) -> str:
        """A draft model's cache keeps the model's dtype, even in the fused graph."""
        return "int8" if checkpoint is part.model and fp8_cache.is_on(part) else part.dtype

    def is_quantized(self, layer: str, part: GraphSpec) -> bool:
        kept_float = part.overrides.get("modules_to_not_convert") or []
        return support.is_quantized(part) and not any(each in layer for each in kept_float)


def _adapters(shape: ModelDims, part: GraphSpec) -> tuple[int, int]:
    """Returns the bytes of the adapter tables, and of one sequence's copy of its adapter.

    Of LoRA's two matrices, one is split like its layer. The other is split in the tables if the
    number of cores divides the LoRA rank, and is always whole in a copy. A copy counts twice,
    because it is both part of the graph's state and part of the checkpoint, and NxD puts the whole
    checkpoint on the device.
    """
    if not part.lora:
        return 0, 0
    shards = 1 if part.lora.max_rank % part.tp else part.tp
    in_table = in_copy = 0
    for name, widths in adaptable(part.model, part.lora_modules).items():
        split, whole = layer_widths(name, widths, shape, part.tp)
        if name.rpartition(".")[2] not in SPLIT_BY_INPUT:
            split, whole = whole, split
        in_table += split + share(whole, shards)
        in_copy += split + whole
    per_feature = part.lora.max_rank * itemsize(part.dtype)
    # One row stays empty for requests without an adapter. NxDI 0.5 adds another of its own.
    rows = part.lora.table_size + (2 if support.release() < (0, 8) else 1)
    return rows * in_table * per_feature, 2 * in_copy * per_feature
