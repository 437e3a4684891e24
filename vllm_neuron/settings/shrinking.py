"""The steps of the fallback chain for a build that is too large to compile or to load.

None of them makes a graph larger. Each returns a smaller Spec, or raises UnsupportedError if the
user's settings rule it out.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.device.buckets import round_up
from vllm_neuron.device.spec import (
    FEW_BUCKETS,
    FEWER_BLOCKS,
    FEWER_SEQUENCES,
    HIGH_INSTRUCTION_LIMIT,
    SHORTER_PREFILL,
    Spec,
)
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.compiler.cc_flags import LEVEL
from vllm_neuron.frameworks.static.graph.attention.choice import DENSE_ATTENTION
from vllm_neuron.settings import cache, cache_groups, framework, memory_budget, paging, prebuilt
from vllm_neuron.settings.flag_names import flag_of

_SHORTEST_PREFILL = 128
_SETS_LIMIT_OR_LEVEL = re.compile(f"{LEVEL.pattern}|--internal-max-instruction-limit")


def longest_prefill(spec: Spec) -> int:
    """Returns the most tokens of one prompt that a graph takes."""
    default = frameworks.describe(spec).longest_prefill
    if not (default and spec.task.generates):
        return spec.max_len
    chosen = spec.overrides.get("context_encoding_buckets") or spec.prefill_buckets
    return min(max(chosen or [default]), round_up(spec.max_len, _SHORTEST_PREFILL))


class Shrinker:
    def __init__(self, first: Spec, user_args: Mapping[str, Any]) -> None:
        """``first`` is the Spec that was made from ``user_args``."""
        self._user_args = user_args
        self._prefill_setting = _setting_of(
            first,
            first.prefill_buckets,
            "NEURON_CONTEXT_LENGTH_BUCKETS",
            "context_encoding_buckets",
        )
        self._decode_setting = _setting_of(
            first, first.decode_buckets, "NEURON_TOKEN_GEN_BUCKETS", "token_generation_buckets"
        )
        self.steps: dict[str, Callable[[Spec], Spec]] = {
            SHORTER_PREFILL: self._shorter_prefill,
            HIGH_INSTRUCTION_LIMIT: self._high_instruction_limit,
            FEWER_BLOCKS: self._fewer_blocks,
            FEW_BUCKETS: self._few_buckets,
            FEWER_SEQUENCES: self._fewer_sequences,
        }

    def useful_steps(self, spec: Spec) -> list[str]:
        """Returns those of the steps that would change the graphs."""
        description = frameworks.describe(spec)
        can_split = spec.task.generates and description.longest_prefill
        applies = {
            SHORTER_PREFILL: can_split and _halved_prefill(spec) >= description.shortest_prefill,
            HIGH_INSTRUCTION_LIMIT: HIGH_INSTRUCTION_LIMIT not in spec.fallbacks,
            FEWER_BLOCKS: spec.paging
            and spec.num_blocks > paging.blocks_for(1, spec, self._user_args),
            FEW_BUCKETS: not spec.few_buckets and spec.overrides.get("enable_bucketing", True),
            # A pooling model's graphs take a fixed number of tokens, whatever its slots.
            FEWER_SEQUENCES: spec.task.generates and spec.slots // 2 >= description.fewest_slots,
        }
        return [step for step, is_useful in applies.items() if is_useful]

    def repeat(self, spec: Spec, steps: list[str], built: Mapping[str, Any]) -> Spec:
        """Returns the Spec with the sizes that ``steps`` led to. ``built`` is their build's key.

        The steps themselves are not taken again, since the Spec may have those sizes already.
        """
        if SHORTER_PREFILL in steps and not self._prefill_setting:
            spec = replace(spec, prefill_buckets=built.get("NEURON_CONTEXT_LENGTH_BUCKETS"))
        if FEWER_SEQUENCES in steps and "max_num_seqs" not in self._user_args:
            spec = replace(spec, slots=built["max_num_seqs"])
        is_open = spec.paging and "num_gpu_blocks_override" not in self._user_args
        if is_open and {FEWER_BLOCKS, FEWER_SEQUENCES} & set(steps):
            spec = paging.with_blocks(spec, built.get("num_gpu_blocks_override", spec.num_blocks))
        if spec.paging and "groups" in built:
            spec = prebuilt.BuiltCache.of(built).applied(spec)
        return spec

    def refitted(self, spec: Spec, change: str) -> Spec:
        """Returns the Spec with sizes that fit, after a ``change`` that may need more memory.

        No size grows, since an earlier step may have lowered it for a reason of its own.
        """
        whole = replace(spec, stage=None)  # The other stages of a pipeline follow this one.
        user_args = {**self._user_args, "max_model_len": spec.max_len}
        # Dense attention also goes back to one cache group, unless it fits only with its groups,
        # or other stages have them already.
        if spec.paging and DENSE_ATTENTION in spec.fallbacks and not spec.stages:
            one_group = user_args | {"disable_hybrid_kv_cache_manager": True}
            if cache_groups.with_groups(spec, one_group) != spec:
                with suppress(UnsupportedError):
                    return _no_larger(cache.resize(spec, one_group), spec, user_args)
        if memory_budget.for_flags(whole, user_args).fits(whole):
            return spec
        try:
            sized = cache.resize(whole, user_args)
        except UnsupportedError as error:
            raise UnsupportedError(f"{change} does not fit. {error}") from error
        if spec.stages:
            flags = f"--max-num-seqs {sized.slots}"
            if spec.paging:
                flags += f" --num-gpu-blocks-override {sized.num_blocks}"
                flags += f" --block-size {sized.block_size}"
            raise UnsupportedError(
                f"{change} needs sizes that must be chosen before a pipeline starts. Pass {flags}."
            )
        return _no_larger(sized, spec, user_args)

    def _shorter_prefill(self, spec: Spec) -> Spec:
        if self._prefill_setting:
            raise UnsupportedError(
                f"A shorter prefill is ruled out by {self._prefill_setting}. Shorten or remove it."
            )
        longest = _halved_prefill(spec)
        buckets = [longest] if spec.few_buckets else sorted({_SHORTEST_PREFILL, longest})
        return _supported(replace(spec, prefill_buckets=buckets), "A shorter prefill")

    def _high_instruction_limit(self, spec: Spec) -> Spec:
        if flag := _SETS_LIMIT_OR_LEVEL.search(os.environ.get("NEURON_CC_FLAGS", "")):
            raise UnsupportedError(
                f"A higher limit on instructions is ruled out by {flag[0]} in NEURON_CC_FLAGS. "
                "Remove that flag."
            )
        return spec.after(HIGH_INSTRUCTION_LIMIT)

    def _fewer_blocks(self, spec: Spec) -> Spec:
        blocks = max(spec.num_blocks // 2, paging.blocks_for(1, spec, self._user_args))
        self._require_resizable("A smaller cache", "num_gpu_blocks_override", blocks, spec)
        if "kv_cache_memory_bytes" in self._user_args:
            raise UnsupportedError(
                "A smaller cache is ruled out by --kv-cache-memory-bytes. Lower or remove it."
            )
        return paging.with_blocks(spec, blocks)

    def _few_buckets(self, spec: Spec) -> Spec:
        if self._prefill_setting and self._decode_setting:
            raise UnsupportedError(
                f"Loading fewer graphs is ruled out by {self._prefill_setting} and "
                f"{self._decode_setting}. Give them fewer buckets, or remove them."
            )
        if spec.prefill_buckets and not self._prefill_setting:  # An earlier step chose them.
            spec = replace(spec, prefill_buckets=spec.prefill_buckets[-1:])
        return spec.after(FEW_BUCKETS)

    def _fewer_sequences(self, spec: Spec) -> Spec:
        change, smaller = "A smaller batch", replace(spec, slots=spec.slots // 2)
        self._require_resizable(change, "max_num_seqs", smaller.slots, spec)
        if not spec.paging and "num_gpu_blocks_override" in self._user_args:
            raise UnsupportedError(
                f"{change} is ruled out by --num-gpu-blocks-override. Remove it."
            )
        if spec.paging and not {"num_gpu_blocks_override", "kv_cache_memory_bytes"} & {
            *self._user_args
        }:
            smaller = paging.without_spare_blocks(smaller, self._user_args)
        return _supported(smaller, change)

    def _require_resizable(self, change: str, name: str, wanted: int, spec: Spec) -> None:
        """Raises UnsupportedError unless we may change the size that the argument ``name`` sets."""
        flag = flag_of(name)
        if name in self._user_args:
            raise UnsupportedError(f"{change} is ruled out by {flag}. Lower or remove that flag.")
        if spec.stages:  # The scheduler and the other stages have their sizes, in other processes.
            raise UnsupportedError(
                f"{change} must be chosen before a pipeline starts. Pass {flag} {wanted}."
            )


def _setting_of(first: Spec, buckets: list[int] | None, variable: str, key: str) -> str | None:
    """Returns the name of the setting with which the user chose some buckets, if any."""
    if first.overrides.get(key):
        return f"{key} in override_neuron_config"
    return variable if buckets else None


def _halved_prefill(spec: Spec) -> int:
    """Returns about half the longest prefill, or 0 if that is as short as it gets."""
    longest = longest_prefill(spec)
    halved = round_up(longest // 2, _SHORTEST_PREFILL)
    return halved if halved < longest else 0


def _no_larger(sized: Spec, before: Spec, user_args: Mapping[str, Any]) -> Spec:
    """Returns ``sized`` with a cache that holds no more sequences than before."""
    if not (sized.paging and before.paging) or "num_gpu_blocks_override" in user_args:
        return sized
    most = before.num_blocks
    if sized.paging.groups != before.paging.groups:
        most = paging.blocks_for(math.ceil(paging.sequences_held(before)), sized, user_args)
    return paging.with_blocks(sized, min(sized.num_blocks, most))


def _supported(spec: Spec, change: str) -> Spec:
    if objection := framework.why_unsupported(spec):
        raise UnsupportedError(f"{change} is not possible: {objection}.")
    return spec
