"""Finds the largest sizes that fit in memory, and refuses those that do not."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import DoesNotFitError
from vllm_neuron.frameworks.memory.footprint import Estimator, Footprint, gib
from vllm_neuron.frameworks.memory.loaded_graphs import LOAD_LIMIT
from vllm_neuron.machine import hardware
from vllm_neuron.model.architecture import ModelDims

_SHORTEST = 128
# Once the default length has shrunk to this, the number of slots shrinks before the length does
# again.
_USEFUL_LENGTH = 1024
_GRAPH_MARGIN = 0.5  # The graphs may take this share more than their estimate.
_PREFILL_TOKENS = 512


def budget(spec: Spec, user_args: Mapping[str, Any]) -> int:
    """Returns how many bytes the model may use on each core, or on the host in CPU mode."""
    total = hardware.host_bytes() if spec.cpu else hardware.CORE_BYTES
    return int(total * user_args.get("gpu_memory_utilization", 0.9))


def for_flags(spec: Spec, user_args: Mapping[str, Any]) -> MemoryBudget:
    return MemoryBudget(spec, budget(spec, user_args), user_args.get("kv_cache_memory_bytes"))


def margin(spec: Spec, footprint: Footprint) -> int:
    """Returns how many of a core's bytes should stay free, in case the estimate is too low.

    A layer's scores are the activation that grows with the length. The estimate takes a graph to
    hold only a part of them at a time.
    """
    heads = -(-ModelDims.of(spec.model).heads // spec.tp)
    scores = heads * min(_PREFILL_TOKENS, spec.max_len) * spec.max_len * 4
    return max(int(_GRAPH_MARGIN * footprint.graphs), 2 * scores)


def halvings(spec: Spec, fixed_len: bool, fixed_slots: bool) -> Iterator[Spec]:
    """Yields the Spec and then ever smaller ones, each with about half the length or slots.

    A size that is fixed does not change.
    """
    while True:
        yield spec
        can_shorten = not fixed_len and spec.max_len > _SHORTEST
        if can_shorten and spec.max_len > _USEFUL_LENGTH:
            spec = replace(spec, max_len=max(spec.max_len // 2, _USEFUL_LENGTH))
        elif not fixed_slots and spec.slots > 1:
            spec = replace(spec, slots=spec.slots // 2)
        elif can_shorten:
            spec = replace(spec, max_len=max(spec.max_len // 2, _SHORTEST))
        else:
            return


def largest(limit: int, fits: Callable[[int], bool]) -> int:
    """Returns the largest count up to ``limit`` that fits, or 0 if none does."""
    return bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))


class MemoryBudget:
    """Tests Specs against one core's memory budget, and against the user's limit for the cache.

    The budget is for tensors. The graphs use what it leaves of a core, and take from it only what
    they need beyond that.
    """

    def __init__(self, spec: Spec, budget: int, cache_limit: int | None = None) -> None:
        self._estimator = Estimator(spec)
        self._budget = budget
        self._cache_limit = cache_limit or budget
        self.holds_weights = self._estimator.weights <= budget  # If not, no sizes can help.

    def fits(self, spec: Spec) -> bool:
        return self.holds_weights and all(
            each.total <= self._for_tensors(each) and each.cache <= self._cache_limit
            for each in self._estimator.by_stage(spec)
        )

    def footprint(self, spec: Spec) -> Footprint:
        return self._estimator.footprint(spec)

    def most_blocks(
        self, spec: Spec, cache_bytes: int = sys.maxsize, keeps_margin: bool = False
    ) -> int:
        """Returns the most blocks with which the Spec fits, and has at most ``cache_bytes``."""
        assert spec.paging
        sizes = (replace(spec, paging=replace(spec.paging, num_blocks=count)) for count in (0, 1))
        most = sys.maxsize
        for empty, with_one in zip(*map(self._estimator.by_stage, sizes), strict=True):
            room = self._for_tensors(empty) - empty.total
            room = min(room, min(self._cache_limit, cache_bytes) - empty.cache)
            if keeps_margin:
                room = min(room, LOAD_LIMIT - empty.with_graphs - margin(spec, empty))
            if room < 0:
                return 0
            if per_block := with_one.cache - empty.cache:  # Recurrent layers keep none.
                most = min(most, room // per_block)
        return most

    def refusal(self, spec: Spec, with_least_cache: Callable[[Spec], Spec]) -> DoesNotFitError:
        """Returns the error for a Spec that does not fit, with settings that would help."""
        stages = self._estimator.by_stage(spec)
        needed = max(stages, key=lambda each: each.total - self._for_tensors(each))
        budget = self._for_tensors(needed)
        available = min(budget, needed.total - needed.cache + self._cache_limit)
        if spec.paging and self.fits(with_least_cache(spec)):
            remedies = [f"--num-gpu-blocks-override {self.most_blocks(spec)}"]
        elif self.holds_weights:
            remedies = _smaller_sizes(spec, lambda each: self.fits(with_least_cache(each)))
        else:
            remedies = []
        if needed.adapters:
            remedies.append("a lower --max-lora-rank or --max-loras")
        if needed.total <= budget:
            remedies.append("a larger --kv-cache-memory-bytes")
        else:
            remedies.append("a smaller model or dtype" if spec.cpu else "more cores")
        where = "of host memory" if spec.cpu else f"on each of {spec.tp} NeuronCores"
        adapters = f"{gib(needed.adapters)} of LoRA adapters, " if needed.adapters else ""
        beside = f" beside about {gib(needed.graphs)} of graphs" if budget < self._budget else ""
        held = f"{spec.num_blocks} blocks, " * bool(spec.paging)
        return DoesNotFitError(
            f"The model needs {gib(needed.total)} {where} ({gib(needed.weights)} of weights, "
            f"{adapters}the rest cache for {held}max_num_seqs={spec.slots} and "
            f"max_model_len={spec.max_len}), and {gib(available)} is available{beside}. "
            f"Use {', or '.join(remedies)}."
        )

    def _for_tensors(self, footprint: Footprint) -> int:
        if not footprint.graphs:
            return self._budget
        return max(min(self._budget, LOAD_LIMIT - footprint.graphs), 0)


def _smaller_sizes(spec: Spec, fits: Callable[[Spec], bool]) -> list[str]:
    """Returns alternative flags, each of which would make the model fit."""

    def longest(slots: int) -> int:
        return _SHORTEST * largest(
            spec.max_len // _SHORTEST,
            lambda steps: fits(replace(spec, slots=slots, max_len=steps * _SHORTEST)),
        )

    flags = []
    if length := longest(spec.slots):
        flags.append(f"--max-model-len {length}")
    if slots := largest(spec.slots, lambda count: fits(replace(spec, slots=count))):
        flags.append(f"--max-num-seqs {slots}")
    if not flags and (length := longest(1)):
        flags.append(f"--max-num-seqs 1 --max-model-len {length}")
    return flags
