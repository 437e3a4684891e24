"""Decides where to take snapshots of recurrent states, which to keep, and where to resume.

A prefix hit gives a sequence the keys and values of its attention layers. Its recurrent layers can
go on only from a snapshot, so it resumes at the last one within the hit. Any call of a graph can
take snapshots in passing, so none costs a call. They are taken in four places:

- Shortly before a prompt's end. Chat templates change the last few tokens in the next turn.
- Every so often in an answer, of which only the last is kept.
- Where a hit ended far from any snapshot, because two prompts branch there.
- At the end of a prompt's chunks, if no other snapshot has to give way.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm_neuron.core.block_contents import BlockContents
from vllm_neuron.core.sequence import Sequence
from vllm_neuron.device.buckets import round_up
from vllm_neuron.device.interface import SAVES_PER_CALL, Row
from vllm_neuron.device.spec import Spec

# Computing this many tokens again takes one pass of a core's 128 lanes, and is worth no snapshot.
FEW_TOKENS = 128
TEMPLATE_TOKENS = 16
ANSWER_INTERVAL = 64


def answer_interval(spec: Spec) -> int:
    """Returns the distance between an answer's snapshots, which is a whole number of blocks."""
    return max(ANSWER_INTERVAL // spec.block_size, 1) * spec.block_size


class _Key(NamedTuple):
    position: int
    contents: int  # The hash of all that comes before the position.


@dataclass
class _Progress:
    """The snapshots of the sequence that has a slot."""

    latest: int  # The position of its last one, or of that from which it resumed.
    restores: int | None
    wanted: list[int]  # The positions in its prompt that are to get one.
    of_answer: list[_Key] = field(default_factory=list)


class Snapshots:
    def __init__(self, spec: Spec, contents: BlockContents) -> None:
        self._count, self._block, self._contents = spec.snapshots, spec.block_size, contents
        self._interval = answer_interval(spec)
        self.clear()

    def clear(self) -> None:
        self._free = list(range(self._count))
        # Both begin with the least recently used. The expendable ones give way first.
        self._kept: OrderedDict[_Key, int] = OrderedDict()
        self._expendable: OrderedDict[_Key, int] = OrderedDict()
        self._by_slot: dict[int, _Progress] = {}
        self._step = 0
        # Rows do not run in the order of their planning, so a step overwrites none that it uses.
        self._used: set[int] = set()
        self._from_decodes: set[int] = set()  # The snapshots that this step's decodes take.

    def resume(self, sequence: Sequence, slot: int, hit: int) -> int:
        """Returns where the sequence's next Row must start, if its blocks hold ``hit`` tokens."""
        self._note_step(sequence)
        position, index = 0, None
        for key in sorted([*self._kept, *self._expendable], reverse=True):
            # A Row may run at once, before the decodes that have been planned.
            is_written = self._kept.get(key, self._expendable.get(key)) not in self._from_decodes
            if is_written and key.position <= hit and key == self._key(sequence, key.position):
                position, index = key.position, self._keep(key)
                break
        wanted = [hit // self._block * self._block] if hit - position > FEW_TOKENS else []
        if sequence.prompt_len - max([position, *wanted]) > FEW_TOKENS:
            wanted.append((sequence.prompt_len - TEMPLATE_TOKENS) // self._block * self._block)
        self._by_slot[slot] = _Progress(position, index, sorted({*wanted} - {0}))
        return position

    def attach(self, sequence: Sequence, row: Row) -> None:
        """Tells a Row, which has no drafts yet, which snapshot it restores and which it saves."""
        self._note_step(sequence)
        progress = self._by_slot[row.slot]
        row.restores, progress.restores = progress.restores, None
        if not row.is_prefill:
            if row.start >= sequence.prompt_len:
                self._in_answer(sequence, row, progress)
            return
        while progress.wanted and progress.wanted[0] <= row.end:
            if (position := progress.wanted.pop(0)) >= row.start:
                self._save(sequence, row, position, self._kept)
                progress.latest = position
        position = row.end // self._block * self._block
        is_far = position > max(row.start, progress.latest + FEW_TOKENS)
        if is_far and row.end < len(sequence.tokens) and len(row.saves) < SAVES_PER_CALL:
            self._save(sequence, row, position, self._expendable)

    def _in_answer(self, sequence: Sequence, row: Row, progress: _Progress) -> None:
        """The Row's own token may be a guess, so the snapshot is of the state before it."""
        is_due = row.start // self._interval > progress.latest // self._interval
        is_due = is_due and row.start >= FEW_TOKENS and len(self._from_decodes) < SAVES_PER_CALL
        if is_due:
            progress.latest = row.start
        # A hit is made of full blocks, so the last snapshot is of no use until its block is full.
        while progress.of_answer and round_up(progress.latest, self._block) <= row.start:
            if (key := progress.of_answer[0]).position == progress.latest:
                break
            del progress.of_answer[0]
            if key in self._kept:
                self._expendable[key] = self._kept.pop(key)
                self._expendable.move_to_end(key, last=False)
        if is_due:
            progress.of_answer.append(self._save(sequence, row, row.start, self._kept))
            self._from_decodes.update(index for _, index in row.saves)

    def _save(
        self, sequence: Sequence, row: Row, position: int, table: OrderedDict[_Key, int]
    ) -> _Key:
        key = self._key(sequence, position)
        if key in self._kept or key in self._expendable:
            if table is self._kept:
                self._keep(key)
        elif (index := self._take(may_evict=table is self._kept)) is not None:
            table[key] = index
            self._used.add(index)
            row.saves = [*row.saves, (position, index)]
        return key

    def _keep(self, key: _Key) -> int:
        index = self._kept.pop(key) if key in self._kept else self._expendable.pop(key)
        self._kept[key] = index
        self._used.add(index)
        return index

    def _take(self, may_evict: bool) -> int | None:
        if self._free:
            return self._free.pop()
        for table in (self._expendable, self._kept)[: 1 + may_evict]:
            for key, index in table.items():
                if index not in self._used:
                    return table.pop(key)
        return None

    def _key(self, sequence: Sequence, position: int) -> _Key:
        return _Key(position, self._contents.prefix_hash(sequence, position))

    def _note_step(self, sequence: Sequence) -> None:
        if sequence.last_step != self._step:
            self._step, self._used, self._from_decodes = sequence.last_step, set(), set()
