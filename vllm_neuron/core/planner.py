"""Turns each Work of a step into a Row, and chooses what the Row asks for."""

from __future__ import annotations

from vllm_neuron.core.encoder import Encoder
from vllm_neuron.core.prompt_logprobs import SCORING_CHUNK, Scoring
from vllm_neuron.core.sequence import SampledBy, Sequence, Work
from vllm_neuron.core.slot_table import SlotTable
from vllm_neuron.device.buckets import at_or_below
from vllm_neuron.device.interface import LAST_SAMPLED, Device, Mode, Outputs, Row
from vllm_neuron.sampling.types import PenaltyUpdate


class LostError(Exception):
    """The Work needs positions that the cache has lost, and has no blocks to compute them in."""


class Planner:
    def __init__(self, device: Device, slots: SlotTable, encoder: Encoder, lookahead: int) -> None:
        self._device = device
        self._lookahead = lookahead
        self._slots = slots
        self._encoder = encoder
        self._windows = slots.windows

    def plan(self, work: Work, scoring: Scoring, keeps_decode: bool = False) -> Row | None:
        """Returns the Row for this work, or None if it is better left to the next chunk.

        Positions that the cache has lost normally become part of the Row. A Row with drafts cannot
        be a prefill, so a separate call computes those positions first. With ``keeps_decode``, the
        same is done for a plain decode.

        If the request wants its prompt's logprobs, the Rows that compute them go to ``scoring``.

        It raises LostError if the lost positions reach back to blocks that vLLM has freed.
        """
        sequence, end = work.sequence, work.end
        capabilities = self._device.capabilities
        if capabilities.is_recurrent and work.start < sequence.earliest_start:
            self._slots.release(sequence)
        is_first = sequence.slot is None
        slot = self._slots.assign(sequence) if sequence.slot is None else sequence.slot
        if capabilities.is_recurrent and is_first:
            sequence.cached_length = self._with_states(work, slot)
        start = min(work.start, sequence.cached_length)
        start = _boundary(sequence, start)
        sampled_by = _sampler_for(work, capabilities.applies_masks)
        outputs = _outputs_for(work, sampled_by) if sampled_by else self._no_outputs
        is_fused = sampled_by is SampledBy.FUSED_GRAPH
        is_decode = work.start == end - 1 >= sequence.prompt_len and sampled_by is not None
        must_decode = not is_fused and (work.drafts or (keeps_decode and is_decode))
        marks = capabilities.resume_positions
        if sequence.is_scoring:
            if is_first:
                sequence.prompt_logprobs = []
            self._require_blocks(sequence, len(sequence.prompt_logprobs))
        elif start < work.start:
            self._require_blocks(sequence, start)
        work.resumed_at = 0 if sequence.is_scoring else at_or_below(marks or [0, start], start)
        if sequence.is_scoring:
            if sampled_by:  # The host samples from the logits of the last scored position.
                sampled_by, outputs = SampledBy.HOST, Outputs.LOGITS
            # Every position needs its logits, whether or not it is in the cache.
            for first in range(len(sequence.prompt_logprobs), end, SCORING_CHUNK):
                last = min(first + SCORING_CHUNK, end)
                scoring.add(sequence, self._row(sequence, slot, first, last, Outputs.ALL_LOGITS))
            start = end - 1
        elif must_decode and (is_first or start < end - 1):
            if end > 1:
                first = _boundary(sequence, min(start, end - 2))
                self._require_blocks(sequence, first)
                self._device.submit([self._row(sequence, slot, first, end - 1, self._no_outputs)])()
            start, is_first = end - 1, False
        elif sampled_by is None and sequence.cached_length < end and not self._windows:
            # The rest of this chunk is left to the next one. That would compute it again anyway, or
            # can take it along in a call that it has to make.
            if marks:
                end = at_or_below(marks, end)
            elif capabilities.prefill_chunk:
                end -= (end - start) % capabilities.prefill_chunk
        if sampled_by is None and not sequence.is_scoring:
            end = _boundary(sequence, end)
            if end <= start:
                if is_first and capabilities.is_recurrent:  # Its snapshot may not last until then.
                    self._slots.release(sequence)
                return None
        row = self._row(sequence, slot, start, end, outputs, is_first)
        if is_fused:
            row.mode = Mode.DRAFT_AND_VERIFY
        elif work.drafts:
            row.tokens += work.drafts
        is_exact = sampled_by is SampledBy.EXACT_SAMPLER and not outputs.kept
        if is_exact or (is_fused and capabilities.fuses_exact_sampler):
            positions = 1 + (self._lookahead if is_fused else len(work.drafts))
            penalties = self._penalty_update(sequence, end)
            row.sampling = sequence.sampler.exact_sampling(end, positions, penalties)
        if contents := self._slots.block_contents:
            if work.drafts:
                contents.note_write(sequence, end, row.end)
            # Later rows of this step may read these blocks.
            if row.is_prefill or sampled_by is None:
                contents.mark_valid(sequence, end)
        return row

    def masked(self, work: Work, kept: Row) -> Row:
        """Returns the Row that samples the logits which ``kept`` leaves on the device.

        The earlier steps must be finished, since the masks depend on their tokens.
        """
        sequence, end = work.sequence, work.end
        penalties = self._penalty_update(sequence, end)
        masks = sequence.sampler.masks(sequence.tokens, work.drafts, work.grammar)
        sampling = sequence.sampler.exact_sampling(end, len(masks), penalties, masks)
        outputs = Outputs.ALL_TOKENS if work.drafts else Outputs.TOKEN
        tokens = [sequence.tokens[end - 1], *work.drafts]
        return Row(kept.slot, end - 1, tokens, outputs, sampling, mode=Mode.SAMPLE)

    def for_draft_head(self, sequence: Sequence) -> Row:
        """Returns the Row that has a draft head continue the sequence from its last token."""
        assert sequence.slot is not None
        end = len(sequence.tokens)
        row = self._placed(sequence, sequence.slot, end - 1, end, Outputs.TOKEN)
        row.mode = Mode.PROPOSE_DRAFTS
        return row

    def _with_states(self, work: Work, slot: int) -> int:
        """Returns the last position in the hit for which there are recurrent states too."""
        sequence, snapshots = work.sequence, self._slots.snapshots
        # Drafts follow a prefill, which needs a token of its own.
        hit = min(sequence.cached_length, work.start, max(work.end - 2, 0))
        return (
            snapshots.resume(sequence, slot, 0 if sequence.is_scoring else hit) if snapshots else 0
        )

    @property
    def _no_outputs(self) -> Outputs:
        """What a Row asks for if nothing is sampled from it.

        With windows it must still show a NaN at once. By the prompt's end, the blocks that hold the
        NaN would belong to other sequences, and the Row could not run again.
        """
        if not self._windows:
            return Outputs.NOTHING
        return Outputs.TOKEN if self._device.capabilities.max_top_k else Outputs.LOGITS

    def _require_blocks(self, sequence: Sequence, start: int) -> None:
        if self._windows and not self._windows.can_start(sequence, start):
            raise LostError

    def _penalty_update(self, sequence: Sequence, end: int) -> PenaltyUpdate | None:
        """Brings the device's counts up to the token before ``end - 1``, which is the Row's own."""
        options, counted = sequence.options, sequence.counted_length
        if not options.has_penalties:
            return None
        prompt, length = None, max(end - 1, sequence.prompt_len)
        # A graph takes only as many tokens as one step can give.
        if counted is None or not 0 <= length - counted <= self._lookahead + 1:
            prompt, counted = sequence.tokens[: sequence.prompt_len], sequence.prompt_len
        sequence.counted_length = length
        strengths = options.repetition_penalty, options.frequency_penalty, options.presence_penalty
        settled = sequence.tokens[counted:length]
        return PenaltyUpdate(*strengths, prompt, settled, counts_input=end > sequence.prompt_len)

    def _row(
        self,
        sequence: Sequence,
        slot: int,
        start: int,
        end: int,
        outputs: Outputs,
        is_first: bool = True,
    ) -> Row:
        """Makes the Row for positions ``start`` to ``end``, and counts them as cached.

        ``is_first`` says that it may be the sequence's first Row in this slot.
        """
        row = self._placed(sequence, slot, start, end, outputs)
        if contents := self._slots.block_contents:
            if is_first or len(row.tokens) > 1:
                row.prefix = sequence.tokens[:start]
            marks = self._device.capabilities.resume_positions if row.is_prefill else ()
            contents.note_write(sequence, at_or_below(marks, start) if marks else start, end)
        # The last Row of a prompt that is scored repeats a chunk, and is not sent.
        if self._slots.snapshots and not (sequence.is_scoring and outputs != Outputs.ALL_LOGITS):
            self._slots.snapshots.attach(sequence, row)
        sequence.cached_length, sequence.earliest_start = end, end if row.is_prefill else start
        return row

    def _placed(self, sequence: Sequence, slot: int, start: int, end: int, outputs: Outputs) -> Row:
        """Makes a Row with the sequence's tokens, adapter, media and blocks."""
        # The slice is empty when steps overlap and the device is still sampling this token.
        tokens = sequence.tokens[start:end] or [LAST_SAMPLED]
        row = Row(slot, start, tokens, outputs, sequence.library_sampling)
        if sequence.adapter:
            row.adapter = self._slots.adapter_row(sequence.adapter, sequence.last_step)
        if sequence.media and sequence.media.attended:
            row.encoder_states = None if start else sequence.media.attended.encoded(self._encoder)
        elif sequence.media:
            row.embedded = sequence.media.embedded(start, end, self._encoder)
        if self._slots.block_contents:
            row.blocks = sequence.blocks
        if self._windows:
            row.other_blocks_from, row.other_blocks = self._windows.other_blocks(sequence, start)
        return row


def _boundary(sequence: Sequence, position: int) -> int:
    """Moves a position back, out of any image whose tokens must be computed together."""
    return sequence.media.boundary(position) if sequence.media else position


def _sampler_for(work: Work, applies_masks: bool) -> SampledBy | None:
    """Returns who samples in this step, or None for a chunk that is not its prompt's last."""
    sequence = work.sequence
    if work.end < len(sequence.tokens):
        return None
    # The device samples until the thinking may have to be ended, which only the host can do.
    thinking = sequence.sampler.thinking
    if thinking and work.end + len(work.drafts) >= thinking.earliest_end(sequence.tokens):
        return SampledBy.HOST
    can_mask = applies_masks and sequence.sampled_by is SampledBy.EXACT_SAMPLER
    return sequence.sampled_by if can_mask or not _needs_mask(work) else SampledBy.HOST


def _needs_mask(work: Work) -> bool:
    options = work.sequence.options
    return options.has_masks or work.end - work.sequence.prompt_len < options.masked_at_first


def _outputs_for(work: Work, sampled_by: SampledBy) -> Outputs:
    options = work.sequence.options
    if sampled_by is SampledBy.FUSED_GRAPH:
        return Outputs.TOKEN
    if sampled_by is SampledBy.EXACT_SAMPLER and _needs_mask(work):
        return Outputs.ALL_KEPT if work.drafts else Outputs.KEPT
    if work.drafts:  # On several positions at once, a library's sampler can only be greedy.
        is_plain = options.is_greedy and options.logprobs is None
        on_device = sampled_by is SampledBy.EXACT_SAMPLER or (
            sampled_by is SampledBy.LIBRARY_SAMPLER and is_plain
        )
        return Outputs.ALL_TOKENS if on_device else Outputs.ALL_LOGITS
    if sampled_by is SampledBy.HOST:
        return Outputs.LOGITS
    if sampled_by is SampledBy.LIBRARY_SAMPLER and options.logprobs is not None:
        return Outputs.TOKEN_AND_LOGITS
    return Outputs.TOKEN
