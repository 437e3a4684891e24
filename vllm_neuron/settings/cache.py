"""Chooses between a slot cache and a paged cache, and chooses the cache's size."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.device.spec import FEW_BUCKETS, Spec
from vllm_neuron.errors import DoesNotFitError, UnsupportedError
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.settings import comparing, memory_budget, nnsight, paging
from vllm_neuron.settings.flag_names import flag_of

logger = logging.getLogger(__name__)

# A pooling model's slots cost nothing, and more prompts in a step make for less padding.
_POOLING_SLOTS = 64


def size(
    spec: Spec, user_args: Mapping[str, Any], paged_by_default: bool, keeps_graphs: bool = False
) -> Spec:
    """Returns the Spec with its kind of cache and its sizes chosen.

    Sizes that the user did not set are reduced until they fit, and after them the number of graphs,
    unless ``keeps_graphs`` is set. DoesNotFitError is raised if the model still does not fit.
    """
    spec = with_default_slots(spec, user_args)
    return _best_that_fits(forms(spec, user_args, paged_by_default), user_args, keeps_graphs)


def forms(spec: Spec, user_args: Mapping[str, Any], paged_by_default: bool) -> list[Spec]:
    """Returns the Spec with each cache that it may have: slots, copied pages, and divided ones."""
    is_paged = _is_paged(spec, user_args, paged_by_default)
    spec = replace(spec, paging=None, divides_cache=False)
    may_page = is_paged or (paged_by_default and _may_page_without_prefixes(spec, user_args))
    return [spec] * (not is_paged) + (paging.forms(spec, user_args) if may_page else [])


def _may_page_without_prefixes(spec: Spec, user_args: Mapping[str, Any]) -> bool:
    """On a GPU, --no-enable-prefix-caching keeps the pages, and the other sizes count on them."""
    return (
        spec.framework == STATIC
        and user_args.get("enable_chunked_prefill", True)
        and "num_gpu_blocks_override" not in user_args
        and user_args.get("block_size", 0) < spec.max_len
        and not (spec.cpu or nnsight.is_starting.get() or frameworks.describe(spec).why_no_paging)
    )


def fitting(candidates: list[Spec], user_args: Mapping[str, Any]) -> list[Spec]:
    """Returns those of the :func:`forms` that fit as they are, each with its blocks."""
    attempts = (_Attempt(each, user_args, may_shrink=False) for each in candidates)
    return [each.spec for each in attempts if each.fits]


def best(sized: list[Spec], user_args: Mapping[str, Any]) -> Spec:
    """Chooses among the :func:`forms` that fit. Pages replace slots only for larger sizes."""
    if not sized[0].paging:
        least = sized[0].max_len, sized[0].slots
        sized = [each for each in sized if (each.max_len, each.slots) > least] or sized[:1]
    chosen = sized[len(sized) > 1 and comparing.divides_better(sized[1], sized[0])]
    _log_size_limits(chosen, user_args)
    return chosen


def resize(spec: Spec, user_args: Mapping[str, Any]) -> Spec:
    """Sizes the cache again after a fallback. Its kind and the size of its blocks stay."""
    return _best_that_fits([spec], user_args, keeps_graphs=False)


def _best_that_fits(
    candidates: list[Spec], user_args: Mapping[str, Any], keeps_graphs: bool
) -> Spec:
    attempts = [_Attempt(each, user_args) for each in candidates]
    sized, length = [each.spec for each in attempts if each.fits], candidates[0].max_len
    may_help = not keeps_graphs and any(each.memory.holds_weights for each in attempts)
    # At the usual length few graphs cost little, so they go before that length does.
    if may_help and all(each.max_len < length for each in sized):
        tries = (_Attempt(each.after(FEW_BUCKETS), user_args) for each in candidates)
        fewer = [each.spec for each in tries if each.fits]
        if fewer := [each for each in fewer if each.max_len == length or not sized]:
            logger.warning(
                "As few graphs as possible are loaded, so short sequences are padded much more. "
                "With the usual graphs it would not fit. %s",
                "" if sized else attempts[-1].refusal(),
            )
            sized = fewer
    if not sized:
        raise attempts[-1].refusal()
    return best(sized, user_args)


class _Attempt:
    """Finds the largest sizes that fit with one kind of cache, or else the smallest ones."""

    def __init__(self, form: Spec, user_args: Mapping[str, Any], may_shrink: bool = True) -> None:
        self._user_args = user_args
        self.memory = memory = memory_budget.for_flags(form, user_args)
        if not form.paging:
            self.spec = _shrink(form, user_args, memory.fits) if may_shrink else form
            _refuse_other_blocks(self.spec, user_args)
        else:
            if may_shrink and "num_gpu_blocks_override" not in user_args:
                form = _shrink(form, user_args, self._has_room)
            self.spec = paging.filled(self._with_least_cache(form), user_args, memory)
        self.fits = memory.fits(self.spec)

    def refusal(self) -> DoesNotFitError:
        return self.memory.refusal(self.spec, self._with_least_cache)

    def _has_room(self, spec: Spec) -> bool:
        return self.memory.holds_weights and self.memory.fits(
            paging.with_room(self._with_least_cache(spec), self._user_args)
        )

    def _with_least_cache(self, spec: Spec) -> Spec:
        return paging.laid_out(spec, spec.block_size, self._user_args) if spec.paging else spec


def _refuse_other_blocks(spec: Spec, user_args: Mapping[str, Any]) -> None:
    blocks = user_args.get("num_gpu_blocks_override", spec.slots)
    if not _describes_slot_cache(blocks, spec, user_args):
        raise UnsupportedError(
            f"--num-gpu-blocks-override does not apply to a slot cache, which holds max_num_seqs "
            f"({spec.slots}) sequences. Remove it, or pass --enable-prefix-caching."
        )


def _describes_slot_cache(blocks: int, spec: Spec, user_args: Mapping[str, Any]) -> bool:
    """Whether this many blocks are what a slot cache holds anyway.

    AWS's recipes count either a block for each sequence, or enough blocks of ``block_size`` tokens.
    """
    per_sequence = -(-spec.max_len // user_args.get("block_size", spec.max_len))
    counts = spec.slots, spec.slots * per_sequence
    return any(count <= blocks <= count + 1 for count in counts) or (
        spec.slots == 1 and blocks == paging.with_reserve(per_sequence)
    )


def with_default_slots(spec: Spec, user_args: Mapping[str, Any]) -> Spec:
    """Raises the default number of slots for pooling, or to the smallest that AWS supports."""
    if "max_num_seqs" in user_args:
        return spec
    if not spec.task.generates:
        return replace(spec, slots=max(spec.slots, _POOLING_SLOTS))
    return replace(spec, slots=max(spec.slots, frameworks.describe(spec).fewest_slots))


def _shrink(spec: Spec, user_args: Mapping[str, Any], fits: Callable[[Spec], bool]) -> Spec:
    """Returns the largest candidate that fits, or else the smallest one."""
    fixed_len = "max_model_len" in user_args
    candidates = list(memory_budget.halvings(spec, fixed_len, "max_num_seqs" in user_args))
    # A model with a minimum batch size loses slots only if it fits at no length.
    if frameworks.describe(spec).fewest_slots > 1:
        candidates[:0] = memory_budget.halvings(spec, fixed_len, fixed_slots=True)
    return next(filter(fits, candidates[:-1]), candidates[-1])


def _log_size_limits(spec: Spec, user_args: Mapping[str, Any]) -> None:
    if spec.slots < (fewest := frameworks.describe(spec).fewest_slots):
        logger.warning(
            "AWS supports NxDI's %s class only for batches of %d or more, and max_num_seqs is %d. "
            "If it fails to compile or to run, pass --max-num-seqs %d.",
            spec.model.config["model_type"], fewest, spec.slots, fewest,
        )  # fmt: skip
    we_chose_blocks = spec.paging and "num_gpu_blocks_override" not in user_args
    if we_chose_blocks and spec.num_blocks < paging.wanted_blocks(spec, user_args):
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
    block = user_args.get("block_size", paging.DEFAULT_BLOCK)
    if not objection and spec.framework != STATIC and block & (block - 1):
        objection = f"NxDI's paged cache needs a block size that is a power of two, not {block}"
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
