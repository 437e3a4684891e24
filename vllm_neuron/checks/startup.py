"""The check at start, which compares a loaded device with itself before it serves.

The same tokens must give the same logits in every slot, through every kind of graph, and in the
smallest and the largest graph of a kind. The device's sampler must pick a token that agrees with
those logits. This needs no reference model. It finds a graph that was miscompiled, but not a fault
that all graphs share; `vllm-neuron verify` compares with Hugging Face for that.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import accumulate

from vllm_neuron.checks import device_sampling
from vllm_neuron.checks.probe import CheckReport, Probe, WrongLogitsError, difference_of
from vllm_neuron.device.interface import Device, Mode, Outputs, Result, Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import DeviceLostError
from vllm_neuron.sampling.types import GREEDY, LibrarySampling

_PROMPT_TOKENS, _DECODES = 9, 3
_LONGEST_PREFIX = 1024  # A longer prefill would take too long to run at every start.
_TOP_K = 4
_RESUMED = "a prefill after a prefix"
_TRIES = 4  # The largest graphs are wrong only if they disagree on this many sequences.


def check(device: Device, spec: Spec) -> CheckReport:
    """Runs the check. A wrong output or a failed graph goes into the report, and is not raised."""
    started = time.monotonic()
    checker = _Checker(device, spec)
    try:
        try:
            checker.run()
        except DeviceLostError:
            # The child may have been killed from outside, and a failed check is remembered for
            # every machine. So it gets one more try, in a new process.
            checker = _Checker(device, spec)
            checker.run()
    except WrongLogitsError as fault:
        checker.report.logits_fault = str(fault)
    except (IndexError, RuntimeError) as error:
        checker.report.logits_fault = f"running its graphs failed ({error})"
    device.graph_counts.take()  # These calls served no request, so they stay out of the metrics.
    checker.report.seconds = time.monotonic() - started
    return checker.report


class _Checker(Probe):
    def run(self) -> None:
        if not self.spec.task.generates:
            self._check_embeddings()
            return
        length = min(_PROMPT_TOKENS + _DECODES, self.spec.max_len - 1)
        if length <= _DECODES:
            self.send([self.row(0, self.random_tokens(1), 0, 1)])
            return
        tokens = self.random_tokens(length)
        decoded = self._check_slots(tokens)
        if not self.capabilities.returns_logits:
            self._check_largest_graphs()
            return
        ends = range(length - _DECODES + 1, length + 1)
        prefilled = [self.send([self.row(0, tokens, 0, end)])[0] for end in ends]
        self.compare("prefill and decode", prefilled, decoded)
        self._check_several_positions(tokens, decoded)
        self._check_cached_prefix()
        self._check_snapshots(tokens, decoded)
        self._check_clearing(tokens)
        self._check_largest_graphs()
        self._check_draft_head(length)
        device_sampling.check(self, tokens, prefilled[-1])

    def _check_slots(self, tokens: list[int]) -> list[Result]:
        """Runs two sequences side by side, then with their slots swapped.

        Returns the results of decoding the end of ``tokens`` in slot 0.
        """
        last = self.spec.slots - 1
        if not last or self.spec.num_blocks < 2 * self.blocks_for(len(tokens) + 1):
            return self._decode_ends({0: tokens})[0]
        other = self.random_tokens(len(tokens) + 1)
        first = self._decode_ends({0: tokens, last: other})
        sampling = LibrarySampling(min(_TOP_K, self.capabilities.max_top_k), 1.0, 1.0)
        second = self._decode_ends(
            {0: other, last: tokens}, sampling if self.capabilities.returns_logits else GREEDY
        )
        self.compare("two slots", first[0] + first[last], second[last] + second[0])
        return first[0]

    def _check_several_positions(self, tokens: list[int], decoded: list[Result]) -> None:
        """Compares decodes with the graph for several tokens, which speculation and scoring use."""
        if self.capabilities.verifies_drafts:
            start = len(tokens) - _DECODES
            self.send([self.row(0, tokens, 0, start)])
            (result,) = self.send([self.row(0, tokens, start, len(tokens), Outputs.ALL_LOGITS)])
            assert result.logits is not None
            positions = [Result(logits=each[None]) for each in result.logits]
            self.compare("several tokens at once and decode", positions, decoded)
        if self.capabilities.is_recurrent:
            start, redone = len(tokens) - _DECODES, []
            self.send([self.row(0, tokens, 0, start)])
            for end in range(start + 1, len(tokens) + 1):
                wrong = tokens[: end - 1] + self.random_tokens(self.spec.lookahead + 2)[1:]
                stop = min(len(wrong), self.spec.max_len)
                self.send([self.row(0, wrong, end - 1, stop, Outputs.ALL_LOGITS)])
                redone += self.send([self.row(0, tokens, end - 1, end)])
            self.compare("a decode after rejected tokens and a plain one", redone, decoded)

    def _check_snapshots(self, tokens: list[int], decoded: list[Result]) -> None:
        """Resumes from a snapshot that a prefill took, and from one that a decode took."""
        if not self.spec.snapshots:
            return
        start, last = len(tokens) - _DECODES, self.spec.snapshots - 1
        prefill, decode = self.row(0, tokens, 0, start), self.row(0, tokens, start, start + 1)
        prefill.saves, decode.saves = [(start - 1, 0)], [(start, last)]
        for row in prefill, decode:
            self.send([row])
        for position, snapshot in *prefill.saves, *decode.saves:
            resumed = []
            for end in range(start + 1, len(tokens) + 1):
                row = self.row(0, tokens, position, end)
                row.prefix, row.restores = tokens[:position], snapshot
                resumed += self.send([row])
            self.compare(f"prefill from snapshot {snapshot} and decode", resumed, decoded)

    def _check_cached_prefix(self) -> None:
        """Compares decodes with prefills that resume after a prefix in the paged cache."""
        if not (start := self._shortest_prefix()):
            return
        tokens = self.random_tokens(start + _DECODES)
        decoded, resumed = self._decode_ends({0: tokens})[0], []
        for end in range(start + 1, len(tokens) + 1):
            self.rewind(tokens, start)
            row = self.row(0, tokens, start, end)
            row.prefix = tokens[:start]
            resumed += self.send([row])
        self.compare("prefill after a cached prefix and decode", resumed, decoded)

    def _shortest_prefix(self) -> int:
        """Returns a length after which a prefill can resume, or 0 if there is no short one."""
        start = next((each for each in self.capabilities.resume_positions if each), _PROMPT_TOKENS)
        is_short = start <= min(_LONGEST_PREFIX, self.spec.max_len - _DECODES)
        return start if self.spec.paging and is_short else 0

    def _check_largest_graphs(self) -> None:
        """Runs a short sequence through the largest graph of each kind, a step in each.

        So a large graph runs once, on little but padding. Each step must give the logits of a small
        prefill that ends where it does.
        """
        prefix = self._shortest_prefix()
        counts = {"a prefill": prefix or _PROMPT_TOKENS}
        if prefix:
            counts[_RESUMED] = 2
        counts["a decode"] = 1
        if self.capabilities.verifies_drafts and self.capabilities.returns_logits:
            # The graph for drafts takes the first, and that for scoring takes what it cannot hold.
            counts |= {f"{each} tokens": each for each in (2, self.spec.lookahead + 2)}
        counts["writing the cache"] = 1  # A small graph reads what the large ones wrote.
        if sum(counts.values()) >= self.spec.max_len:
            return
        ends, slot = list(accumulate(counts.values())), self.spec.slots - 1

        def differences(tokens: list[int]) -> Iterator[tuple[str, float]]:
            prefilled = [self.send([self.row(0, tokens, 0, end)])[0] for end in ends]
            for (step, count), end, expected in zip(counts.items(), ends, prefilled, strict=True):
                row = self.row(slot, tokens, end - count, end)
                row.in_largest_graph = end < len(tokens)
                if step == _RESUMED:
                    row.prefix = tokens[: row.start]
                elif row.start and count > 1:
                    row.outputs = Outputs.ALL_LOGITS
                (result,) = self.send([row])
                result.logits = None if result.logits is None else result.logits[-1:]
                yield step, difference_of(result, expected)

        self._compare_sizes(ends[-1], differences)

    def _compare_sizes(
        self, length: int, differences: Callable[[list[int]], Iterable[tuple[str, float]]]
    ) -> None:
        """Judges each step that ``differences`` runs, by the best of several sequences if need be.

        Rounding can send a token to another expert, but a wrong graph is wrong for every sequence.
        """
        if not self.capabilities.can_choose_graphs:
            return
        least: dict[str, float] = {}
        for _ in range(_TRIES):
            for step, difference in differences(self.random_tokens(length)):
                least[step] = min(difference, least.get(step, difference))
            if max(least.values()) <= self.report.tolerance:
                break
        for step, difference in least.items():
            self.judge(f"the largest graph for {step} and a small one", difference)

    def _check_draft_head(self, length: int) -> None:
        """The head must draft the same token after a prefill as after decodes in another slot.

        Its likeliest tokens are often close, so it is wrong only if they differ for every sequence.
        """
        if not self.capabilities.has_draft_head:
            return

        def drafts(slot: int, tokens: list[int], in_largest_graph: bool) -> list[int]:
            row = self.row(slot, tokens, length - 1, length, Outputs.TOKEN)
            row.mode, row.in_largest_graph = Mode.PROPOSE_DRAFTS, in_largest_graph
            return self.device.submit([row])()[0].tokens

        slot = self.spec.slots - 1
        for _ in range(_TRIES):
            tokens = self.random_tokens(length)
            self.send([self.row(0, tokens, 0, length - 1)])
            first = drafts(0, tokens, False)
            self._decode_ends({slot: tokens[:-1]})
            second = drafts(slot, tokens, True)
            if first and first[:1] == second[:1] and max(first + second) < self.vocabulary:
                return
        raise WrongLogitsError("its draft head gives no drafts, or others after every kind of call")

    def _check_clearing(self, tokens: list[int]) -> None:
        """Clearing a block must change a sequence if it holds that block, and only then.

        A block is cleared by a copy into a slice of the cache, whose offset a runtime may ignore.
        """
        if not self.capabilities.clears_blocks:
            return
        last = self.row(0, tokens, len(tokens) - 1, len(tokens))
        self.send([self.row(0, tokens, 0, last.start)])
        (before,), changes = self.send([last]), []
        for block in 0, last.blocks[(last.start - 1) // self.spec.block_size]:
            self.device.clear_cache([block])
            changes.append(difference_of(self.send([last])[0], before))
        if not changes[0] < changes[1] / 2:
            self.report.clearing_fault = "clearing one block of its cache does not clear that block"

    def _check_embeddings(self) -> None:
        """A prompt's output must not depend on its row, the prompts beside it or its graph."""
        length = min(_PROMPT_TOKENS, self.spec.max_len)
        # Fewer prompts would each take a call of their own.
        prompts = [
            self.random_tokens(max(length - row, 1)) for row in range(min(self.spec.slots, 8))
        ]
        rows = [Row(slot, 0, each, Outputs.POOLED) for slot, each in enumerate(prompts)]
        alone = self.send([Row(0, 0, prompts[-1], Outputs.POOLED)])
        self.compare("two rows", self.send(rows)[-1:], alone)

        def differences(tokens: list[int]) -> Iterator[tuple[str, float]]:
            row = Row(0, 0, tokens, Outputs.POOLED)
            (usual,) = self.send([row])
            (largest,) = self.send([replace(row, in_largest_graph=True)])
            yield "a prompt", difference_of(largest, usual)

        self._compare_sizes(length, differences)

    def _decode_ends(
        self, by_slot: dict[int, list[int]], sampling: LibrarySampling = GREEDY
    ) -> dict[int, list[Result]]:
        """Prefills all but each sequence's last tokens, and decodes those in shared steps.

        Returns the results of the decodes, by slot.
        """
        results: dict[int, list[Result]] = {slot: [] for slot in by_slot}
        for remaining in range(_DECODES, -1, -1):
            rows = []
            for slot, tokens in by_slot.items():
                end = len(tokens) - remaining
                rows.append(self.row(slot, tokens, 0 if remaining == _DECODES else end - 1, end))
                rows[-1].sampling = sampling if self.capabilities.max_top_k else GREEDY
            for slot, result in zip(by_slot, self.send(rows), strict=True):
                results[slot].append(result)
        return {slot: each[1:] for slot, each in results.items()}
