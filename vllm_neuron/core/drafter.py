"""Proposes the tokens that a speculative step checks: by lookup, or from a draft model or head."""

from __future__ import annotations

from vllm_neuron.core.draft_policy import DraftPolicy
from vllm_neuron.core.planner import Planner
from vllm_neuron.core.recovery import FAULTS, Recovery
from vllm_neuron.core.sequence import Outcome, SampledBy, Sequence, Work
from vllm_neuron.device.interface import Device, Mode, Outputs, Row
from vllm_neuron.device.spec import Spec


class Drafter:
    def __init__(self, device: Device, spec: Spec, recovery: Recovery, planner: Planner) -> None:
        self._device, self._spec, self._recovery, self._planner = device, spec, recovery, planner
        self.policy: DraftPolicy | None = None  # Without one, a head drafts in every step.
        self.uses_head = False  # Whether a draft head is to draft for the next step.
        self._lookups: dict[Sequence, NgramLookup] = {}

    def propose(self, sequences: list[Sequence]) -> list[list[int]]:
        """Returns each sequence's drafts for its next step."""
        speculation = self._spec.speculation
        assert speculation is not None
        drafts: dict[Sequence, list[int]] = {}
        rooms = {sequence: self._room(sequence) for sequence in sequences}
        for sequence, room in rooms.items():
            if room and sequence.sampled_by is SampledBy.FUSED_GRAPH:
                # The fused graph makes its own drafts. These zeros only make vLLM reserve that
                # many positions.
                drafts[sequence] = [0] * room
            elif room and speculation.method == "ngram":
                if sequence not in self._lookups:
                    sizes = speculation.lookup_min, speculation.lookup_max
                    self._lookups[sequence] = NgramLookup(*sizes)
                drafts[sequence] = self._lookups[sequence].propose(sequence.tokens, room)
        rest = [each for each in sequences if rooms[each] and each not in drafts]
        if rest and self._device.capabilities.has_draft_model:
            drafts |= self._ask_draft_model(rest)
        elif rest and self.uses_head:
            drafts |= self._ask({each: self._planner.for_draft_head(each) for each in rest})
        return [drafts.get(sequence, [])[: rooms[sequence]] for sequence in sequences]

    def review(self, works: list[Work], outcomes: list[Outcome], seconds: float) -> None:
        """Decides from a finished step whether a draft head is to draft for the next one."""
        if not self._device.capabilities.has_draft_head:
            return
        given = [pair for pair in zip(works, outcomes, strict=True) if pair[1].tokens]
        self.uses_head = bool(given)
        if not (self.policy and given):
            return
        most, lengths = self._spec.lookahead, [work.end for work, _ in given]
        self.policy.note_tokens(
            [len(got.tokens) for work, got in given if len(work.drafts) == most]
        )
        if all(work.resumed_at == work.end - 1 for work in works):
            self.policy.note_time(lengths, any(work.drafts for work in works), 1e3 * seconds)
        self.uses_head = self.policy.pays(lengths)

    def stop_drafting(self, sequences: list[Sequence]) -> None:
        """Blames the faults so far on these sequences' drafts, and gives them no more."""
        for sequence in sequences:
            sequence.faults.may_draft = False
        self._recovery.forgive_crashes()

    def release(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)

    def _room(self, sequence: Sequence) -> int:
        """Returns how many drafts could be accepted, beside the token that every step gives."""
        options, length = sequence.options, len(sequence.tokens)
        generated = length - sequence.prompt_len
        is_decoding = generated and sequence.cached_length == length - 1
        is_fused = sequence.sampled_by is SampledBy.FUSED_GRAPH
        if sequence.ended or sequence.slot is None or not is_decoding:
            return 0
        can_verify = is_fused or self._device.capabilities.verifies_drafts
        if not (can_verify and sequence.faults.may_draft):
            return 0
        room = min(self._spec.lookahead, self._spec.max_len - length - 1)
        if options.max_tokens is not None:
            room = min(room, options.max_tokens - generated - 1)
        return max(room, 0)

    def _ask_draft_model(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        rows = {}
        for sequence in sequences:
            assert sequence.slot is not None
            start, mode = sequence.draft_cached_length, Mode.PROPOSE_DRAFTS
            tokens = sequence.tokens[start:]
            rows[sequence] = Row(sequence.slot, start, tokens, Outputs.TOKEN, mode=mode)
        drafts = self._ask(rows)
        for sequence, tokens in drafts.items():
            sequence.draft_cached_length = len(sequence.tokens) + max(len(tokens) - 1, 0)
        return drafts

    def _ask(self, rows: dict[Sequence, Row]) -> dict[Sequence, list[int]]:
        try:
            results = self._device.submit(list(rows.values()))()
        except FAULTS as fault:
            for sequence in rows:
                sequence.faulted_at = range(len(sequence.tokens) - 1, len(sequence.tokens))
            if self._recovery.recover(fault):  # Drafts only add speed, so no request has to fail.
                self.stop_drafting(list(rows))
            return {}
        return {sequence: result.tokens for sequence, result in zip(rows, results, strict=True)}


class NgramLookup:
    """An index of one sequence's n-grams, which is extended as the sequence grows."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = range(longest, shortest - 1, -1)
        # For each n-gram, the position that follows its latest occurrence.
        self._follower: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def propose(self, tokens: list[int], count: int) -> list[int]:
        """Returns ``count`` drafts from the longest n-gram that matches, or none if none does."""
        for end in range(self._indexed, len(tokens)):
            for size in self._sizes:
                if size <= end:
                    self._follower[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        for size in self._sizes:
            start = self._follower.get(tuple(tokens[-size:]))
            if start is not None:
                # If the match is near the end, the text is repeating itself, so the drafts repeat
                # too.
                period = len(tokens) - start
                return [tokens[start + offset % period] for offset in range(count)]
        return []
