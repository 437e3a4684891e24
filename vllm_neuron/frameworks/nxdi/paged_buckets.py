"""The buckets of NxDI's graphs over a paged cache.

NxDI compiles a prefill graph for each pair of a length and a cached prefix, and each graph takes
minutes, so both lists are short. A prefill starts exactly at one of the prefixes, so the longest
length must reach from each prefix to the next.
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
# Attending to a shorter context than this saves too little of a decode to be worth a graph.
_SHORTEST_DECODE = 512


class _Defaults(NamedTuple):
    lengths: list[int]
    prefix_step: int
    extra_prefixes: list[int]
    decode: list[int]


def paged_buckets(
    spec: Spec, settings: Mapping[str, Any], lengths: list[int] | None, decode: list[int] | None
) -> dict[str, list[int]]:
    """NxDI's three bucket settings. ``lengths`` and ``decode`` are the user's own, if any."""
    assert spec.paging
    line, block = settings["seq_len"], spec.paging.block_size
    defaults = (_of_version_1 if spec.graph_version == 1 else _of_version_2)(spec.paging, line)
    longest = settings["max_context_length"]
    lengths = sorted({min(size, longest) for size in lengths or defaults.lengths})
    reach = lengths[-1] // block * block
    if not reach:
        raise UnsupportedError(
            f"The longest prefill bucket ({lengths[-1]}) is shorter than a block ({block}). "
            "Choose longer buckets, or a smaller --block-size."
        )
    step = min(defaults.prefix_step, reach)
    wanted = settings.get("prefix_buckets") or [
        *(size for size in defaults.extra_prefixes if size < step),
        *range(step, line, step),
    ]
    prefixes = [0]
    for mark in covering([round_up(size, block) for size in wanted], line):
        prefixes += [*range(prefixes[-1] + reach, mark, reach), mark]
    decode = [round_up(size, block) for size in decode or defaults.decode]
    return {
        "context_encoding_buckets": lengths,
        "prefix_buckets": prefixes[1:-1],
        "token_generation_buckets": covering(decode, line),
    }


def _of_version_2(paging: Paging, line: int) -> _Defaults:
    unit = max(_TILE, paging.block_size)
    step = round_up(max(line // _MOST_PREFIXES, min(line // 4, _USUAL_PREFIX_STEP)), unit)
    lengths = [max(round_up(paging.chunk, _TILE), step)]
    while lengths[0] > 2 * _TILE or (len(lengths) == 1 and lengths[0] > _TILE):
        lengths.insert(0, round_up(lengths[0] // 4, _TILE))
    # Most shared prefixes are short system prompts, so the first step is cut in two.
    halves = [round_up(step // 2, unit)] if step <= _USUAL_PREFIX_STEP else []
    shortest_decode = min(_SHORTEST_DECODE, round_up(line // 4, _TILE))
    return _Defaults(lengths, step, halves, ladder(shortest_decode, line))


def _of_version_1(paging: Paging, line: int) -> _Defaults:
    """Stored builds of that version have these graphs and no others, so this must not change."""
    step = round_up(line // _MOST_PREFIXES, max(_TILE, paging.block_size))
    lengths = ladder(_TILE, max(round_up(paging.chunk, _TILE), step), 4)
    return _Defaults(lengths, step, [], ladder(_TILE, line))
