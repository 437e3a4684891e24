"""Chooses between a slot cache and a paged one, and sizes it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.device import hardware, memory
from vllm_neuron.device.interface import UnsupportedError
from vllm_neuron.device.spec import Paging, Spec

logger = logging.getLogger(__name__)

# Every decode computes all slots, and every length is more graphs to compile.
DEFAULT_SLOTS = 8
DEFAULT_MAX_LEN = 4096
_DEFAULT_BLOCK = 32
DEFAULT_CHUNK = 512


def budget(spec: Spec, given: Mapping[str, Any]) -> int:
    total = hardware.host_bytes() if spec.cpu else hardware.CORE_BYTES
    return int(total * given.get("gpu_memory_utilization", 0.9))


def size(spec: Spec, given: Mapping[str, Any], paged_by_default: bool) -> Spec:
    """Cut the sizes that the user left open to what fits, and refuse what does not."""
    footprint, available = memory.Footprint.of(spec), budget(spec, given)
    if cache_bytes := given.get("kv_cache_memory_bytes"):
        available = min(available, footprint.weights + cache_bytes)
    is_paged = _is_paged(spec, given, paged_by_default)
    room = footprint.tokens_within(available)
    if not (is_paged and "num_gpu_blocks_override" in given):
        spec = memory.shrink(spec, room, "max_model_len" in given, "max_num_seqs" in given)
    if is_paged:
        spec = replace(spec, paging=_paging(spec, given, room))
    elif given.get("num_gpu_blocks_override", spec.slots) not in (spec.slots, spec.slots + 1):
        raise UnsupportedError(
            f"--num-gpu-blocks-override does not apply to a slot cache, which holds max_num_seqs "
            f"({spec.slots}) sequences. Remove it, or pass --enable-prefix-caching."
        )
    memory.require_fit(spec, footprint, available)
    return spec


def _is_paged(spec: Spec, given: Mapping[str, Any], by_default: bool) -> bool:
    asked = [
        name for name in ("enable_prefix_caching", "enable_chunked_prefill") if given.get(name)
    ]
    if not asked and not given.get("enable_prefix_caching", by_default):
        return False
    objection = frameworks.support(spec.framework).paging_objection(spec)
    block = given.get("block_size", _DEFAULT_BLOCK)
    if not objection and block & (block - 1):
        objection = f"a paged cache needs a block size that is a power of two, not {block}"
    if not objection and "block_size" in given and block >= spec.max_len:
        objection = f"a block of {block} tokens holds a whole sequence"
    if objection and asked:
        flag = "--" + asked[0].replace("_", "-")
        raise UnsupportedError(f"{flag} cannot be honoured: {objection}. Remove one or the other.")
    if objection:
        logger.info("Prefix caching and chunked prefill are off: %s.", objection)
    return not objection


def _paging(spec: Spec, given: Mapping[str, Any], room: int) -> Paging:
    block = given.get("block_size", _DEFAULT_BLOCK)
    per_sequence = -(-(spec.max_len + spec.lookahead) // block)
    # One more is V1's null block, and V0 keeps a hundredth of its blocks free.
    least, plenty = (count + 1 + count // 99 for count in (per_sequence, per_sequence * spec.slots))
    blocks = given.get("num_gpu_blocks_override", max(min(plenty, room // block), least))
    if blocks < least:
        raise UnsupportedError(
            f"{blocks} blocks of {block} tokens cannot hold one sequence of max_model_len "
            f"({spec.max_len}). Raise --num-gpu-blocks-override to {least}, or remove it."
        )
    if blocks < plenty and "num_gpu_blocks_override" not in given:
        logger.info("Only %d cache blocks fit, so long sequences may be preempted.", blocks)
    chunk = given.get("max_num_batched_tokens", max(DEFAULT_CHUNK, 2 * spec.slots))
    return Paging(block, blocks, min(chunk, spec.max_len))
