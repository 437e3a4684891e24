"""The host's side of the exact sampler: its input for some Rows, its counts and its results."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from vllm_neuron.device.buckets import round_up
from vllm_neuron.device.interface import LAST_SAMPLED, Result, Row
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.model.architecture import shared_config
from vllm_neuron.sampling import graph_format
from vllm_neuron.sampling.graph_format import FOLD, IS_DECIDED, LOG_TOTAL, MASK_BITS, Sizes
from vllm_neuron.sampling.types import MOST_SUPPRESSED, ExactSampling, Logits

COUNTS = "exact_sampler.counts"  # The name of the sampler's counts among a graph's state.
_GREEDY = ExactSampling(())


def sizes(spec: GraphSpec, positions: int) -> Sizes:
    """Returns the sampler's sizes, for graphs that sample up to ``positions`` in a row."""
    vocabulary = shared_config(spec.model).get_text_config().vocab_size
    suppressed = spec.suppressed_count
    on_device = suppressed if suppressed <= MOST_SUPPRESSED else 0
    return Sizes(vocabulary, spec.slots, positions, spec.lookahead + 1, on_device)


def settings(sizes: Sizes, batch: int, placed: Iterable[tuple[int, Row]] = ()) -> torch.Tensor:
    """Returns the sampler's input for a batch, given each Row with its index in that batch."""
    lines = [_greedy_line(sizes, sizes.slots)] * batch
    for index, row in placed:
        if row.outputs.tokens and isinstance(row.sampling, ExactSampling):
            token = row.tokens[0 if row.outputs.every_position else -1]
            lines[index] = graph_format.encode(sizes, row.slot, row.sampling, token)
        # The graph also needs the slot to keep logits, and to look up a token that is fed back.
        elif row.outputs.tokens or row.outputs.kept or row.tokens[0] == LAST_SAMPLED:
            lines[index] = _greedy_line(sizes, row.slot)
    return torch.from_numpy(np.array(lines, np.float32))


@functools.cache
def _greedy_line(sizes: Sizes, slot: int) -> list[float]:
    return graph_format.encode(sizes, slot, _GREEDY, 0)


def masks(
    sizes: Sizes, width: int, batch: int, positions: int, rows: Sequence[Row]
) -> list[torch.Tensor]:
    """Returns the Rows' masks for each share of the vocabulary, which has ``width`` tokens."""
    shares, count = -(-sizes.vocabulary // width), round_up(width, FOLD) // MASK_BITS
    # A share need not begin at a number's first bit, so it may reach into one more number.
    whole = np.full((batch, positions, shares * count + 1), 0xFFFF, np.uint16)
    for by_position, row in zip(whole, rows, strict=False):
        assert isinstance(row.sampling, ExactSampling)
        for numbers, mask in zip(by_position, row.sampling.masks, strict=False):
            for bitmask in mask.bitmasks:
                given = bitmask.view(np.uint16)[: len(numbers)]
                numbers[: len(given)] &= given
                numbers[len(given) :] = 0
            for token in mask.banned:
                numbers[token // MASK_BITS] &= 0xFFFF ^ (1 << token % MASK_BITS)
    by_share = []
    for first, shift in (divmod(share * width, MASK_BITS) for share in range(shares)):
        own: Any = whole[..., first : first + count]
        if shift:
            own = own >> shift | whole[..., first + 1 : first + count + 1] << MASK_BITS - shift
        by_share.append(torch.from_numpy(own.astype(np.float32)))
    return by_share


def restart_counts(
    rows: Sequence[Row], state: Sequence[Mapping[str, Any]], sizes: Sizes, wait: Callable[[], None]
) -> None:
    """Writes the counts of each Row that brings its prompt, into each core's ``state``.

    A graph that is still running would overwrite them, so this calls ``wait`` first.
    """
    for row in rows:
        update = row.sampling.penalties if isinstance(row.sampling, ExactSampling) else None
        if update and update.prompt is not None:
            width = state[0][COUNTS].shape[1]
            cores = 1 if width >= sizes.vocabulary else len(state)
            counts = np.zeros(width * cores, np.int32)
            counts[np.array(update.prompt, np.intp)] = 1
            np.add.at(counts, np.array(update.settled, np.intp), 2)
            shares = torch.from_numpy(counts).view(cores, width)
            wait()
            for rank, tensors in enumerate(state):
                tensors[COUNTS][row.slot].copy_(shares[rank % cores])


def logits_of(by_rank: Sequence[Any], index: int, vocabulary: int) -> Logits:
    """Copies one batch row's logits from the cores, each of which may hold only a share."""
    cores = -(-vocabulary // by_rank[0].shape[-1])
    if len(by_rank) < cores:
        raise RuntimeError(f"The graph returned {len(by_rank)} of {cores} shares of the logits.")
    shares = [each[index].cpu().float().numpy() for each in by_rank[:cores]]
    logits: Logits = (np.concatenate(shares, -1) if cores > 1 else shares[0])[:, :vocabulary]
    return logits


def complete(result: Result, row: Row, summaries: Sequence[Sequence[float]]) -> None:
    """Adds to a Result what the sampler's summaries say of its tokens, one summary for each."""
    sampling = row.sampling if isinstance(row.sampling, ExactSampling) else _GREEDY
    for index, values in enumerate(summaries):
        if not math.isfinite(values[LOG_TOTAL]):
            result.is_finite = False
        elif result.undecided_from is None:
            logprobs = None
            if sampling.logprobs is not None and values[IS_DECIDED]:
                logprobs = graph_format.logprobs_of(values, sampling)
            if logprobs:
                result.logprobs.append(logprobs)
            elif sampling.logprobs is not None or not values[IS_DECIDED]:
                result.undecided_from = index
