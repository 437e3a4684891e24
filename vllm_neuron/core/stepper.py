"""Runs an engine's steps on a Device, overlapping the host's work with the device's."""

from __future__ import annotations

import copy
import random
from collections import deque
from dataclasses import dataclass, field, replace

from vllm_neuron.core import overlap, pooling
from vllm_neuron.core.adapter_files import Adapter
from vllm_neuron.core.adapters import Adapters
from vllm_neuron.core.drafter import Drafter
from vllm_neuron.core.encoder import Encoder
from vllm_neuron.core.offload import Offload
from vllm_neuron.core.options import Options
from vllm_neuron.core.outcomes import Job, TokenChooser, decided_count
from vllm_neuron.core.planner import LostError, Planner
from vllm_neuron.core.prompt_logprobs import Scoring
from vllm_neuron.core.recovery import FAULTS, CheckedDevice, Recovery, RequestError
from vllm_neuron.core.routing import route
from vllm_neuron.core.sampler import Sampler
from vllm_neuron.core.sequence import Outcome, Sequence, Work
from vllm_neuron.core.slot_table import SlotTable
from vllm_neuron.core.stats import TimedDevice
from vllm_neuron.device.interface import Device, Outputs, Pending, Result, Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import AdapterError, DeviceLostError, MediaError
from vllm_neuron.sampling.types import Logits


@dataclass(eq=False, slots=True)
class Step:
    """One step of the engine, from its launch until its outcomes are known."""

    works: list[Work]
    outcomes: list[Outcome]
    rows: dict[int, Row] = field(default_factory=dict)  # Each work's Row, by its index in works.
    number: int = 0  # Each submission has a higher one than the last.
    # This is None until the step is submitted, and again after a fault has voided it.
    pending: Pending | None = None
    # Once its masks are made, the call that applies them, if any, and the indices of those works.
    masking: tuple[Pending | None, list[int]] | None = None
    runs_one_by_one: bool = False  # Whether each work must go to the device in a call of its own.
    crashes: int = 0  # How many times the device crashed during this step.
    # A decode whose cache was lost usually runs again as a prefill, which might not repeat the
    # crash. If this is set, it runs again as a decode.
    keeps_decodes: bool = False
    # The sequences for which the device fed this step a guess that the host then overruled.
    misfed: set[Sequence] = field(default_factory=set)
    done: bool = False

    @property
    def keeps_logits(self) -> bool:
        """Whether the device keeps some row's logits, to sample from them once its mask comes."""
        return any(row.outputs.kept for row in self.rows.values())


class Stepper:
    """Turns the scheduler's work into calls of a Device, and their results into tokens.

    It is called only on the engine's thread. The device can work between ``launch`` and ``finish``,
    while the engine does something else.
    """

    def __init__(
        self, device: Device, spec: Spec, seed: int | None = None, replica: int = 0
    ) -> None:
        self.device = device
        self._spec = spec
        self._replica = replica
        self._seeds = random.Random(f"{seed} {replica}" if replica and seed is not None else seed)
        self._checked = checked = CheckedDevice(device)
        self.timed_device = TimedDevice(checked, is_compiled=not spec.cpu)
        self._slots = SlotTable(checked, spec)
        self._recovery = Recovery(checked, spec, self._forget_device, self._slots.block_contents)
        self.encoder = Encoder(self.timed_device, spec)
        self._planner = Planner(self.timed_device, self._slots, self.encoder, spec.lookahead)
        self.drafter = Drafter(self.timed_device, spec, self._recovery, self._planner)
        self._chooser = TokenChooser()
        self._in_flight: deque[Step] = deque()
        self._latest: Step | None = None
        self._launched = 0

    def admit(
        self, tokens: list[int], prompt_len: int, options: Options, adapter: Adapter | None = None
    ) -> Sequence:
        """Makes the Sequence for a new request, and decides who will sample its tokens."""
        seed = self._seeds.getrandbits(64) if options.seed is None else options.seed
        sampler = Sampler(options, tokens[:prompt_len], seed)
        routing = route(options, self.device.capabilities, self._spec.sampling, self._replica)
        sequence = Sequence(tokens, prompt_len, options, sampler, *routing, adapter)
        sequence.other_blocks = [[] for _ in self._spec.cache_groups[1:]]
        return sequence

    def release(self, sequence: Sequence) -> None:
        """Ends a sequence. Nothing more is sampled for it, even by a step already in flight."""
        sequence.ended = True
        self._slots.release(sequence)
        self.drafter.release(sequence)

    def set_blocks(self, sequence: Sequence, blocks: list[int]) -> None:
        """Replaces a sequence's whole block table.

        V0 may swap a block that has filled up for a cached block with the same tokens. If any
        earlier block has changed, the sequence loses its slot, so that its cache is checked again.
        """
        if blocks[: len(sequence.blocks)] != sequence.blocks:
            self._slots.release(sequence)
        sequence.blocks = blocks

    def launch(self, works: list[Work]) -> Step:
        """Starts a step, whose outcomes ``finish`` returns.

        At most two steps are in flight, or more in a pipeline. Earlier steps are finished first,
        unless the device can do without their results, or feed their tokens back into this one.
        """
        step = self._latest = Step(works, [Outcome() for _ in works])
        if self._slots.is_empty:
            self.timed_device.resume()
        while len(self._in_flight) >= max(self.device.capabilities.independent_steps, 2):
            self._finish_oldest()
        while not all(self._can_follow(each, works) for each in self._in_flight):
            self._finish_oldest()
        self._in_flight.append(step)
        step.runs_one_by_one = not self._can_run_together(works)
        if not step.runs_one_by_one:
            try:
                with self.timed_device.phase("neuron: plan and launch"):
                    self._submit(step)
            except FAULTS as fault:
                self._recover(step, fault)
        return step

    def apply_masks(self, step: Step) -> None:
        """Has the device sample the Rows that need masks, once the works have their grammars.

        The model is already running. The masks depend on the earlier steps' tokens, so those steps
        are finished first. The next step can then follow this one as it follows any other.
        """
        if not step.keeps_logits:
            return
        while not step.done and self._in_flight[0] is not step:
            self._finish_oldest()
        try:
            if step.pending:
                self._submit_masks(step)
        except FAULTS as fault:
            self._recover(step, fault)

    def finish(self, step: Step) -> list[Outcome]:
        """Finishes the step and any step before it, and returns an Outcome for each Work."""
        while not step.done:
            self._finish_oldest()
        return step.outcomes

    def is_latest(self, step: Step) -> bool:
        """Whether no step has been launched after this one."""
        return step is self._latest

    def drain(self) -> None:
        """Finishes every step that is in flight."""
        while self._in_flight:
            self._finish_oldest()

    def take_stale_blocks(self) -> set[int]:
        """Returns the blocks that the scheduler must no longer offer as prefix hits."""
        contents = self._slots.block_contents
        return contents.take_stale() if contents else set()

    def offload_to(self, path: str) -> Offload:
        """Returns the means to keep blocks in the host memory at ``path``."""
        contents = self._slots.block_contents
        assert contents
        return Offload(self.timed_device, contents, self._recovery, self.drain, path)

    def embed(self, prompts: list[pooling.Prompt]) -> list[Logits | ValueError]:
        """Returns each prompt's ``Result.pooled``, or the error that fails its request."""
        return pooling.run(self.timed_device, self._recovery, self.encoder, prompts)

    @property
    def adapters(self) -> Adapters:
        if self._slots.adapters is None:
            raise AdapterError("LoRA is not enabled. Start with --enable-lora.")
        return self._slots.adapters

    def load_adapter(self, adapter: Adapter) -> None:
        """Puts an adapter on the device now if there is room, and otherwise at its first use."""

        def load() -> None:
            if self.adapters.row(adapter) is None:
                self.adapters.load(adapter, self._slots.running_adapters())

        self._recovery.run_alone(load, tokens=())

    def remove_adapter(self, adapter_id: int) -> bool:
        """Forgets an adapter, and returns whether its id was known."""
        known = adapter_id in self.adapters.ids()
        running = self._slots.running_adapters()
        self._recovery.run_alone(lambda: self.adapters.remove(adapter_id, running), tokens=())
        return known

    def forget_cache(self) -> None:
        """Finishes the steps in flight. Every sequence is then computed again when it next runs."""
        self.drain()
        self._forget_device(was_lost=False)
        if contents := self._slots.block_contents:
            contents.clear()

    def use(self, device: Device) -> None:
        """Goes on with another Device of the same build, after ``forget_cache``."""
        device.capabilities = self.device.capabilities  # A wrong sampler stays switched off.
        self.device, self.timed_device.graph_counts = device, device.graph_counts
        self._checked.device = device

    def review(self, step: Step, results: list[Result]) -> None:
        """A subclass may change the device's results before tokens are chosen from them."""

    def close(self) -> None:
        self._chooser.close()
        self.encoder.close()
        self.device.close()

    def _can_follow(self, last: Step, works: list[Work]) -> bool:
        if last.pending is None or last.misfed:
            return False
        if last.masking is None and last.keeps_logits:
            return False
        running = [(last.works[index], row) for index, row in last.rows.items()]
        return overlap.can_follow(self.device.capabilities, running, works)

    def _can_run_together(self, works: list[Work]) -> bool:
        if self._slots.windows:
            works = [work for work in works if not work.sequence.is_lost]
            _note_positions(works)
            if self._recovery.has_suspect(works):
                return False
        return self._slots.can_run_together([work.sequence for work in works])

    def _submit(self, step: Step) -> None:
        """Plans a Row for each of the step's works, and sends the Rows to the device."""
        if self._slots.windows:
            _note_positions(step.works)
        step.number = self._launched = self._launched + 1
        for work in step.works:
            work.sequence.last_step = self._launched
        step.rows, step.misfed, step.masking = {}, set(), None
        scoring = Scoring(self.timed_device)
        # Work with drafts is planned first. It may recompute lost positions in an immediate call,
        # which must not get a prefix hit on blocks that another Row has yet to write.
        for index, work in sorted(enumerate(step.works), key=lambda pair: not pair[1].drafts):
            if work.sequence.ended or work.sequence.is_lost:
                step.outcomes[index].is_lost = work.sequence.is_lost
                continue
            try:
                if row := self._planner.plan(work, scoring, step.keeps_decodes):
                    step.rows[index] = row
            except (AdapterError, MediaError) as error:
                self._fail(work, step.outcomes[index], error)
            except LostError:
                self._lose(work.sequence, step.outcomes[index])
        step.pending = scoring.submit(list(step.rows.values()))

    def _submit_masks(self, step: Step) -> None:
        rows = {
            index: self._planner.masked(work, row)
            for index, row in step.rows.items()
            if row.outputs.kept and not (work := step.works[index]).sequence.ended
        }
        pending = self.timed_device.submit(list(rows.values())) if rows else None
        step.masking = pending, list(rows)

    def _results(self, step: Step) -> dict[int, Result]:
        """Waits for the step, and returns each Row's Result by the index of its work."""
        if step.pending is None:
            self._submit(step)
        if step.masking is None:
            self._submit_masks(step)
        assert step.pending and step.masking
        results = dict(zip(step.rows, step.pending(), strict=True))
        masked, indices = step.masking
        return _lasting(results) | dict(zip(indices, masked(), strict=True)) if masked else results

    def _finish_oldest(self) -> None:
        """Completes the oldest step in flight. After a fault, it runs the step again."""
        step = self._in_flight[0]
        while not step.done and not step.runs_one_by_one:
            self._recovery.require_device()
            try:
                self._complete(step)
            except FAULTS as fault:
                self._recover(step, fault)
        if not step.done:
            for work, outcome in zip(step.works, step.outcomes, strict=True):
                self._complete_alone(work, outcome, step.crashes)
            if step.crashes and (drafted := [work.sequence for work in step.works if work.drafts]):
                self.drafter.stop_drafting(drafted)
        step.pending, step.done = None, True
        self._in_flight.popleft()
        self._recovery.note_step()
        self.drafter.review(step.works, step.outcomes, self.timed_device.end_step())

    def _complete_alone(self, work: Work, outcome: Outcome, crashes: int) -> None:
        """Runs one Work by itself, and fails its request if it keeps causing a fault."""
        # The drafts are dropped, so that a fault in one of them is not blamed on the request.
        works, outcomes = [replace(work, drafts=[])], [outcome]
        crashes = max(crashes, work.sequence.faults.count)
        try:
            self._recovery.run_alone(
                lambda: self._complete(Step(works, outcomes, keeps_decodes=crashes > 0)),
                work.sequence.tokens,
                crashes,
                work.sequence,
            )
        except RequestError as error:
            self._fail(work, outcome, error)

    def _complete(self, step: Step) -> None:
        """Waits for the step's results, and turns them into its outcomes."""
        by_index = self._results(step)
        if contents := self._slots.block_contents:
            for index, row in step.rows.items():
                if row.outputs != Outputs.NOTHING:
                    contents.mark_checked(step.works[index], row, step.number)
        if step.misfed:
            by_index = _lasting(by_index) | self._run_misfed_again(step)
        results = list(by_index.values())
        self.review(step, results)
        jobs: list[Job] = [
            (work, row, result, step.outcomes[index])
            for (index, row), result in zip(step.rows.items(), results, strict=True)
            if (work := step.works[index]).end >= len(work.sequence.tokens)
            and not (work.sequence.ended or step.outcomes[index].is_lost)
        ]
        with self.timed_device.phase("neuron: choose tokens"):
            self._chooser.choose(jobs)
        for work, _, result, outcome in jobs:
            sequence = work.sequence
            if outcome.error:
                continue
            if result.undecided_from is not None and result.tokens[:1] != outcome.tokens[:1]:
                self._note_wrong_guess(step, sequence)
            if sequence.slot is None:
                continue
            accepted = work.end + len(outcome.tokens) - 1
            sequence.cached_length = max(sequence.cached_length, accepted)
            sequence.draft_cached_length = min(sequence.draft_cached_length, accepted)
            if contents:
                contents.mark_valid(sequence, accepted)
        step.done = True
        on_host = sum(decided_count(result) < len(outcome.tokens) for _, _, result, outcome in jobs)
        self.timed_device.stats.host_rows += on_host
        self.timed_device.stats.device_rows += len(jobs) - on_host

    def _run_misfed_again(self, step: Step) -> dict[int, Result]:
        indices = [index for index in step.rows if step.works[index].sequence in step.misfed]
        again = Step([step.works[at] for at in indices], [step.outcomes[at] for at in indices])
        results = self._results(again)
        step.rows |= {indices[place]: row for place, row in again.rows.items()}
        return {indices[place]: result for place, result in results.items()}

    def _note_wrong_guess(self, step: Step, sequence: Sequence) -> None:
        """Makes the sequence's next Row run again, if it has been launched with the guess."""
        for later in self._in_flight:
            if later is not step and any(work.sequence is sequence for work in later.works):
                later.misfed.add(sequence)

    def _fail(self, work: Work, outcome: Outcome, error: Exception) -> None:
        outcome.error = error
        self.release(work.sequence)

    def _lose(self, sequence: Sequence, outcome: Outcome) -> None:
        outcome.is_lost = sequence.is_lost = True
        if sequence.faulted_at is not None:
            sequence.faults.add(sequence.faulted_at)
        assert self._slots.block_contents
        self._slots.block_contents.refuse(sequence)
        self._slots.release(sequence)

    def _recover(self, step: Step, fault: RuntimeError) -> None:
        step.runs_one_by_one = self._recovery.recover(fault)
        step.crashes += isinstance(fault, DeviceLostError)

    def _forget_device(self, was_lost: bool) -> None:
        """Forgets what the device's slots held, so that the steps in flight are submitted again."""
        self.timed_device.stats.restarts += was_lost
        self._slots.forget_device()
        positions: dict[Sequence, range] = {}
        for step in self._in_flight:
            step.pending = None
            for work in step.works:  # A sequence may be in several of the steps.
                first = positions.get(work.sequence, work).start
                work.sequence.faulted_at = positions[work.sequence] = range(first, work.end)


def _lasting(results: dict[int, Result]) -> dict[int, Result]:
    """Copies the Results that have arrays, which the device's next results would overwrite."""
    return {
        index: copy.deepcopy(each) if each.logits is not None or each.tapped else each
        for index, each in results.items()
    }


def _note_positions(works: list[Work]) -> None:
    for work in works:
        work.sequence.scheduled = range(work.start, work.end + len(work.drafts))
