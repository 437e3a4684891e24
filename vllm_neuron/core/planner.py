"""Says a step's Work as Rows, and chooses for each between the device's sampler and ours."""

from __future__ import annotations

from vllm_neuron.core.scoring import PIECE, Scoring
from vllm_neuron.core.sequence import Sequence, Work
from vllm_neuron.core.slot_table import Residency
from vllm_neuron.device.buckets import at_or_below
from vllm_neuron.device.interface import LAST_SAMPLED, Device, Row, Want
from vllm_neuron.sampling.types import GREEDY


class Planner:
    def __init__(self, device: Device, residency: Residency) -> None:
        self._device = device
        self._residency = residency

    def plan(self, work: Work, scoring: Scoring, keeps_decode: bool = False) -> Row | None:
        """The work's Row, if any. Lost positions are computed at once."""
        sequence, end = work.sequence, work.end
        is_first = sequence.slot is None
        slot = self._residency.seat(sequence) if sequence.slot is None else sequence.slot
        start = min(work.start, sequence.held)
        want = self._want(work)
        is_decode = work.start == end - 1 >= sequence.prompt_len and want is not Want.NOTHING
        must_decode = want is not Want.RUN and (work.drafts or (keeps_decode and is_decode))
        if sequence.is_scoring:
            if is_first:
                sequence.prompt_logprobs = []
            scored = end - 1 if want is Want.RUN else end
            if want not in (Want.RUN, Want.NOTHING):
                want = Want.LOGITS  # Those of the last scored position.
            for first in range(len(sequence.prompt_logprobs), scored, PIECE):  # Cached or not.
                last = min(first + PIECE, scored)
                scoring.add(sequence, self._row(sequence, slot, first, last, Want.ALL_LOGITS))
            start = end - 1
        elif must_decode and (is_first or start < end - 1):
            if end > 1:
                self._device.submit([self._row(sequence, slot, min(start, end - 2), end - 1)])()
            start, is_first = end - 1, False
        elif want is Want.NOTHING and self._device.caps.resumes_at and sequence.held < end:
            # The next chunk would compute the rest again.
            end = at_or_below(self._device.caps.resumes_at, end)
            if end <= start:
                return None
        row = self._row(sequence, slot, start, end, want, is_first)
        if work.drafts and want is not Want.RUN:
            row.tokens += work.drafts
        if ledger := self._residency.ledger:
            ledger.open(sequence, start, row.end)
            if row.is_prefill:  # Later rows of this step may hit these blocks.
                ledger.seal(sequence, end)
        return row

    def _want(self, work: Work) -> Want:
        sequence, options = work.sequence, work.sequence.options
        if work.end < len(sequence.tokens):
            return Want.NOTHING
        if sequence.fused:
            return Want.RUN
        on_device, draws = sequence.on_device, sequence.draws
        if options.min_tokens and work.end - sequence.prompt_len < options.min_tokens:
            on_device, draws = None, False
        if work.drafts:
            is_plain = on_device == GREEDY and options.logprobs is None
            return Want.ALL_TOKENS if is_plain else Want.ALL_LOGITS
        if draws:
            return Want.DRAW
        if on_device is None:
            return Want.LOGITS
        return Want.TOKEN if options.logprobs is None else Want.TOKEN_AND_LOGITS

    def _row(
        self,
        sequence: Sequence,
        slot: int,
        start: int,
        end: int,
        want: Want = Want.NOTHING,
        is_first: bool = True,
    ) -> Row:
        tokens = sequence.tokens[start:end] or [LAST_SAMPLED]
        row = Row(slot, start, tokens, want, sequence.on_device or GREEDY)
        if want is Want.DRAW:
            row.draw = sequence.sampler.draw(end)
        if sequence.adapter:
            row.adapter = self._residency.adapter_row(sequence.adapter, sequence.last_step)
        if self._residency.ledger:
            row.blocks = sequence.blocks
            if is_first or len(tokens) > 1:
                row.prefix = sequence.tokens[:start]
        sequence.held = end
        return row
