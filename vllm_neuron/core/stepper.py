"""Runs an engine's steps on a Device, overlapping the host's work with the device's."""

from __future__ import annotations

import logging
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from vllm_neuron.core.adapters import Adapters
from vllm_neuron.core.lookup import NgramLookup
from vllm_neuron.core.options import Options
from vllm_neuron.core.outcomes import Decider, Job
from vllm_neuron.core.planner import Planner
from vllm_neuron.core.residency import Residency
from vllm_neuron.core.sampler import Sampler
from vllm_neuron.core.scoring import Scoring
from vllm_neuron.core.sequence import Adapter, Outcome, Sequence, Work
from vllm_neuron.core.stats import Meter
from vllm_neuron.device.interface import (
    AdapterError,
    Device,
    DeviceLostError,
    Logits,
    Pending,
    Result,
    Row,
    Want,
)
from vllm_neuron.device.spec import Spec

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A device that is lost this often, and never runs that many steps in between, is not coming back.
_MOST_LOSSES, _HEALTHY_STEPS = 4, 8

_SAMPLED_ON_DEVICE = (Want.TOKEN, Want.TOKEN_AND_LOGITS)


@dataclass(eq=False, slots=True)
class Step:
    works: list[Work]
    outcomes: list[Outcome]
    rows: dict[int, Row] = field(default_factory=dict)  # By index into works.
    pending: Pending | None = None
    done: bool = False


class Stepper:
    """Everything happens on the engine's thread; the device works between launch and finish."""

    def __init__(self, device: Device, spec: Spec, seed: int | None = None) -> None:
        self.device = device
        self._spec = spec
        self._seeds = random.Random(seed)
        self.meter = Meter(device)
        self._residency = Residency(device, spec)
        self._planner = Planner(self.meter, self._residency)
        self._decider = Decider()
        self._lookups: dict[Sequence, NgramLookup] = {}
        self._in_flight: deque[Step] = deque()
        self._launched = 0
        self._losses = self._steps_since_loss = 0
        self._given_up: RuntimeError | None = None

    def admit(
        self, tokens: list[int], prompt_len: int, options: Options, adapter: Adapter | None = None
    ) -> Sequence:
        caps, mode = self.device.caps, self._spec.sampling
        seed = self._seeds.getrandbits(64) if options.seed is None else options.seed
        on_device = options.on_device(0 if mode == "host" else caps.top_k, mode == "device")
        fused = caps.fuses and options.is_plain_greedy
        sampler = Sampler(options, tokens[:prompt_len], seed)
        draws = caps.draws and mode != "host" and options.can_be_drawn
        return Sequence(tokens, prompt_len, options, sampler, on_device, fused, adapter, draws)

    def release(self, sequence: Sequence) -> None:
        sequence.ended = True
        self._residency.vacate(sequence)
        self._lookups.pop(sequence, None)

    def set_blocks(self, sequence: Sequence, blocks: list[int]) -> None:
        """Give a whole block table. V0 swaps a block that fills up for a cached twin."""
        if blocks[: len(sequence.blocks)] != sequence.blocks:
            self._residency.vacate(sequence)
        sequence.blocks = blocks

    def launch(self, works: list[Work]) -> Step:
        step = Step(works, [Outcome() for _ in works])
        if self._residency.is_empty:
            self.meter.resume()
        while len(self._in_flight) > 1:
            self._finish_oldest()
        if self._in_flight and not self._can_follow(self._in_flight[0], works):
            self._finish_oldest()
        self._in_flight.append(step)
        try:
            self._submit(step)
        except DeviceLostError as error:
            self._forget_device(error)
        return step

    def finish(self, step: Step) -> list[Outcome]:
        while not step.done:
            self._finish_oldest()
        return step.outcomes

    def drain(self) -> None:
        while self._in_flight:
            self._finish_oldest()

    def embed(self, prompts: list[list[int]]) -> list[Logits]:
        rows = [Row(slot, 0, prompt, Want.EMBEDDING) for slot, prompt in enumerate(prompts)]
        self.meter.resume()
        results = self._despite_restarts(lambda: self.meter.submit(rows)())
        self._steps_since_loss += 1
        self.meter.end_step()
        return [result.logits[0].copy() for result in results if result.logits is not None]

    def propose(self, sequences: list[Sequence]) -> list[list[int]]:
        """Each sequence's drafts for its next step."""
        speculation, caps = self._spec.speculation, self.device.caps
        assert speculation is not None
        drafts: dict[Sequence, list[int]] = {}
        rooms = {sequence: self._room(sequence) for sequence in sequences}
        for sequence, room in rooms.items():
            if room and sequence.fused:  # Stand-ins: the graph has its own, and these count them.
                drafts[sequence] = [0] * room
            elif room and speculation.method == "ngram":
                if sequence not in self._lookups:
                    sizes = speculation.lookup_min, speculation.lookup_max
                    self._lookups[sequence] = NgramLookup(*sizes)
                drafts[sequence] = self._lookups[sequence].propose(sequence.tokens, room)
        if caps.drafts:
            rest = [each for each in sequences if rooms[each] and each not in drafts]
            drafts |= self._despite_restarts(lambda: self._ask_draft_model(rest))
        return [drafts.get(sequence, [])[: rooms[sequence]] for sequence in sequences]

    @property
    def adapters(self) -> Adapters:
        if self._residency.adapters is None:
            raise AdapterError("LoRA is not enabled. Start with --enable-lora.")
        return self._residency.adapters

    def load_adapter(self, adapter: Adapter) -> None:
        """Put an adapter on the device now if there is room, else at its first use."""

        def load() -> None:
            if self.adapters.row(adapter) is None:
                self.adapters.load(adapter, self._residency.running_adapters())

        self._despite_restarts(load)

    def remove_adapter(self, adapter_id: int) -> bool:
        known = adapter_id in self.adapters.ids()
        running = self._residency.running_adapters()
        self._despite_restarts(lambda: self.adapters.remove(adapter_id, running))
        return known

    def review(self, step: Step, results: list[Result]) -> None:
        """A subclass may change the device's results before tokens are chosen from them."""

    def close(self) -> None:
        self._decider.close()
        self.device.close()

    def _can_follow(self, last: Step, works: list[Work]) -> bool:
        """Whether the device can feed itself: each work decodes a token that it is sampling."""
        if not self.device.caps.chains or last.pending is None:
            return False
        sampled = set()
        for index, row in last.rows.items():
            if row.is_prefill or len(row.tokens) > 1:
                return False
            if row.want in _SAMPLED_ON_DEVICE:
                sampled.add(last.works[index].sequence)
        return all(
            work.sequence in sampled
            and work.start == len(work.sequence.tokens) == work.end - 1
            and not work.drafts
            for work in works
        )

    def _submit(self, step: Step) -> None:
        self._launched += 1
        for work in step.works:
            work.sequence.last_step = self._launched
        step.rows, scoring = {}, Scoring(self.meter)
        # Work with drafts may catch up at once, so it must not hit blocks that are only planned.
        for index, work in sorted(enumerate(step.works), key=lambda pair: not pair[1].drafts):
            if work.sequence.ended:
                continue
            try:
                if row := self._planner.plan(work, scoring):
                    step.rows[index] = row
            except AdapterError as error:
                step.outcomes[index].error = error
                self.release(work.sequence)
        step.pending = scoring.submit(list(step.rows.values()))

    def _finish_oldest(self) -> None:
        step = self._in_flight[0]

        def collect() -> list[Result]:
            if step.pending is None:
                self._submit(step)
            assert step.pending is not None
            return step.pending()

        results = self._despite_restarts(collect)
        self.review(step, results)
        jobs: list[Job] = [
            (step.works[index], row.want, result, step.outcomes[index])
            for (index, row), result in zip(step.rows.items(), results, strict=True)
            if row.want is not Want.NOTHING
        ]
        self._decider.decide(jobs)
        ledger = self._residency.ledger
        for work, _, _, outcome in jobs:
            sequence = work.sequence
            if sequence.slot is None or outcome.error:
                continue
            accepted = work.end + len(outcome.tokens) - 1
            sequence.held = max(sequence.held, accepted)
            sequence.held_by_draft = min(sequence.held_by_draft, accepted)
            if ledger:
                ledger.seal(sequence, accepted)
        step.pending, step.done = None, True
        self._in_flight.popleft()
        self._steps_since_loss += 1
        on_host = sum(not result.tokens for _, _, result, _ in jobs)
        self.meter.stats.host_rows += on_host
        self.meter.stats.device_rows += len(jobs) - on_host
        self.meter.end_step()

    def _room(self, sequence: Sequence) -> int:
        """How many drafts could be accepted, beside the token that every step gives."""
        options, length = sequence.options, len(sequence.tokens)
        generated = length - sequence.prompt_len
        if sequence.ended or sequence.slot is None or sequence.held != length - 1 or not generated:
            return 0
        if not (sequence.fused or self.device.caps.verifies):
            return 0
        room = min(self._spec.lookahead, self._spec.max_len - length - 1)
        if options.max_tokens is not None:
            room = min(room, options.max_tokens - generated - 1)
        return max(room, 0)

    def _ask_draft_model(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        rows = {
            each: Row(each.slot, each.held_by_draft, each.tokens[each.held_by_draft :], Want.DRAFTS)
            for each in sequences
            if each.slot is not None
        }
        results = self.meter.submit(list(rows.values()))() if rows else []
        for sequence, result in zip(rows, results, strict=True):
            sequence.held_by_draft = len(sequence.tokens) + len(result.tokens) - 1
        return {sequence: result.tokens for sequence, result in zip(rows, results, strict=True)}

    def _despite_restarts(self, action: Callable[[], T]) -> T:
        if self._given_up:  # vLLM collects the step in flight before it sees a launch's error.
            raise self._given_up
        while True:
            try:
                return action()
            except DeviceLostError as error:
                self._forget_device(error)

    def _forget_device(self, error: DeviceLostError) -> None:
        self._losses = 1 if self._steps_since_loss >= _HEALTHY_STEPS else self._losses + 1
        self._steps_since_loss = 0
        if self._losses >= _MOST_LOSSES:
            self._given_up = RuntimeError(
                f"The device failed {self._losses} times in a row. {error}"
            )
            raise self._given_up from error
        logger.warning("%s Restarting it, and replaying the running requests.", error)
        self.meter.stats.restarts += 1
        self._residency.forget_device()
        for step in self._in_flight:
            step.pending = None
