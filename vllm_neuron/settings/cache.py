"""Chooses between a slot cache and a paged one, and sizes it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.device.spec import Paging, Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.machine import hardware
from vllm_neuron.settings import earlier_sizes, fitting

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
    """Cut the sizes that the user left open to what fits, and refuse what does not.

    The sizes of our first release stand in where a cache has only their build.
    """
    is_paged = _is_paged(spec, given, paged_by_default)
    earlier = None if spec.cpu else earlier_sizes.size(spec, given, is_paged, budget(spec, given))
    try:
        sized = fit(spec, given, is_paged)
    except UnsupportedError:
        if not (earlier and earlier_sizes.is_kept(earlier, None)):
            raise
        earlier_sizes.explain(earlier, None)
        sized = earlier
    else:
        if earlier and earlier_sizes.is_kept(earlier, sized):
            earlier_sizes.explain(earlier, sized)
            sized = earlier
    _comment_on(sized, given)
    return sized


def fit(spec: Spec, given: Mapping[str, Any], is_paged: bool) -> Spec:
    """The sizes that today's estimate gives, whatever is built."""
    spec = with_default_slots(spec, given)
    room = fitting.Room(spec, budget(spec, given), given.get("kv_cache_memory_bytes"))
    if not (is_paged and "num_gpu_blocks_override" in given):
        spec = _shrink(spec, given, is_paged, room)
    if is_paged:
        spec = _with_paging(spec, given, room)
    elif given.get("num_gpu_blocks_override", spec.slots) not in (spec.slots, spec.slots + 1):
        raise UnsupportedError(
            f"--num-gpu-blocks-override does not apply to a slot cache, which holds max_num_seqs "
            f"({spec.slots}) sequences. Remove it, or pass --enable-prefix-caching."
        )
    room.require(spec)
    return spec


def with_default_slots(spec: Spec, given: Mapping[str, Any]) -> Spec:
    if "max_num_seqs" in given:
        return spec
    return replace(spec, slots=max(spec.slots, frameworks.describe(spec).fewest_slots))


def _shrink(spec: Spec, given: Mapping[str, Any], is_paged: bool, room: fitting.Room) -> Spec:
    """The first sizes at which every sequence can reach its full length, or else the smallest."""
    fixed_len, block = "max_model_len" in given, given.get("block_size", _DEFAULT_BLOCK)
    candidates = list(fitting.halvings(spec, fixed_len, "max_num_seqs" in given))
    if (
        frameworks.describe(spec).fewest_slots > 1
    ):  # Such a model gives up sequences only when no length fits.
        candidates[:0] = fitting.halvings(spec, fixed_len, fixed_slots=True)
    for each in candidates:
        paging = Paging(block, -(-each.slots * each.max_len // block), 0) if is_paged else None
        if room.fits(replace(each, paging=paging)):
            return each
    return candidates[-1]


def _comment_on(spec: Spec, given: Mapping[str, Any]) -> None:
    if spec.slots < (fewest := frameworks.describe(spec).fewest_slots):
        logger.warning(
            "AWS supports NxDI's %s class only for batches of %d or more, and max_num_seqs is %d. "
            "If it fails to compile or to run, pass --max-num-seqs %d.",
            spec.model.config["model_type"], fewest, spec.slots, fewest,
        )  # fmt: skip
    is_chosen = spec.paging and "num_gpu_blocks_override" not in given
    if is_chosen and spec.num_blocks < _blocks_for(spec.slots, spec, spec.block_size):
        logger.info(
            "Only %d cache blocks fit, so long sequences may be preempted.", spec.num_blocks
        )


def _is_paged(spec: Spec, given: Mapping[str, Any], by_default: bool) -> bool:
    asked = [
        name for name in ("enable_prefix_caching", "enable_chunked_prefill") if given.get(name)
    ]
    if not asked and not given.get("enable_prefix_caching", by_default):
        return False
    objection = frameworks.describe(spec).why_no_paging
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


def _blocks_for(sequences: int, spec: Spec, block: int) -> int:
    count = sequences * -(-(spec.max_len + spec.lookahead) // block)
    # One more is V1's null block, and V0 keeps a hundredth of its blocks free.
    return count + 1 + count // 99


def _with_paging(spec: Spec, given: Mapping[str, Any], room: fitting.Room) -> Spec:
    block = given.get("block_size", _DEFAULT_BLOCK)
    chunk = given.get("max_num_batched_tokens", max(DEFAULT_CHUNK, 2 * spec.slots))

    def paged(blocks: int) -> Spec:
        return replace(spec, paging=Paging(block, blocks, min(chunk, spec.max_len)))

    least, plenty = (_blocks_for(sequences, spec, block) for sequences in (1, spec.slots))
    most = fitting.largest(plenty, lambda blocks: room.fits(paged(blocks)))
    blocks = given.get("num_gpu_blocks_override", max(most, least))
    if blocks < least:
        raise UnsupportedError(
            f"{blocks} blocks of {block} tokens cannot hold one sequence of max_model_len "
            f"({spec.max_len}). Raise --num-gpu-blocks-override to {least}, or remove it."
        )
    return paged(blocks)
