"""Chooses the batch sizes of the compiled decode graphs, and the context lengths of each.

Both come in ascending order. Every graph's code takes memory that the cache could have had, so only
the batch that mostly runs gets a length for every power of two.
"""

from __future__ import annotations

from collections.abc import Sequence

from vllm_neuron.device.buckets import covering, geometric_buckets, round_up
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.static.graph.attention.layout import CacheLayout
from vllm_neuron.frameworks.static.graph.layers import moe
from vllm_neuron.frameworks.static.graph.prepare import prepared_meta_model
from vllm_neuron.frameworks.static.graph.sizeless import remembered
from vllm_neuron.machine.hardware import CORE_BYTES
from vllm_neuron.model.architecture import experts_per_token

TILE = 128  # A core works on this many tokens at a time.
_SHORTEST = 512  # A shorter context would save too little time to be worth another graph.
_FEW_ROWS = 4  # On Trn1, fewer rows than this gathered their experts no faster.
# The most positions in a list of pages, unless one row has more. A graph's scratchpad holds a
# layer's share of them, and a call that reads this many gains little from more.
_LONGEST_LIST = 2**20


def dense(spec: GraphSpec, block: int) -> dict[int, list[int]]:
    """Returns the lengths by batch size, for graphs in which every row reads equally much."""
    longest = round_up(spec.max_len, block)
    full = _rounded(spec.decode_buckets or _geometric(spec, _SHORTEST, longest), block, longest)
    batches, usual = _batches(spec, longest)
    return dict.fromkeys(batches, full[::-2][:2][::-1]) | {spec.slots: full[-1:]} | {usual: full}


def paged(spec: GraphSpec, layout: CacheLayout, longest_row: int) -> dict[int, list[int]]:
    """Returns the lengths by batch size, for graphs whose rows share one list of pages."""
    page, row = layout.page_size, round_up(longest_row, layout.page_size)
    batches, usual = _batches(spec, round_up(spec.max_len, layout.block_size))

    def lengths(batch: int) -> list[int]:
        longest = _longest_average(layout, row, batch)
        if batch == usual:
            return _rounded(spec.decode_buckets or _geometric(spec, _SHORTEST, row), page, longest)
        if batch == spec.slots:
            return [longest]
        if gathers_experts(spec, batch) or layout.bytes_per_slot:
            shortest = _SHORTEST * (4 if batch == 1 else 1)
            return _rounded(_geometric(spec, shortest, row, 4), page, longest)
        # Further rows cost little, so this batch needs only lists shorter than a full batch's.
        return _rounded(_geometric(spec, _SHORTEST // 2, row, 4), page, longest)[:2]

    return {batch: lengths(batch) for batch in batches}


def drafting(spec: GraphSpec, layout: CacheLayout) -> dict[int, list[int]]:
    """Returns the lengths by batch size, for the graphs that draft. All of those read pages.

    Drafts pay mostly for a few rows, so a full batch gets only two lengths.
    """
    page, row = layout.page_size, round_up(spec.max_len, layout.page_size)
    if spec.cpu:
        return {at + 1: list(range(page, row + 1, page)) for at in range(spec.slots)}

    def lengths(batch: int) -> list[int]:
        longest = _longest_average(layout, row, batch)
        return _rounded(_geometric(spec, _SHORTEST, longest, 4), page, longest)

    few = spec.slots if spec.few_buckets else min(_FEW_ROWS, spec.slots)
    full = {spec.slots: lengths(spec.slots)[::-2][:2][::-1]} if few < spec.slots else {}
    return {few: lengths(few)} | full


def gathers_experts(spec: GraphSpec, rows: int) -> bool:
    model = prepared_meta_model(spec)
    block = remembered(spec, "experts", lambda: next(filter(moe.is_stacked, model.modules()), None))
    if not (block and block.method is moe.Method.FASTEST):
        return False
    return moe.gathering_wins(rows * experts_per_token(model.config), block.num_experts)


def _longest_average(layout: CacheLayout, row: int, batch: int) -> int:
    """Returns the context length of a batch's longest list of pages."""
    # Only rows that share a prefix can list more than a core has room for.
    most = max(min(_LONGEST_LIST, CORE_BYTES // max(layout.bytes_per_token, 1)), row)
    return min(row, round_up(-(-most // batch), layout.page_size))


def _batches(spec: GraphSpec, longest: int) -> tuple[list[int], int]:
    """Returns the batch sizes, and the one that mostly runs."""
    if longest <= TILE or spec.few_buckets:
        return [spec.slots], spec.slots
    small, usual = max(spec.slots // 4, 1), spec.slots
    if spec.stages:  # Each stage works on a share of the sequences at a time.
        small = usual = -(-spec.slots // spec.steps_in_flight)
    batches = {small, spec.slots}
    # A lone row gets graphs of its own if it then reads far fewer experts.
    if gathers_experts(spec, 1) and not (small <= _FEW_ROWS and gathers_experts(spec, small)):
        batches.add(1)
    return sorted(batches), usual


def _geometric(spec: GraphSpec, shortest: int, longest: int, factor: int = 2) -> list[int]:
    return [] if spec.few_buckets else geometric_buckets(shortest, longest, factor)


def _rounded(sizes: Sequence[int], unit: int, longest: int) -> list[int]:
    return covering([round_up(size, unit) for size in sizes], longest)
