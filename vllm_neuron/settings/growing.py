"""Raises the length and the batch that the user left open, as far as is safe.

No fallback can shorten the length, since vLLM's front end is told it before the first compile. So a
size that we choose must keep a margin that the user's own sizes need not.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.device.spec import FEW_BUCKETS, Spec
from vllm_neuron.errors import DoesNotFitError, UnsupportedError
from vllm_neuron.frameworks.compiler.jobs import WORKER_COUNT
from vllm_neuron.frameworks.memory.footprint import Footprint, most_instructions
from vllm_neuron.frameworks.memory.loaded_graphs import MOST_INSTRUCTIONS
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.static.graph.attention.choice import DENSE_ATTENTION
from vllm_neuron.model import fixed_rope
from vllm_neuron.model.layers import configured_locality
from vllm_neuron.settings import cache, framework, memory_budget, paging, speculation, step_tokens
from vllm_neuron.settings.flag_names import flag_of

# Larger batches come first. Beyond these the host limits a step (docs/performance.md).
_BATCHES = 32, 16
_CPU_MODE_SHARE = 0.5  # In CPU mode the memory is not ours alone.
_LONGEST_WITH_FEW_GRAPHS = 32768
_FOR_ANY_SIZE = {WORKER_COUNT, "lora_ckpt_json", "lora_modules", "skip_warmup", "target_modules"}
NO_MEMORY = "more would not fit in memory"


class Growth:
    """``modest`` is the sized Spec to start from. A larger one must lose nothing that it has."""

    def __init__(self, modest: Spec, user_args: Mapping[str, Any], paged_by_default: bool) -> None:
        self._modest, self._paged_by_default = modest, paged_by_default
        share = {"gpu_memory_utilization": _CPU_MODE_SHARE} if modest.cpu else {}
        self._user_args: Mapping[str, Any] = {**share, **user_args}

    def longest(self, rivals: list[Spec], limit: int) -> tuple[int, str | None]:
        """Returns the longest that one of these unsized Specs can be, and why not ``limit``."""
        step, least = paging.USUAL_LENGTH, self._modest.max_len
        limit, why = self._ceiling(rivals[0], limit)

        @functools.cache
        def obstacle(length: int) -> str | None:
            for spec in rivals:
                try:
                    self._forms(replace(spec, max_len=length))
                    return None
                except DoesNotFitError as error:
                    last = str(error)
            return last

        if limit <= least or not obstacle(limit):
            return max(limit, least), why
        lengths = [least, *range((least // step + 1) * step, limit, step), limit]
        index = memory_budget.largest(len(lengths) - 2, lambda at: not obstacle(lengths[at]))
        return lengths[index], obstacle(lengths[index + 1])

    def sized(self, spec: Spec) -> Spec:
        """Gives an unsized Spec its cache, or raises DoesNotFitError with what is in the way."""
        return cache.best(self._forms(spec), self._user_args)

    def with_largest_batch(self, spec: Spec) -> Spec:
        """Returns the sized Spec with as many slots as its cache holds at the usual length."""
        is_open = spec.task.generates and not spec.cpu and "max_num_seqs" not in self._user_args
        if not is_open or self._is_tuned(spec):
            return spec
        for slots in (each for each in _BATCHES if each > spec.slots):
            with suppress(UnsupportedError):  # A number of blocks may fix the slots.
                larger = cache.fitting([replace(spec, slots=slots)], self._user_args)
                if larger and not self._obstacle(larger[0], is_batch=True):
                    return larger[0]
        return spec

    def _ceiling(self, spec: Spec, limit: int) -> tuple[int, str | None]:
        """Returns ``limit``, or a lower one that no amount of memory would raise, and its cause."""
        has_no_window = self._user_args.get("disable_sliding_window")
        ceilings: list[tuple[int | None, str | None]] = [
            (limit, None),
            (
                configured_locality(spec.model, limit).window if has_no_window else None,
                "--disable-sliding-window allows no more",
            ),
            (
                fixed_rope.base_length(spec.model.config, "longrope"),
                "with LongRoPE, more would change the answers to short prompts",
            ),
            (
                _LONGEST_WITH_FEW_GRAPHS * self._modest.few_buckets,
                "only a few graphs fit, and they pad every prompt to the whole length",
            ),
            (
                self._modest.max_len * self._is_tuned(spec),
                "your buckets or overrides may not suit more",
            ),
        ]
        return min(((size, why) for size, why in ceilings if size), key=lambda each: each[0])

    def _is_tuned(self, spec: Spec) -> bool:
        """Whether the user has settings that were written for particular sizes."""
        overrides = set(self._user_args["override_neuron_config"]) - _FOR_ANY_SIZE
        return bool(
            overrides or spec.prefill_buckets or spec.decode_buckets or self._modest.adopted
        )

    def _forms(self, spec: Spec) -> list[Spec]:
        """Returns the Spec with each kind of cache that is safe at its length."""
        slots = cache.with_default_slots(spec, self._user_args).slots
        slots, fallbacks = min(slots, self._modest.slots), self._modest.fallbacks & {FEW_BUCKETS}
        spec = replace(spec, slots=slots).after(*fallbacks)
        if objection := framework.why_unsupported(spec):
            raise DoesNotFitError(f"{spec.framework} cannot run more: {objection}")
        try:
            spec = speculation.fused_if_possible(
                frameworks.with_own_settings(spec), self._user_args
            )
            forms = cache.forms(spec, self._user_args, self._paged_by_default)
            fitting = cache.fitting(forms, self._user_args)
        except UnsupportedError as error:
            raise DoesNotFitError("your flags for the cache allow no more") from error
        obstacles = [self._obstacle(each, is_batch=False) for each in fitting]
        if all(obstacles):
            raise DoesNotFitError(obstacles[-1] if obstacles else NO_MEMORY)
        return [each for each, obstacle in zip(fitting, obstacles, strict=True) if not obstacle]

    def _obstacle(self, spec: Spec, is_batch: bool) -> str | None:
        """Says what is wrong with a sized Spec that fits, or returns None."""
        modest, user_args = self._modest, self._user_args
        for name in "max_num_batched_tokens", "max_num_scheduled_tokens":
            if user_args.get(name, math.inf) < step_tokens.fewest(spec, user_args):
                return f"{flag_of(name)} allows no more"
        if not spec.cpu and most_instructions(spec) > MOST_INSTRUCTIONS:
            return "longer graphs may exceed the compiler's limit"
        is_plainer = (
            (modest.paging and not spec.paging)
            or (modest.is_fused and not spec.is_fused)
            or spec.snapshots < min(modest.snapshots, spec.slots)
        )
        has_room = paging.is_safe(spec, user_args, holds_batch=is_batch)
        if is_plainer or not has_room or (is_batch and _reads_empty_slots(spec)):
            return NO_MEMORY
        if not (is_batch or all(map(self._stays_open, self._fallbacks(spec)))):
            return "more would leave no room to fall back if the compiler fails"
        return None

    def _fallbacks(self, spec: Spec) -> Iterator[Spec]:
        """Yields the builds that the Spec may fall back to, and that need more memory than it."""
        if paging.is_divided(spec):
            yield spec.after(DENSE_ATTENTION)
        if spec.framework != self._modest.framework:
            yield replace(self._modest, max_len=spec.max_len)
        elif spec.paging and spec.framework != STATIC:
            yield replace(spec, paging=None)

    def _stays_open(self, fallback: Spec) -> bool:
        """Whether this fallback is possible, or was not at the modest length either."""
        user_args = self._user_args
        least = replace(fallback, slots=user_args.get("max_num_seqs", 1)).after(FEW_BUCKETS)

        def is_possible(spec: Spec) -> bool:
            if spec.paging or user_args.get("max_num_batched_tokens", math.inf) >= spec.max_len:
                with suppress(UnsupportedError):
                    return bool(cache.fitting([spec], user_args))
            return False

        return is_possible(least) or not is_possible(replace(least, max_len=self._modest.max_len))


def _reads_empty_slots(spec: Spec) -> bool:
    """Whether a lone sequence would be slowed much. AWS's libraries read every slot's cache."""
    if spec.framework == STATIC:
        return False
    held = Footprint.of(spec)
    positions = spec.num_blocks * spec.block_size if spec.paging else spec.slots * spec.max_len
    read = held.cache * spec.slots * min(spec.max_len, paging.USUAL_LENGTH) / positions
    return read > held.weights / 2
