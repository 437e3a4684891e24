"""Drives the core as vLLM's V1 engine does, with a small scheduler of the same habits.

It shares a block as soon as a full one is scheduled, knows an adapter by its name alone, and learns
nothing of restarts, unless a request is lost. With overlap, it launches a step before it has the
last one's tokens. With a cache in host memory, it trusts a save as soon as it has asked for it.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from tests.core.fake_device import PICTURE_AT
from vllm_neuron.core.media import Item, Media
from vllm_neuron.core.options import Options
from vllm_neuron.core.sequence import FaultRecord, Work
from vllm_neuron.core.stepper import Stepper
from vllm_neuron.core.windows import kept_localities
from vllm_neuron.model.locality import Locality
from vllm_neuron.towers.base import Tower

NULL = 0
ON_HOST = -1  # In a table, until the request gets a block to load into.


def grammar(tokens):
    """The bitmask of a grammar in which a token has another remainder by 3 than the last one."""
    return np.array([sum(1 << each for each in range(10) if (each - tokens[-1]) % 3)], np.int32)


@dataclass(eq=False)
class Request:
    prompt: list
    options: Options
    adapter_name: str | None = None
    adapter: object = None
    picture: int = 0  # The scheduler does not see it, as if all pictures had one UUID.
    output: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    error: Exception | None = None
    is_aborted: bool = False
    is_finished: bool = False
    sequence: object = None
    groups: tuple = (Locality(),)  # What the model's layers attend to.
    tables: list = field(default_factory=list)
    hit: int = 0  # Where it started when it was last admitted.
    hashed: int = 0  # How many of its blocks the prefix cache has been given.
    skips_cache: bool = False
    faults: FaultRecord = field(default_factory=FaultRecord)
    computed: int = 0
    awaited: int = 0  # Tokens that steps in flight will give.
    drafts: list = field(default_factory=list)

    @property
    def tokens(self):
        return self.prompt + self.output


class Blocks:
    """Frees what leaves a window when the next step is scheduled, as vLLM does up to 0.24."""

    def __init__(self, spec):
        self.size, self._shares = spec.block_size, bool(spec.paging)
        self._groups = kept_localities(spec)
        self._free = deque(range(1, spec.num_blocks))
        self._users = Counter()
        self._contents = {}
        self._host_size = spec.offload_bytes  # A block takes one byte here.
        self._host = {}  # The host's block for each content, with the least recently used first.
        self.saves, self.loads = [], []  # Those of the step that is being scheduled.

    def hit(self, request):
        """Gives the request the blocks of its longest cached prefix."""
        by_content = dict.fromkeys(self._host, ON_HOST)
        by_content |= {content: block for block, content in self._contents.items()}
        reads = self._shares and not request.skips_cache
        for count in range((len(request.tokens) - 1) // self.size * reads, -1, -1):
            request.tables = [
                [NULL] * (first := kept.first_seen(count * self.size) // self.size)
                + [by_content.get(self._content(request, group, at)) for at in range(first, count)]
                for group, kept in enumerate(self._groups)
            ]
            if not any(None in table for table in request.tables):
                break
        for block in (each for each in chain(*request.tables) if each > NULL):
            if not self._users[block]:
                self._free.remove(block)
            self._users[block] += 1
        request.hashed = count
        return count * self.size

    def extend(self, request, start, length):
        """Returns whether the request now has room for positions ``start`` to ``length``."""
        for table, kept in zip(request.tables, self._groups, strict=True):
            for index in range(kept.first_seen(start) // self.size):
                # The block is the next to be used, so that a Row that still uses it is found out.
                self._give_back(table[index], self._free.appendleft)
                table[index] = NULL
        missing = max(-(-length // self.size) - len(request.tables[0]), 0)
        to_load = [
            (group, index)
            for group, table in enumerate(request.tables)
            for index, block in enumerate(table)
            if block == ON_HOST
        ]
        if missing * len(self._groups) + len(to_load) > len(self._free):
            return False
        for group, index in to_load:
            request.tables[group][index] = block = self._take()
            self._contents[block] = content = self._content(request, group, index)
            self._host[content] = self._host.pop(content)
            self.loads.append((block, self._host[content]))
        full = min(length, len(request.tokens)) // self.size
        for group, table in enumerate(request.tables):
            for _ in range(missing):
                table.append(self._take())
            for index in range(request.hashed, full):
                if table[index] != NULL:
                    self._contents[table[index]] = self._content(request, group, index)
                    self._save(request, table[index])
        request.hashed = max(request.hashed, full)
        return True

    def free(self, request):
        for table in request.tables:
            while table:
                # With a cache on the host, two in three go first, so that it is often needed.
                goes_first = self._host_size and table[-1] % 3
                add = self._free.appendleft if goes_first else self._free.append
                self._give_back(table.pop(), add)

    def evict(self, blocks):
        for block in blocks:
            self._contents.pop(block, None)

    def _take(self):
        block = self._free.popleft()
        self._contents.pop(block, None)
        self._users[block] += 1
        return block

    def _save(self, request, block):
        if (content := self._contents[block]) in self._host:
            return
        host_block = len(self._host)
        if host_block == self._host_size:
            busy = {pair[-1] for pair in (*self.loads, *self.saves)}
            oldest = next((each for each, at in self._host.items() if at not in busy), None)
            if oldest is None:
                return
            host_block = self._host.pop(oldest)
        self._host[content] = host_block
        self.saves.append((request, block, host_block))

    def _give_back(self, block, add):
        if block > NULL:
            self._users[block] -= 1
            if not self._users[block]:
                add(block)

    def _content(self, request, group, index):
        return group, request.adapter_name, *request.tokens[: (index + 1) * self.size]


class FakeEngine:
    def __init__(self, device, spec, overlaps):
        self.stepper = Stepper(device, spec, seed=0)
        self.waiting, self.running = deque(), []
        self.lost = 0  # How often a request was preempted because its cache was lost.
        self._spec, self._overlaps = spec, overlaps
        self._blocks = Blocks(spec)
        self._in_flight = deque()
        self._offload = self.stepper.offload_to("host") if spec.offload_bytes else None

    @property
    def is_idle(self):
        return not (self.waiting or self.running or self._in_flight)

    def abort(self, request):
        if not request.is_finished:
            request.is_aborted = True
            self._finish(request)

    def preempt(self, request):
        while self._in_flight:
            self._collect()
        if request in self.running:
            self._release(request)
            self.waiting.appendleft(request)

    def step(self, budget):
        if not self._spec.paging:  # A slot cache takes whole prompts.
            budget = self._spec.max_len * self._spec.slots
        works = self._schedule(budget)
        if self._offload:
            for request, *pair in self._blocks.saves:
                self._offload.save_later(request.sequence, [pair])
            self._offload.copy(works.values(), self._blocks.loads, not self.running)
            self._blocks.saves, self._blocks.loads = [], []
        if works:
            step = self.stepper.launch(list(works.values()))
            self._in_flight.append((step, list(works)))
            if any(each.options.has_grammar for each in works):
                while len(self._in_flight) > 1:  # The masks depend on the last step's tokens.
                    self._collect()
            for request, work in works.items():
                if request.options.has_grammar and not request.is_finished:
                    counts = range(len(work.drafts) + 1)
                    work.grammar = np.array(
                        [grammar(request.tokens + work.drafts[:at]) for at in counts]
                    )
            self.stepper.apply_masks(step)
        overlaps = self._overlaps and not self.stepper.drafter.uses_head
        while len(self._in_flight) > (overlaps and bool(works)):
            self._collect()
        if not works and self.running:  # They are out of blocks.
            self.preempt(self.running[-1])
        if self._spec.speculation and not self._in_flight:
            asked = [each for each in works if each in self.running]
            proposals = self.stepper.drafter.propose([each.sequence for each in asked])
            for request, drafts in zip(asked, proposals, strict=True):
                request.drafts = drafts

    def _schedule(self, budget):
        works = {}
        for request in [*self.running, *self.waiting]:
            is_new = request not in self.running
            if not budget or (is_new and not self._can_admit(request)):
                break
            if len(request.output) + request.awaited >= request.options.max_tokens:
                continue
            start = self._blocks.hit(request) if is_new else request.computed
            length = len(request.tokens) + request.awaited
            end = min(length, start + budget)
            drafts, request.drafts = request.drafts[: budget - (end - start)], []
            if not self._blocks.extend(request, start, end + len(drafts)):
                if is_new:
                    self._blocks.free(request)
                break
            if is_new:
                self.waiting.remove(request)
                self.running.append(request)
                arguments = request.tokens, len(request.prompt), request.options, request.adapter
                request.sequence = self.stepper.admit(*arguments)
                request.sequence.faults, request.hit = request.faults, start
                if request.picture:
                    item = Item(np.array([PICTURE_AT]), np.full((1, 1), request.picture, "float32"))
                    request.sequence.media = Media([item], len(request.prompt), Tower())
            for known, table in zip(request.sequence.block_tables, request.tables, strict=True):
                known += table[len(known) :]
            request.computed, request.awaited = end, request.awaited + (end == length)
            budget -= end - start + len(drafts)
            works[request] = Work(request.sequence, start, end, drafts)
        return works

    def _can_admit(self, request):
        names = {each.adapter_name for each in (*self.running, request)} - {None}
        most = self._spec.lora.max_loras if self._spec.lora else 0
        return len(self.running) < self._spec.slots and len(names) <= most

    def _collect(self):
        step, requests = self._in_flight.popleft()
        outcomes = self.stepper.finish(step)
        self._blocks.evict(self.stepper.take_stale_blocks())
        for request, work, outcome in zip(requests, step.works, outcomes, strict=True):
            if request.is_finished:
                continue
            if outcome.is_lost:
                if not work.sequence.ended:
                    self.lost += 1
                    request.skips_cache |= work.start == request.hit
                    self._release(request)
                    self.waiting.appendleft(request)
                continue
            if outcome.prompt_logprobs is not None:
                request.prompt_logprobs = outcome.prompt_logprobs
            request.error = outcome.error
            request.logprobs += outcome.logprobs
            request.output += outcome.tokens
            if outcome.tokens:
                request.awaited -= 1
                request.computed += len(outcome.tokens) - 1
            options = request.options
            is_stopped = any(token in options.ending_tokens for token in outcome.tokens)
            if outcome.error or is_stopped or len(request.output) >= options.max_tokens:
                self._finish(request)

    def _finish(self, request):
        request.is_finished = True
        if request in self.waiting:
            self.waiting.remove(request)
        else:
            self._release(request)

    def _release(self, request):
        self.running.remove(request)
        self.stepper.release(request.sequence)
        self._blocks.free(request)
        request.awaited, request.drafts = 0, []
