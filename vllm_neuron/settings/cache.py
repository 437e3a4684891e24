"""Chooses between a slot cache and a paged cache, and chooses the cache's size."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.device.spec import FEW_BUCKETS, Paging, Spec
from vllm_neuron.errors import DoesNotFitError, UnsupportedError
from vllm_neuron.machine import hardware
from vllm_neuron.model.architecture import has_recurrent_layers, shared_meta_model
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.settings import memory_budget
from vllm_neuron.settings.flag_names import flag_of

logger = logging.getLogger(__name__)

# These defaults are small, because every decode computes all slots, and a greater length means more
# graphs to compile.
DEFAULT_SLOTS = 8
DEFAULT_MAX_LEN = 4096
# A pooling model's slots cost nothing, and more prompts in a step make for less padding.
_POOLING_SLOTS = 64
_DEFAULT_BLOCK = 32
DEFAULT_CHUNK = 512


def budget(spec: Spec, user_args: Mapping[str, Any]) -> int:
    """Returns how many bytes the model may use on each core, or on the host in CPU mode."""
    total = hardware.host_bytes() if spec.cpu else hardware.CORE_BYTES
    return int(total * user_args.get("gpu_memory_utilization", 0.9))


def size(
    spec: Spec, user_args: Mapping[str, Any], paged_by_default: bool, keeps_graphs: bool = False
) -> Spec:
    """Returns the Spec with its kind of cache and its sizes chosen.

    Sizes that the user did not set are reduced until they fit, and after them the number of graphs,
    unless ``keeps_graphs`` is set. DoesNotFitError is raised if the model still does not fit.
    """
    is_paged = _is_paged(spec, user_args, paged_by_default)
    try:
        sized = _fit(spec, user_args, is_paged)
    except DoesNotFitError as too_large:
        if keeps_graphs:
            raise
        try:
            sized = _fit(spec.after(FEW_BUCKETS), user_args, is_paged)
        except DoesNotFitError:
            raise too_large from None
        logger.warning(
            "As few graphs as possible are loaded, so short sequences are padded much more. With "
            "the usual graphs it would not fit. %s",
            too_large,
        )
    _log_size_limits(sized, user_args)
    return sized


def _fit(spec: Spec, user_args: Mapping[str, Any], is_paged: bool) -> Spec:
    """Returns the Spec with the largest sizes that fit, for this kind of cache."""
    spec = with_default_slots(spec, user_args)
    memory = memory_budget.MemoryBudget(
        spec, budget(spec, user_args), user_args.get("kv_cache_memory_bytes")
    )
    if not (is_paged and "num_gpu_blocks_override" in user_args):
        spec = _shrink(spec, user_args, is_paged, memory)
    if is_paged:
        spec = _with_paging(spec, user_args, memory)
    elif not _describes_slot_cache(
        user_args.get("num_gpu_blocks_override", spec.slots), spec, user_args
    ):
        raise UnsupportedError(
            f"--num-gpu-blocks-override does not apply to a slot cache, which holds max_num_seqs "
            f"({spec.slots}) sequences. Remove it, or pass --enable-prefix-caching."
        )
    memory.require(spec)
    return spec


def _describes_slot_cache(blocks: int, spec: Spec, user_args: Mapping[str, Any]) -> bool:
    """Whether this many blocks are what a slot cache holds anyway.

    AWS's recipes count either a block for each sequence, or enough blocks of ``block_size`` tokens.
    """
    per_sequence = -(-spec.max_len // user_args.get("block_size", spec.max_len))
    counts = spec.slots, spec.slots * per_sequence
    return any(count <= blocks <= count + 1 for count in counts) or (
        spec.slots == 1 and blocks == with_reserve(per_sequence)
    )


def with_default_slots(spec: Spec, user_args: Mapping[str, Any]) -> Spec:
    """Raises the default number of slots for pooling, or to the smallest that AWS supports."""
    if "max_num_seqs" in user_args:
        return spec
    if not spec.task.generates:
        return replace(spec, slots=max(spec.slots, _POOLING_SLOTS))
    return replace(spec, slots=max(spec.slots, frameworks.describe(spec).fewest_slots))


def _shrink(
    spec: Spec, user_args: Mapping[str, Any], is_paged: bool, memory: memory_budget.MemoryBudget
) -> Spec:
    """Returns the largest candidate at which every sequence can reach its full length.

    If none fits, the smallest candidate is returned.
    """
    fixed_len, block = "max_model_len" in user_args, user_args.get("block_size", _DEFAULT_BLOCK)
    candidates = list(memory_budget.halvings(spec, fixed_len, "max_num_seqs" in user_args))
    # A model with a minimum batch size loses slots only if it fits at no length.
    if frameworks.describe(spec).fewest_slots > 1:
        candidates[:0] = memory_budget.halvings(spec, fixed_len, fixed_slots=True)
    for candidate in candidates:
        blocks = -(-candidate.slots * candidate.max_len // block)
        paging = Paging(block, blocks, _chunk(candidate, user_args)) if is_paged else None
        if memory.fits(replace(candidate, paging=paging)):
            return candidate
    return candidates[-1]


def _log_size_limits(spec: Spec, user_args: Mapping[str, Any]) -> None:
    if spec.slots < (fewest := frameworks.describe(spec).fewest_slots):
        logger.warning(
            "AWS supports NxDI's %s class only for batches of %d or more, and max_num_seqs is %d. "
            "If it fails to compile or to run, pass --max-num-seqs %d.",
            spec.model.config["model_type"], fewest, spec.slots, fewest,
        )  # fmt: skip
    we_chose_blocks = spec.paging and "num_gpu_blocks_override" not in user_args
    if we_chose_blocks and spec.num_blocks < blocks_for(spec.slots, spec, spec.block_size):
        logger.info(
            "Only %d cache blocks fit, so long sequences may be preempted.", spec.num_blocks
        )


def _is_paged(spec: Spec, user_args: Mapping[str, Any], by_default: bool) -> bool:
    """Whether to use a paged cache. Raises if the user asked for one and it is impossible."""
    asked = [
        name for name in ("enable_prefix_caching", "enable_chunked_prefill") if user_args.get(name)
    ]
    if not asked and not user_args.get("enable_prefix_caching", by_default):
        return False
    objection = frameworks.describe(spec).why_no_paging
    block = user_args.get("block_size", _DEFAULT_BLOCK)
    if not objection and block & (block - 1):
        objection = f"a paged cache needs a block size that is a power of two, not {block}"
    if not objection and "block_size" in user_args and block >= spec.max_len:
        objection = f"a block of {block} tokens holds a whole sequence"
    if objection and asked:
        flag = flag_of(asked[0])
        raise UnsupportedError(f"{flag} cannot be honoured: {objection}. Remove one or the other.")
    has_buckets = spec.overrides.get("enable_bucketing", True)
    if not (objection or asked or has_buckets):
        objection = "enable_bucketing is off, and they need a graph more than a slot cache does"
    if objection:
        logger.info("Prefix caching and chunked prefill are off: %s.", objection)
    elif not has_buckets:
        logger.info(
            "enable_bucketing is off, so the paged cache gets one length for prefills and one for "
            "decodes. A prompt that is longer than a prefill runs in several."
        )
    return not objection


def is_recurrent(checkpoint: Checkpoint) -> bool:
    return checkpoint.task.generates and has_recurrent_layers(shared_meta_model(checkpoint))


def without_prefix_caching(spec: Spec, cache_config: Any) -> None:
    if cache_config.enable_prefix_caching and is_recurrent(spec.model):
        logger.warning(
            "Prefix caching is off: a cached prefix has no recurrent state to go with it."
        )
        cache_config.enable_prefix_caching = False
        # vLLM has already derived these for a cache of states, and would refuse them without one.
        cache_config.mamba_block_size, cache_config.mamba_cache_mode = None, "none"


def blocks_for(sequences: int, spec: Spec, block: int) -> int:
    """Returns how many blocks are needed for this many sequences of full length."""
    return with_reserve(sequences * -(-(spec.max_len + spec.lookahead) // block))


def with_reserve(usable: int) -> int:
    """Returns how many blocks vLLM needs in order to hand out ``usable`` of them."""
    # V1 reserves one null block, and V0 keeps a hundredth of its blocks free.
    return usable + 1 + usable // 99


def _chunk(spec: Spec, user_args: Mapping[str, Any]) -> int:
    chunk: int = user_args.get("max_num_batched_tokens", max(DEFAULT_CHUNK, 2 * spec.slots))
    return min(chunk, spec.max_len)


def _with_paging(
    spec: Spec, user_args: Mapping[str, Any], memory: memory_budget.MemoryBudget
) -> Spec:
    """Adds a paged cache of the user's size, or else of as many useful blocks as fit."""
    block = user_args.get("block_size", _DEFAULT_BLOCK)

    def paged(blocks: int) -> Spec:
        return replace(spec, paging=Paging(block, blocks, _chunk(spec, user_args)))

    min_blocks, max_useful = (blocks_for(sequences, spec, block) for sequences in (1, spec.slots))
    most_that_fit = memory_budget.largest(max_useful, lambda blocks: memory.fits(paged(blocks)))
    blocks = user_args.get("num_gpu_blocks_override", max(most_that_fit, min_blocks))
    if blocks < min_blocks:
        raise UnsupportedError(
            f"{blocks} blocks of {block} tokens cannot hold one sequence of max_model_len "
            f"({spec.max_len}). Raise --num-gpu-blocks-override to {min_blocks}, or remove it."
        )
    return paged(blocks)
