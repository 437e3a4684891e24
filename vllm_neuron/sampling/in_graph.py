"""The exact sampler, which runs at the end of NxDI's graphs and of the static graphs.

It picks the token that the host's sampler would pick from the same random numbers. Each core works
on its own share of the vocabulary, and the cores exchange a few numbers four times:

1. Each core's likeliest tokens, from which every core gets the overall ones and top-k's cutoff.
2. Each core's total weight. Top-p can now be applied to the likeliest tokens, and if it keeps only
   some of those, the token is drawn from them. Two tokens are also drawn as if there were no top-p.
3. Those two tokens, from the cores that hold them.
4. The weight of the tokens that are likelier than each, which says whether top-p keeps it. Taking
   the first one that is kept is rejection sampling, and so is exact.

If neither is kept, the position is left undecided, and the host samples it.

A core has 128 lanes, and each row of a tensor goes to one of them. A batch has too few rows to fill
the lanes, so the vocabulary is folded into rows of 128 tokens once, and stays folded.

Below, B is the batch size, T the number of positions in a row, and N is B times T. W is the width
of a core's share, and G the number of rows that it is folded into.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.sampling.graph_format import (
    FOLD,
    LOWEST,
    MASK_BITS,
    MOST_LOGPROBS,
    NO_TOKEN,
    SETTINGS,
    Columns,
    Sizes,
)
from vllm_neuron.sampling.graph_ops import (
    arange,
    constant,
    in_groups,
    split,
    take,
    take_groups,
    with_slots_written,
)
from vllm_neuron.sampling.ranking import top, top_of_groups
from vllm_neuron.sampling.types import CANDIDATES, TRIES

_NO_ID = 2.0**25  # The places that pad the last row get ids past every vocabulary.


class State(NamedTuple):
    """What the sampler keeps on the device between calls. Both tensors are int32."""

    # [slots + 1, W]: twice how often the output has each token, plus 1 if the prompt has it.
    counts: Tensor
    last_tokens: Tensor  # [slots + 1]: the token that was last sampled for each slot.

    @classmethod
    def zeros(cls, sizes: Sizes, width: int) -> State:
        shapes = (sizes.slots + 1, width), (sizes.slots + 1,)
        return cls(*(torch.zeros(shape, dtype=torch.int32) for shape in shapes))


class Shard(NamedTuple):
    """This core's place among those that share the vocabulary."""

    rank: Tensor  # It is a tensor, because one trace serves every core.
    gather: Callable[[Tensor], Tensor]  # Joins all cores' tensors along the last dimension.

    def exchange(self, *parts: Tensor) -> tuple[Tensor, ...]:
        """Takes [N, n] tensors, and returns [N, cores, n] for each, in one collective."""
        joined = torch.cat(parts, -1)
        by_core = self.gather(joined).reshape(len(joined), -1, joined.shape[-1])
        return split(by_core, [part.shape[-1] for part in parts])


class Sampled(NamedTuple):
    tokens: Tensor  # [B, T] int32
    summary: Tensor  # [B, T, n], as graph_format.Summary describes it.
    state: State


def fed_back(ids: Tensor, settings: Tensor, state: State) -> Tensor:
    """Replaces each negative id in [B, n] with the token that was last sampled for its slot."""
    last = state.last_tokens.index_select(0, settings[:, 0].long())
    return torch.where(ids < 0, last[:, None].to(ids.dtype), ids)


def sample(
    logits: Tensor,
    ids: Tensor,
    settings: Tensor,
    state: State,
    shard: Shard,
    sizes: Sizes,
    masks: Tensor | None = None,
) -> Sampled:
    """Samples from float32 ``logits`` [B, T, W].

    ``ids`` are the graph's input tokens, of which only drafts are read, and ``settings`` has a row
    from ``graph_format.encode`` for each batch row. ``masks`` [B, T, G * 128 / MASK_BITS] has the
    bits of the tokens that are allowed in this core's share.
    """
    batch, positions, width = logits.shape
    widths = [len(SETTINGS), sizes.settled, TRIES * sizes.positions, *[1] * sizes.suppressed]
    named, settled, uniforms, *suppressed = split(settings, widths)
    slots = named[:, 0].long()
    by_position = named[:, None].expand(-1, positions, -1).flatten(0, 1)
    row = Columns(split(by_position, [1] * len(SETTINGS)))
    first_id = shard.rank.float() * width
    places = np.pad(np.arange(width, dtype=np.float32), (0, -width % FOLD), constant_values=_NO_ID)
    vocabulary = constant(places.reshape(-1, FOLD), logits) + first_id
    logits = in_groups(logits.flatten(0, 1), FOLD, LOWEST)
    logits = torch.where(vocabulary < sizes.vocabulary, logits.clamp(min=LOWEST), LOWEST)

    counts = in_groups(state.counts.index_select(0, slots), FOLD, 0)
    for token in settled.unbind(1):
        counts = torch.where(vocabulary == token[:, None, None], counts + 2, counts)
    own = row.input_token.reshape(batch, positions)[:, :1]
    own = torch.where(own == NO_TOKEN, own, fed_back(own, settings, state))
    inputs = torch.cat([own, ids[:, 1:positions].float()], 1) if positions > 1 else own
    scores = _penalised(logits, _uses(counts, inputs, vocabulary), row)
    for column in suppressed:
        token = column.expand(-1, positions).reshape(-1, 1, 1)
        scores = torch.where(vocabulary == token, LOWEST, scores)
    if masks is not None:
        is_banned = _bits(masks).reshape(scores.shape) == 0
        scores = torch.where(is_banned, LOWEST, scores)
        logits = torch.where(is_banned & (row.reports_masked[..., None] > 0), LOWEST, logits)

    reported = torch.where(row.reports_processed[..., None] > 0, scores, logits)
    uniforms = uniforms[:, : TRIES * positions].reshape(-1, TRIES)
    summary = _Draw(scores, reported, vocabulary, width, shard, row).summary(uniforms)
    summary = summary.reshape(batch, positions, -1)
    tokens = summary[..., 0].clamp(0, sizes.vocabulary - 1).int()
    state = State(
        with_slots_written(state.counts, slots, counts.flatten(1)[:, :width]),
        state.last_tokens.index_copy(0, slots, tokens[:, 0]),
    )
    return Sampled(tokens, summary, state)


def _bits(numbers: Tensor) -> Tensor:
    """Takes whole numbers apart, with exact steps in float32 in place of integer shifts."""
    halvings = constant(0.5 ** np.arange(MASK_BITS, dtype=np.float32), numbers)
    shifted = (numbers[..., None] * halvings).floor()
    return shifted - 2 * (shifted * 0.5).floor()


def _uses(counts: Tensor, inputs: Tensor, vocabulary: Tensor) -> Tensor:
    """Returns each position's counts [N, G, 128], with the row's ``inputs`` up to its own."""
    running, by_position = counts.float(), []
    for token in inputs.unbind(1):
        running = torch.where(vocabulary == token[:, None, None], running + 2, running)
        by_position.append(running)
    return torch.stack(by_position, 1).flatten(0, 1) if len(by_position) > 1 else running


def _penalised(logits: Tensor, used: Tensor, row: Columns[Tensor]) -> Tensor:
    repetition = row.repetition[..., None]
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    times = (used * 0.5).floor()
    subtracted = times * row.frequency[..., None] + times.clamp(max=1) * row.presence[..., None]
    # An extreme penalty could overflow, and the search for the likeliest needs finite values.
    return torch.where(used > 0, (repeated - subtracted).clamp(LOWEST, -LOWEST), logits)


class _Draw:
    """Draws a token for each position of ``scores``, which are the penalised logits [N, G, 128]."""

    def __init__(
        self,
        scores: Tensor,
        reported: Tensor,
        ids: Tensor,
        width: int,
        shard: Shard,
        row: Columns[Tensor],
    ) -> None:
        self._scores, self._reported, self._ids = scores, reported, ids
        self._width, self._first_id = width, shard.rank.float() * width
        self._shard, self._row = shard, row

    def summary(self, uniforms: Tensor) -> Tensor:
        row = self._row
        best, best_ids, listed, listed_ids, log_total = self._likeliest()
        peak = best[:, :1]
        is_listed_k = (row.top_k > 0) & (row.top_k <= CANDIDATES)
        kth = torch.where(arange(CANDIDATES, best) == row.top_k - 1, best, LOWEST).amax(-1, True)
        floor = torch.maximum(kth, peak - row.margin)
        uncut = ((self._scores - peak[..., None]) / row.temperature[..., None]).exp()
        weights = torch.where(self._scores >= floor[..., None], uncut, 0.0)
        top_p_floor = torch.maximum(kth, peak - row.top_p_margin)
        by_group = weights.sum(-1)
        totals, top_p_totals = self._shard.exchange(
            by_group.sum(-1, keepdim=True),
            _total(torch.where(self._scores >= top_p_floor[..., None], uncut, 0.0))[:, None],
        )
        total = totals.sum(-2)
        # Top-p keeps a token if those ahead of it weigh less than this.
        limit = torch.where(row.top_p < 1, row.top_p * top_p_totals.sum(-2), -LOWEST)

        best_weights = ((best - peak) / row.temperature).exp()
        is_kept = (best >= floor) & (_weight_ahead(best, best_ids, best_weights) < limit)
        kept_weights = torch.where(is_kept, best_weights, 0.0)
        lowest = torch.where(is_kept, best, peak).amin(-1, keepdim=True)
        lowest_id = torch.where(is_kept & (best == lowest), best_ids, -LOWEST).amin(-1, True)
        is_narrow = lowest > best[:, -1:]
        is_greedy = row.is_greedy > 0
        narrow_id = _draw_in_order_of_ids(kept_weights, best_ids, uniforms[:, :1])

        core, rest = _invert(totals[:, None, :, 0], uniforms * total)
        tried = _invert_groups(weights, by_group, rest)[0] + self._first_id
        tried = torch.where(core == self._shard.rank.float(), tried, -1.0)
        is_direct = is_narrow | is_greedy
        tried = torch.where(is_direct, torch.where(is_greedy, best_ids[:, :1], narrow_id), tried)
        tokens, logits, ranks, ahead, likelier = self._examine(tried, weights)

        has_wide_k = (row.top_k > 0) & ~is_listed_k
        is_accepted = is_direct | ((ahead < limit) & ~(has_wide_k & (likelier >= row.top_k)))
        is_accepted = is_accepted & (peak > torch.full_like(peak, LOWEST))  # Masks may allow none.
        first = torch.where(is_accepted, arange(TRIES, best), TRIES - 1.0).amin(-1, keepdim=True)
        is_cut = (row.top_p < 1) | has_wide_k
        scalars = (
            take(tokens, first),
            take(is_accepted.float(), first),
            log_total,
            take(logits, first),
            take(ranks, first),
            torch.where(is_narrow, kept_weights.sum(-1, True), torch.where(is_cut, 0.0, total)),
            torch.where(is_narrow, lowest, floor),
            torch.where(is_narrow, lowest_id, 0.0),
        )
        return torch.cat([*scalars, listed, listed_ids], -1)

    def _likeliest(self) -> tuple[Tensor, ...]:
        """Returns the best scores and ids, the best reported logits and ids, and the log-total."""
        best, best_places = top_of_groups(self._scores, CANDIDATES)
        listed, listed_places = top_of_groups(self._reported, MOST_LOGPROBS)
        total = _total((self._reported - listed[:, :1, None]).exp())[:, None]
        best, best_ids, listed, listed_ids, totals = self._shard.exchange(
            best, best_places + self._first_id, listed, listed_places + self._first_id, total
        )
        peaks = listed[..., :1]
        peak = peaks.amax(-2, keepdim=True)
        log_total = (totals * (peaks - peak).exp()).sum(-2).log() + peak[..., 0]
        return *_merged(best, best_ids), *_merged(listed, listed_ids), log_total

    def _examine(self, tried: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """Takes [N, TRIES] token ids, of which each core needs only those that it holds.

        Returns the ids, their reported logits and ranks, the weight that is ahead of each in
        top-p's order, and the number of tokens that are likelier.
        """
        places = tried - self._first_id
        is_held = (places >= 0) & (places < self._width)
        held = tried, _take_folded(self._scores, places), _take_folded(self._reported, places)
        shared = self._shard.exchange(*(torch.where(is_held, each, 0.0) for each in held))
        tokens, scores, logits = (each.sum(-2)[..., None, None] for each in shared)
        is_likelier = self._scores[:, None] > scores
        is_ahead = is_likelier | ((self._scores[:, None] == scores) & (self._ids > tokens))
        sums = self._shard.exchange(
            _total(self._reported[:, None] >= logits),
            _total(torch.where(is_ahead, weights[:, None], 0.0)),
            _total(is_likelier),
        )
        return tokens.flatten(1), logits.flatten(1), *(each.sum(-2) for each in sums)


def _total(folded: Tensor) -> Tensor:
    return folded.sum(-1, dtype=torch.float32).sum(-1)


def _take_folded(folded: Tensor, places: Tensor) -> Tensor:
    """Returns the values at ``places`` [N, n] of [N, G, 128]."""
    group = (places / FOLD).floor()
    return take(take_groups(folded, group), (places - group * FOLD)[..., None])[..., 0]


def _merged(values: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Merges the cores' lists [N, cores, n] of their largest values into one of length n."""
    if values.shape[-2] == 1:
        return values[..., 0, :], ids[..., 0, :]
    merged, places = top(values.flatten(-2), values.shape[-1])
    return merged, take(ids.flatten(-2), places)


def _weight_ahead(scores: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Sums the weights ahead of each token. Of equal scores, vLLM puts the highest id first."""
    own, other = scores[..., :, None], scores[..., None, :]
    is_ahead = (other > own) | ((other == own) & (ids[..., None, :] > ids[..., :, None]))
    return torch.where(is_ahead, weights[..., None, :], 0.0).sum(-1)


def _draw_in_order_of_ids(weights: Tensor, ids: Tensor, uniform: Tensor) -> Tensor:
    """Returns the id at which the running sum of the weights, taken by id, passes ``uniform``."""
    sums = torch.where(ids[..., None, :] <= ids[..., :, None], weights[..., None, :], 0.0).sum(-1)
    return _first_past(weights, sums, uniform * weights.sum(-1, keepdim=True), ids)


def _invert(weights: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the index at which a running sum passes each point, and what is left of the point.

    ``weights`` is [N, 1 or n, length], and ``points`` is [N, n].
    """
    places = arange(weights.shape[-1], weights)
    sums = weights @ constant(np.tri(len(places), dtype=np.float32).T, weights)
    index = _first_past(weights, sums, points[..., None], places)
    return index[..., 0], points - torch.where(places < index, weights, 0.0).sum(-1)


def _invert_groups(groups: Tensor, totals: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Does ``_invert`` for weights of [N, groups, 128]: first by ``totals``, then in one group."""
    if totals.shape[-1] > FOLD:
        folded = in_groups(totals, FOLD, 0.0)
        group, rest = _invert_groups(folded, folded.sum(-1), points)
    else:
        group, rest = _invert(totals[:, None], points)
    place, rest = _invert(take_groups(groups, group), rest)
    return group * FOLD + place, rest


def _first_past(weights: Tensor, sums: Tensor, point: Tensor, ids: Tensor) -> Tensor:
    """Rounding can leave every sum short of the point. The last id with any weight then wins."""
    last = torch.where(weights > 0, ids, 0.0).amax(-1, keepdim=True)
    return torch.where((sums > point) & (weights > 0), ids, last).amin(-1, keepdim=True)
