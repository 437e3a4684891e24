"""Chooses the buckets of NxDI's graphs over a paged cache.

NxDI compiles a prefill graph for each pair of a number of new tokens (a length) and a number of
cached tokens (a prefix). Each graph takes minutes to compile, so both lists are short.

In the plain graphs, a prefill starts exactly at one of the prefixes, so the gap between two of them
must not exceed the longest length. With our additions, a prefix is padded like any other input.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm_neuron.device.buckets import covering, fit, geometric_buckets, round_up
from vllm_neuron.device.spec import GraphSpec, Paging
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.nxdi.support import has_additions

_TILE = 128
_MOST_PREFIXES = 8
_USUAL_PREFIX_STEP, _USUAL_FIRST_PREFIX = 1024, 2048
# A decode bucket that is shorter than this saves too little time to be worth another graph.
_SHORTEST_DECODE = 512


class _Defaults(NamedTuple):
    lengths: list[int]
    prefix_step: int
    extra_prefixes: list[int]
    decode: list[int]


def paged_buckets(
    spec: GraphSpec,
    settings: Mapping[str, Any],
    lengths: list[int] | None,
    decode: list[int] | None,
) -> dict[str, list[int]]:
    """Returns NxDI's three bucket settings.

    ``lengths`` and ``decode`` are the user's prefill and decode buckets, if there are any.
    """
    assert spec.paging
    slot_length, block = settings["seq_len"], spec.paging.block_size
    choose = _padded_defaults if has_additions(spec) else _plain_defaults
    defaults = choose(spec.paging, slot_length)
    if spec.few_buckets or not settings.get("enable_bucketing", True):
        defaults = _Defaults(defaults.lengths[-1:], slot_length, [], [slot_length])
    longest = settings["max_context_length"]
    lengths = sorted({min(size, longest) for size in lengths or defaults.lengths})
    decode = [round_up(size, block) for size in decode or defaults.decode]
    if has_additions(spec):
        wanted = settings.get("prefix_buckets") or defaults.extra_prefixes
        prefixes = covering([round_up(size, block) for size in wanted], slot_length)
    else:
        prefixes = _exact_prefixes(settings, defaults, lengths, block)
    return {
        "context_encoding_buckets": lengths,
        "prefix_buckets": prefixes,
        "token_generation_buckets": covering(decode, slot_length),
    }


def longest_default(spec: GraphSpec) -> int:
    """Returns the longest of the default prefill buckets."""
    assert spec.paging
    slot_length = round_up(spec.max_len + spec.verify_width, max(_TILE, spec.paging.block_size))
    return _plain_defaults(spec.paging, slot_length).lengths[-1]


def shortest_useful(spec: GraphSpec) -> int:
    """Returns the least that the longest prefill bucket should be cut to.

    The plain graphs need a prefix, and so more graphs, for every multiple of that bucket.
    """
    if has_additions(spec) or not spec.paging:
        return _TILE
    return max(_TILE, spec.paging.block_size, spec.max_len // (4 * _MOST_PREFIXES))


def prefill_pairs(spec: GraphSpec, pairs: list[list[int]]) -> list[list[int]]:
    """Returns those of NxDI's pairs of a length and a prefix that get a graph with our additions.

    After a prefix, three default lengths are enough: a short one for the end of a prefix hit, the
    longest for the chunks of a long prompt, and one between.
    """
    if spec.prefill_buckets or spec.overrides.get("context_encoding_buckets"):
        return pairs
    lengths = sorted({length for length, _ in pairs})
    resumed = {lengths[0], fit(lengths, lengths[-1] // 4), lengths[-1]}
    return [pair for pair in pairs if not pair[1] or pair[0] in resumed]


def _exact_prefixes(
    settings: Mapping[str, Any], defaults: _Defaults, lengths: list[int], block: int
) -> list[int]:
    slot_length, max_gap = settings["seq_len"], lengths[-1] // block * block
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
    return prefixes[1:-1]


def _padded_defaults(paging: Paging, slot_length: int) -> _Defaults:
    """Returns the default buckets for padded prefixes. They make no more graphs than the plain."""
    plain = _plain_defaults(paging, slot_length)
    longest = plain.lengths[-1]
    prefixes = geometric_buckets(min(2 * longest, _USUAL_FIRST_PREFIX), slot_length)
    return plain._replace(lengths=geometric_buckets(_TILE, longest), extra_prefixes=prefixes)


def _plain_defaults(paging: Paging, slot_length: int) -> _Defaults:
    """Returns the default buckets of the plain graphs."""
    unit = max(_TILE, paging.block_size)
    usual = min(slot_length // 4, _USUAL_PREFIX_STEP)
    step = round_up(max(slot_length // _MOST_PREFIXES, usual), unit)
    lengths = [max(round_up(paging.chunk, _TILE), step)]
    while lengths[0] > 2 * _TILE or (len(lengths) == 1 and lengths[0] > _TILE):
        lengths.insert(0, round_up(lengths[0] // 4, _TILE))
    # Most shared prefixes are short system prompts, so we add a prefix at half the first step.
    halves = [round_up(step // 2, unit)] if step <= _USUAL_PREFIX_STEP else []
    shortest_decode = min(_SHORTEST_DECODE, round_up(slot_length // 4, _TILE))
    return _Defaults(lengths, step, halves, geometric_buckets(shortest_decode, slot_length))
