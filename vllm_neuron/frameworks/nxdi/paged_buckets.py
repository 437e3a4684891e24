"""Chooses the buckets of NxDI's graphs over a paged cache.

NxDI compiles a prefill graph for each pair of a number of new tokens (a length) and a number of
cached tokens (a prefix). Each graph takes minutes to compile, so both lists are short. A prefill
starts exactly at one of the prefixes, so the gap between two prefixes must not exceed the longest
length.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm_neuron.device.buckets import covering, ladder, round_up
from vllm_neuron.device.spec import Paging, Spec
from vllm_neuron.errors import UnsupportedError

_TILE = 128
_MOST_PREFIXES = 8
_USUAL_PREFIX_STEP = 1024
# A decode bucket that is shorter than this saves too little time to be worth another graph.
_SHORTEST_DECODE = 512


class _Defaults(NamedTuple):
    lengths: list[int]
    prefix_step: int
    extra_prefixes: list[int]
    decode: list[int]


def paged_buckets(
    spec: Spec, settings: Mapping[str, Any], lengths: list[int] | None, decode: list[int] | None
) -> dict[str, list[int]]:
    """Returns NxDI's three bucket settings.

    ``lengths`` and ``decode`` are the user's prefill and decode buckets, if there are any.
    """
    assert spec.paging
    slot_length, block = settings["seq_len"], spec.paging.block_size
    defaults = (_version_1_defaults if spec.graph_version == 1 else _version_2_defaults)(
        spec.paging, slot_length
    )
    longest = settings["max_context_length"]
    lengths = sorted({min(size, longest) for size in lengths or defaults.lengths})
    max_gap = lengths[-1] // block * block
    if not max_gap:
        raise UnsupportedError(
            f"The longest prefill bucket ({lengths[-1]}) is shorter than a block ({block}). "
            "Choose longer buckets, or a smaller --block-size."
        )
    step = min(defaults.prefix_step, max_gap)
    wanted = settings.get("prefix_buckets") or [
        *(size for size in defaults.extra_prefixes if size < step),
        *range(step, slot_length, step),
    ]
    prefixes = [0]
    for prefix in covering([round_up(size, block) for size in wanted], slot_length):
        prefixes += [*range(prefixes[-1] + max_gap, prefix, max_gap), prefix]
    decode = [round_up(size, block) for size in decode or defaults.decode]
    return {
        "context_encoding_buckets": lengths,
        "prefix_buckets": prefixes[1:-1],
        "token_generation_buckets": covering(decode, slot_length),
    }


def _version_2_defaults(paging: Paging, slot_length: int) -> _Defaults:
    """Returns the default buckets of graph version 2."""
    unit = max(_TILE, paging.block_size)
    step = round_up(
        max(slot_length // _MOST_PREFIXES, min(slot_length // 4, _USUAL_PREFIX_STEP)), unit
    )
    lengths = [max(round_up(paging.chunk, _TILE), step)]
    while lengths[0] > 2 * _TILE or (len(lengths) == 1 and lengths[0] > _TILE):
        lengths.insert(0, round_up(lengths[0] // 4, _TILE))
    # Most shared prefixes are short system prompts, so we add a prefix at half the first step.
    halves = [round_up(step // 2, unit)] if step <= _USUAL_PREFIX_STEP else []
    shortest_decode = min(_SHORTEST_DECODE, round_up(slot_length // 4, _TILE))
    return _Defaults(lengths, step, halves, ladder(shortest_decode, slot_length))


def _version_1_defaults(paging: Paging, slot_length: int) -> _Defaults:
    """Returns the default buckets of graph version 1.

    Stored builds of that version have these graphs and no others, so the result must not change.
    """
    step = round_up(slot_length // _MOST_PREFIXES, max(_TILE, paging.block_size))
    lengths = ladder(_TILE, max(round_up(paging.chunk, _TILE), step), 4)
    return _Defaults(lengths, step, [], ladder(_TILE, slot_length))
