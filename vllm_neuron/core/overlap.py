"""Decides whether a step can be launched while the one before it is still on the device."""

from __future__ import annotations

from vllm_neuron.core.sequence import Sequence, Work
from vllm_neuron.device.interface import Capabilities, Mode, Row


def can_follow(capabilities: Capabilities, last: list[tuple[Work, Row]], works: list[Work]) -> bool:
    """Whether ``works`` can be launched before the results of the ``last`` Rows are read."""
    if capabilities.independent_steps > 1:
        return all(map(_is_known, works))
    if not capabilities.feeds_back_tokens:
        return False
    only_decodes = not any(row.is_prefill or len(row.tokens) > 1 for _, row in last)
    if not (capabilities.keeps_last_tokens or only_decodes):
        return False
    sampled = {
        work.sequence
        for work, row in last
        if (row.outputs.tokens or row.outputs.kept) and row.mode is Mode.PLAIN
    }
    return all(
        _is_fed_back(work, sampled) or (capabilities.keeps_last_tokens and _is_known(work))
        for work in works
    )


def _is_fed_back(work: Work, sampled: set[Sequence]) -> bool:
    """Whether the work decodes a token that the device is sampling now."""
    sequence = work.sequence
    return (
        sequence in sampled
        and work.start == len(sequence.tokens) == sequence.cached_length == work.end - 1
        and not work.drafts
    )


def _is_known(work: Work) -> bool:
    """Whether the host has all of the work's tokens, and can plan it without calling the device."""
    sequence = work.sequence
    if sequence.media and not sequence.media.is_encoded(sequence.cached_length, work.end):
        return False
    return work.end <= len(sequence.tokens) and not (work.drafts or sequence.is_scoring)
