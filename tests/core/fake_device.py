"""A Device whose logits are computed from what its cache really holds.

Each position of the cache holds a hash of the token, the adapter's weights and all the positions
that were read to compute it. So a stale, misplaced or overwritten position changes the answer.
It is as unforgiving as the real devices: a NaN in any position of a block that a row reads reaches
that row, even if the position is masked, and idle rows and padding share one scratch position.
Each cache group holds the positions again, and is read only as far back as its window goes.
A recurrent state is the last position's hash, and a Row is wrong unless the cache agrees with it.
"""

import functools
import math
from collections import deque
from pathlib import Path

import numpy as np

from vllm_neuron.device.buckets import at_or_below
from vllm_neuron.device.interface import (
    IS_EMBEDDED,
    LAST_SAMPLED,
    SAVES_PER_CALL,
    Device,
    GraphCounts,
    Mode,
    Result,
)
from vllm_neuron.errors import AdapterError, DeviceLostError
from vllm_neuron.sampling import reference, selection
from vllm_neuron.sampling.types import TRIES, ExactSampling

VOCABULARY = 12
# The model never chooses these two. One overflows, and the other crashes the device.
OVERFLOW, CRASH = VOCABULARY - 2, VOCABULARY - 1
OVERFLOWING_WEIGHTS = "overflows"
PICTURE_AT = 2  # The position of a prompt's picture, if it has one.
WEIGHTS_FILE = "adapter_model.safetensors"


def next_cell(cells, token, weights):
    if token == OVERFLOW or weights == OVERFLOWING_WEIGHTS or any(map(math.isnan, cells)):
        return math.nan
    return hash((*cells, token, int(weights or 0))) % 2**32


@functools.lru_cache(maxsize=1 << 16)
def logits_of(cell):
    if math.isnan(cell):
        return np.full(VOCABULARY, np.nan, np.float32)
    # A few tokens are far likelier than the rest, so that prompt lookup is often right.
    logits = np.random.default_rng(cell).normal(size=VOCABULARY) - np.arange(VOCABULARY)
    logits[OVERFLOW:] = -1e4
    return logits.astype(np.float32)


def cells_of(tokens, weights, picture, groups):
    """The reference: what the cache holds for these tokens when nothing else has ever run."""
    cells = []
    for at, token in enumerate(tokens):
        seen = [
            cell + group
            for group, each in enumerate(groups)
            for cell in cells[each.first_seen(at) :]
        ]
        cells.append(next_cell(seen, token + picture * (at == PICTURE_AT), weights))
    return cells


class FakeDevice(Device):
    def __init__(self, spec, capabilities):
        self.capabilities, self.graph_counts = capabilities, GraphCounts()
        self.dies_in = None  # After this many more calls, as if the process were killed.
        self.losses = self.computed = 0
        self._spec = spec
        self._adapters = {}
        self._host = {}  # The cells of each block in host memory, which outlast the device.
        self.full_clears = -1  # The one below does not count.
        self.clear_cache()

    def clear_cache(self, blocks=None):
        kept = {}
        if blocks is not None:
            self._count_call()
            assert self.capabilities.clears_blocks
            cells = self._caches["target"].items()
            kept = {at: cell for at, cell in cells if at != "scratch" and at[0] not in blocks}
        self.full_clears += blocks is None
        self._caches = {"target": kept, "fused": {}}
        self._draft_tokens, self._kept = {}, {}
        self._states, self._snapshots = {}, {}  # Each has a state for some positions.
        self._uncollected = deque()
        self._last_sampled = {}
        self._counts = {}  # The prompt and the settled output, by mode and slot.

    def copy_blocks(self, copies):
        self._count_call()
        assert not self._uncollected, "a copy overtakes the calls that are queued"
        cache, offsets = self._caches["target"], range(self._spec.block_size)
        for block, host_block in copies.saves:
            self._host[host_block] = [cache[block, at] for at in offsets]
            assert not any(map(math.isnan, self._host[host_block]))
        for block, host_block in copies.loads:
            cache.update(((block, at), self._host[host_block][at]) for at in offsets)

    def spoil(self, block):
        """Puts a NaN in a block, as a fault of the memory would."""
        self._caches["target"][block, 0] = math.nan

    def set_adapter(self, index, path):
        self._count_call()
        assert 0 <= index < self._spec.lora.table_size
        try:
            self._adapters[index] = path and Path(path, WEIGHTS_FILE).read_text()
        except OSError as error:
            raise AdapterError("The adapter's files are missing.") from error

    def close(self):
        pass

    def submit(self, rows):
        self._count_call()
        assert rows and len({row.slot for row in rows}) == len(rows)
        if any(row.mode is Mode.SAMPLE for row in rows):
            results = {row.slot: self._sample_kept(row) for row in rows}
            self._last_sampled |= {slot: each.tokens[0] for slot, each in results.items()}
            return self._pending(rows, results)
        assert sum(len(row.saves) for row in rows if not row.is_prefill) <= SAVES_PER_CALL
        running = sum(mode is not Mode.SAMPLE for mode, _ in self._uncollected)
        is_chained = any(row.tokens == [LAST_SAMPLED] for row in rows)
        assert not is_chained or (self.capabilities.feeds_back_tokens and running == 1)
        keeps = self.capabilities.keeps_last_tokens
        assert running <= (is_chained or keeps)
        sampled, self._last_sampled = self._last_sampled, {}
        results = {}
        for row in sorted(rows, key=lambda row: row.is_prefill):  # Decodes run first.
            is_fed = row.tokens == [LAST_SAMPLED] if keeps else is_chained
            results[row.slot] = self._run(row, [sampled[row.slot]] if is_fed else row.tokens)
        if keeps or not any(row.is_prefill or len(row.tokens) > 1 for row in rows):
            self._last_sampled = {
                slot: each.tokens[0] for slot, each in results.items() if each.tokens
            }
        return self._pending(rows, results)

    def _pending(self, rows, results):
        self._uncollected.append((rows[0].mode, results))

        def collect():
            self._count_call()
            assert self._uncollected.popleft()[1] is results
            return [results[row.slot] for row in rows]

        return collect

    def _count_call(self):
        if self.dies_in is not None:
            self.dies_in -= 1
            if self.dies_in < 0:
                self.dies_in = None
                self._die()

    def _die(self):
        self.losses += 1
        self._adapters = {}
        self.clear_cache()
        raise DeviceLostError("The fake device died.")

    def _run(self, row, tokens):
        assert 0 <= row.slot < self._spec.slots and row.end <= self._spec.max_len
        assert all(0 <= token < VOCABULARY for token in tokens)
        if CRASH in tokens:
            self._die()
        if row.mode is Mode.PROPOSE_DRAFTS:
            return self._draft(row)
        start, count = row.start, len(tokens)
        self.computed += count
        if row.is_prefill and self.capabilities.resume_positions:
            start = at_or_below(self.capabilities.resume_positions, start)
            tokens = [*row.prefix[start:], *tokens]
        elif not row.is_prefill and count > 1 and self._spec.paging:
            assert self.capabilities.verifies_drafts
        logits = [logits_of(each) for each in self._write(row, start, tokens)[-count:]]
        inputs = tokens[-count if row.outputs.every_position else -1 :]
        if row.mode is Mode.DRAFT_AND_VERIFY:
            return self._fused_run(row, logits[-1], inputs)
        return self._result(row, np.array(logits), inputs)

    def _write(self, row, start, tokens):
        cache = self._caches["fused" if row.mode is Mode.DRAFT_AND_VERIFY else "target"]
        weights = None if row.adapter is None else self._adapters[row.adapter]
        end, groups = start + len(tokens), self._spec.cache_groups
        places = [self._places(row, group, start, end) for group in range(len(groups))]
        read = [{at: cache.get(place, 0) for at, place in each.items()} for each in places]
        others = [cell for each in read for at, cell in each.items() if not start <= at < end]
        if start and self.capabilities.is_recurrent:
            held = self._states[row.slot] if row.restores is None else self._snapshots[row.restores]
            read[0][start - 1] = held[start] + (read[0][start - 1] != held[start])
        cells = []
        for at, token in enumerate(tokens, start):
            seen = [
                each[position]
                for each, locality in zip(read, groups, strict=True)
                for position in range(locality.first_seen(at), at)
            ]
            cells.append(next_cell(seen, token + self._vector(row, at), weights))
            for group, each in enumerate(read):
                each[at] = cells[-1] + group
        if any(map(math.isnan, [*cells, *([*others, cache.get("scratch", 0)] if start else [])])):
            cells = [math.nan] * len(tokens)
        for group, each in enumerate(places):
            cache.update((each[at], cell + group) for at, cell in enumerate(cells, start))
        if self._spec.paging and row.is_prefill:
            cache["scratch"] = cells[-1]
        if self.capabilities.is_recurrent:
            states = dict(enumerate([read[0].get(start - 1), *cells], start))
            self._states[row.slot] = {end: cells[-1]} if row.is_prefill else states
            assert len(row.saves) <= SAVES_PER_CALL
            for position, index in row.saves:
                assert 0 <= index < self._spec.snapshots
                self._snapshots[index] = {position: states[position]}
        return cells

    def _places(self, row, group, start, end):
        """Returns the place of each position in the blocks that a Row uses in a group."""
        size = self._spec.block_size
        if not self._spec.paging:
            return {at: (row.slot, at) for at in range(size)}
        first = self._spec.cache_groups[group].first_seen(start) // size
        skipped, table = row.other_blocks_from if group else 0, row.block_tables[group]
        assert skipped <= first
        positions = range(first * size, -(-end // size) * size)
        return {at: (table[at // size - skipped], at % size) for at in positions}

    def _vector(self, row, position):
        """A vector that replaces a token is one number here, which is added to the token."""
        _, places, vectors = row.embedded or (0, None, None)
        if vectors is None or position != row.start + places[:, IS_EMBEDDED].argmax():
            return 0
        return int(vectors[0, 0])

    def _result(self, row, logits, inputs):
        if not row.outputs.every_position:
            logits = logits[-1:]
        result = Result()
        if row.outputs.kept:
            assert self.capabilities.applies_masks
            self._kept[row.slot] = logits
            return result
        if isinstance(row.sampling, ExactSampling):
            assert self.capabilities.has_exact_sampler
            return self._sample_exactly(row, logits, inputs)
        if row.outputs.tokens:
            assert self.capabilities.max_top_k
            result.tokens = logits.argmax(-1).tolist()
            result.is_finite = bool(np.isfinite(logits).all())
        if row.outputs.logits:
            result.logits = logits
        return result

    def _sample_kept(self, row):
        assert row.mode is Mode.SAMPLE
        logits = self._kept.pop(row.slot)
        assert len(logits) == len(row.tokens) == len(row.sampling.masks)
        return self._sample_exactly(row, logits, row.tokens)

    def _sample_exactly(self, row, logits, inputs, commits=True):
        """It leaves every fifth position undecided, and then guesses right only half the time."""
        if np.isnan(logits).any():
            return Result([0] * len(logits), is_finite=False)
        sampling, prompt, output = row.sampling, [], []
        if update := sampling.penalties:
            if update.prompt is not None and commits:
                self._counts[row.mode, row.slot] = list(update.prompt), []
            prompt, output = self._counts[row.mode, row.slot]
            output += update.settled if commits else []
            inputs = inputs if update.counts_input else [None, *inputs[1:]]
        result = Result()
        for index, each in enumerate(logits):
            own = [token for token in inputs[: index + 1] if token is not None]
            chances = reference.distribution(
                each, sampling.from_position(index), prompt, output + own
            )
            result.tokens.append(selection.draw(chances, sampling.uniforms[TRIES * index]))
            luck = int(abs(each[0]) * 1e4) % 10
            if luck < 2 or sampling.logprobs is not None:
                result.tokens[-1] = (result.tokens[-1] + luck % 2) % OVERFLOW
                if result.undecided_from is None:
                    result.undecided_from, result.logits = index, logits
        return result

    def _fused_run(self, row, logits, inputs):
        """It accepts a number of its own drafts that depends on the position."""
        assert self.capabilities.has_fused_speculation
        is_exact = isinstance(row.sampling, ExactSampling)
        assert is_exact == self.capabilities.fuses_exact_sampler

        def sample():
            if is_exact:
                return self._sample_exactly(row, np.array(run), inputs, commits=len(run) == 1)
            return Result(np.argmax(run, -1).tolist(), is_finite=bool(np.isfinite(run[0]).all()))

        run, inputs = [logits], list(inputs)
        result = sample()
        accepted = 0 if row.is_prefill else row.end % (self._spec.lookahead + 1)
        for position in range(row.end, min(row.end + accepted, self._spec.max_len)):
            inputs.append(result.tokens[-1])
            run.append(logits_of(self._write(row, position, inputs[-1:])[0]))
            result = sample()
        return result

    def _draft_from_cache(self, row):
        """A head that reads the target's cache, and is right about its first draft."""
        assert not self._uncollected and len(row.tokens) == 1
        places = [
            self._places(row, at, row.start, row.start) for at in range(len(row.block_tables))
        ]
        seen = [
            self._caches["target"].get(each[position], 0)
            for each, locality in zip(places, self._spec.cache_groups, strict=True)
            for position in range(locality.first_seen(row.start), row.start)
        ]
        weights = None if row.adapter is None else self._adapters[row.adapter]
        best = int(np.nan_to_num(logits_of(next_cell(seen, row.tokens[0], weights))).argmax())
        return Result([best, 0, 1])

    def _draft(self, row):
        """The base model's greedy tokens, but for every third position."""
        if self.capabilities.has_draft_head:
            return self._draft_from_cache(row)
        assert self.capabilities.has_draft_model
        tokens = self._draft_tokens.get(row.slot, [])
        assert len(tokens) >= row.start, "the draft model's cache has a gap"
        tokens = tokens[: row.start] + row.tokens
        for _ in range(self._spec.lookahead):
            best = int(logits_of(cells_of(tokens, None, 0, self._spec.cache_groups)[-1]).argmax())
            tokens.append(best if len(tokens) % 3 else (best + 1) % OVERFLOW)
        self._draft_tokens[row.slot] = tokens[:-1]
        return Result(tokens[row.end :])
