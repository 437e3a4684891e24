"""The check at start, which compares a loaded device with itself before it serves.

The same tokens must give the same logits in every slot, through every kind of graph, and in the
smallest and the largest graph of a kind. The device's sampler must pick a token that agrees with
those logits. This needs no reference model. It finds a graph that was miscompiled, but not a fault
that all graphs share; `vllm-neuron verify` compares with Hugging Face for that.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, cycle, islice

import numpy as np

from vllm_neuron.checks import sampler
from vllm_neuron.device.interface import LAST_SAMPLED, Device, Mode, Outputs, Result, Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import DeviceLostError
from vllm_neuron.model.config import load_config
from vllm_neuron.sampling.types import GREEDY, ExactSampling, LibrarySampling, Logits

# How far two computations of one position's logits may differ, relative to the logits' standard
# deviation. Unrelated logits differ by about 1. The tolerance for float32 is large too, because the
# compiler may be told to multiply float32 values as bfloat16.
TOLERANCES = {"float32": 0.1, "float16": 0.15, "bfloat16": 0.25}
QUANTIZED_CACHE_TOLERANCE = 0.5

_FEW_LABELS = 16
_PROMPT_TOKENS, _DECODES = 9, 3
_COMMON_TOKENS = 2000  # Tokenizers give low ids to frequent tokens, which every model has learnt.
_LONGEST_PREFIX = 1024  # A longer prefill would take too long to run at every start.
_TIE = 0.02  # Rounding may swap two tokens whose logits are within this many standard deviations.
_TOP_K = 4
_RESUMED = "a prefill after a prefix"
_TRIES = 4  # The largest graphs are wrong only if they disagree on this many sequences.


@dataclass
class CheckReport:
    """What the check at start found. A fault is described by a phrase for the user."""

    tolerance: float
    # The difference that each comparison measured, by the comparison's name.
    differences: dict[str, float] = field(default_factory=dict)
    logits_fault: str | None = None  # If this is set, the build must not serve.
    # If this is set, the build may serve only if the host samples.
    sampler_fault: str | None = None
    mask_fault: str | None = None  # If this is set, the host must sample whatever needs a mask.
    # If this is set, the build may serve only if the host encodes the images.
    tower_fault: str | None = None
    # If this is set, the whole cache must be cleared whenever a part of it would be.
    clearing_fault: str | None = None
    seconds: float = 0.0


class _WrongLogitsError(Exception):
    pass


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
    except _WrongLogitsError as fault:
        checker.report.logits_fault = str(fault)
    except (IndexError, RuntimeError) as error:
        checker.report.logits_fault = f"running its graphs failed ({error})"
    device.graph_counts.take()  # These calls served no request, so they stay out of the metrics.
    checker.report.seconds = time.monotonic() - started
    return checker.report


class _Checker:
    def __init__(self, device: Device, spec: Spec) -> None:
        self._device, self._spec, self._capabilities = device, spec, device.capabilities
        has_8_bit_cache = device.capabilities.has_8_bit_cache
        self.report = CheckReport(
            QUANTIZED_CACHE_TOLERANCE if has_8_bit_cache else TOLERANCES[spec.dtype]
        )
        config = load_config(spec.model)
        self._vocabulary: int = config.vocab_size
        self._start_token = getattr(config, "bos_token_id", None)
        self._random = random.Random(0)
        self._outputs = Outputs.TOKEN_AND_LOGITS if self._capabilities.max_top_k else Outputs.LOGITS
        if not self._capabilities.returns_logits:
            self._outputs = Outputs.TOKEN

    def run(self) -> None:
        if not self._spec.task.generates:
            self._check_embeddings()
            return
        length = min(_PROMPT_TOKENS + _DECODES, self._spec.max_len - 1)
        if length <= _DECODES:
            self._send([self._row(0, self._tokens(1), 0, 1)])
            return
        tokens = self._tokens(length)
        decoded = self._check_slots(tokens)
        if not self._capabilities.returns_logits:
            self._check_largest_graphs()
            return
        ends = range(length - _DECODES + 1, length + 1)
        prefilled = [self._send([self._row(0, tokens, 0, end)])[0] for end in ends]
        self._compare("prefill and decode", prefilled, decoded)
        self._check_several_positions(tokens, decoded)
        self._check_cached_prefix()
        self._check_snapshots(tokens, decoded)
        self._check_clearing(tokens)
        self._check_largest_graphs()
        self._check_draft_head(length)
        self._check_exact_sampler(tokens, prefilled[-1])
        if self.report.sampler_fault:  # The other checks depend on the sampler's tokens.
            return
        if self._capabilities.feeds_back_tokens:
            self._check_fed_back_token(tokens[:-1], length - 2)
        if self._capabilities.keeps_last_tokens:
            self._check_fed_back_token(tokens[:-1], 0)
        self._check_fused_graph(tokens[:-1])
        if self._capabilities.can_choose_graphs:
            self._check_fused_graph(tokens[:-1], in_largest_graph=True)

    def _check_slots(self, tokens: list[int]) -> list[Result]:
        """Runs two sequences side by side, then with their slots swapped.

        Returns the results of decoding the end of ``tokens`` in slot 0.
        """
        last = self._spec.slots - 1
        if not last or self._spec.num_blocks < 2 * self._blocks_for(len(tokens) + 1):
            return self._decode_ends({0: tokens})[0]
        other = self._tokens(len(tokens) + 1)
        first = self._decode_ends({0: tokens, last: other})
        sampling = LibrarySampling(min(_TOP_K, self._capabilities.max_top_k), 1.0, 1.0)
        second = self._decode_ends(
            {0: other, last: tokens}, sampling if self._capabilities.returns_logits else GREEDY
        )
        self._compare("two slots", first[0] + first[last], second[last] + second[0])
        return first[0]

    def _check_several_positions(self, tokens: list[int], decoded: list[Result]) -> None:
        """Compares decodes with the graph for several tokens, which speculation and scoring use."""
        if self._capabilities.verifies_drafts:
            start = len(tokens) - _DECODES
            self._send([self._row(0, tokens, 0, start)])
            (result,) = self._send([self._row(0, tokens, start, len(tokens), Outputs.ALL_LOGITS)])
            assert result.logits is not None
            positions = [Result(logits=each[None]) for each in result.logits]
            self._compare("several tokens at once and decode", positions, decoded)
        if self._capabilities.is_recurrent:
            start, redone = len(tokens) - _DECODES, []
            self._send([self._row(0, tokens, 0, start)])
            for end in range(start + 1, len(tokens) + 1):
                wrong = tokens[: end - 1] + self._tokens(self._spec.lookahead + 2)[1:]
                stop = min(len(wrong), self._spec.max_len)
                self._send([self._row(0, wrong, end - 1, stop, Outputs.ALL_LOGITS)])
                redone += self._send([self._row(0, tokens, end - 1, end)])
            self._compare("a decode after rejected tokens and a plain one", redone, decoded)

    def _check_snapshots(self, tokens: list[int], decoded: list[Result]) -> None:
        """Resumes from a snapshot that a prefill took, and from one that a decode took."""
        if not self._spec.snapshots:
            return
        start, last = len(tokens) - _DECODES, self._spec.snapshots - 1
        prefill, decode = self._row(0, tokens, 0, start), self._row(0, tokens, start, start + 1)
        prefill.saves, decode.saves = [(start - 1, 0)], [(start, last)]
        for row in prefill, decode:
            self._send([row])
        for position, snapshot in *prefill.saves, *decode.saves:
            resumed = []
            for end in range(start + 1, len(tokens) + 1):
                row = self._row(0, tokens, position, end)
                row.prefix, row.restores = tokens[:position], snapshot
                resumed += self._send([row])
            self._compare(f"prefill from snapshot {snapshot} and decode", resumed, decoded)

    def _check_cached_prefix(self) -> None:
        """Compares decodes with prefills that resume after a prefix in the paged cache."""
        if not (start := self._shortest_prefix()):
            return
        tokens = self._tokens(start + _DECODES)
        decoded, resumed = self._decode_ends({0: tokens})[0], []
        for end in range(start + 1, len(tokens) + 1):
            self._rewind(tokens, start)
            row = self._row(0, tokens, start, end)
            row.prefix = tokens[:start]
            resumed += self._send([row])
        self._compare("prefill after a cached prefix and decode", resumed, decoded)

    def _shortest_prefix(self) -> int:
        """Returns a length after which a prefill can resume, or 0 if there is no short one."""
        start = next((each for each in self._capabilities.resume_positions if each), _PROMPT_TOKENS)
        is_short = start <= min(_LONGEST_PREFIX, self._spec.max_len - _DECODES)
        return start if self._spec.paging and is_short else 0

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
        if self._capabilities.verifies_drafts and self._capabilities.returns_logits:
            # The graph for drafts takes the first, and that for scoring takes what it cannot hold.
            counts |= {f"{each} tokens": each for each in (2, self._spec.lookahead + 2)}
        counts["writing the cache"] = 1  # A small graph reads what the large ones wrote.
        if sum(counts.values()) >= self._spec.max_len:
            return
        ends, slot = list(accumulate(counts.values())), self._spec.slots - 1

        def differences(tokens: list[int]) -> Iterator[tuple[str, float]]:
            prefilled = [self._send([self._row(0, tokens, 0, end)])[0] for end in ends]
            for (step, count), end, expected in zip(counts.items(), ends, prefilled, strict=True):
                row = self._row(slot, tokens, end - count, end)
                row.in_largest_graph = end < len(tokens)
                if step == _RESUMED:
                    row.prefix = tokens[: row.start]
                elif row.start and count > 1:
                    row.outputs = Outputs.ALL_LOGITS
                (result,) = self._send([row])
                result.logits = None if result.logits is None else result.logits[-1:]
                yield step, _difference(result, expected)

        self._compare_sizes(ends[-1], differences)

    def _compare_sizes(
        self, length: int, differences: Callable[[list[int]], Iterable[tuple[str, float]]]
    ) -> None:
        """Judges each step that ``differences`` runs, by the best of several sequences if need be.

        Rounding can send a token to another expert, but a wrong graph is wrong for every sequence.
        """
        if not self._capabilities.can_choose_graphs:
            return
        least: dict[str, float] = {}
        for _ in range(_TRIES):
            for step, difference in differences(self._tokens(length)):
                least[step] = min(difference, least.get(step, difference))
            if max(least.values()) <= self.report.tolerance:
                break
        for step, difference in least.items():
            self._judge(f"the largest graph for {step} and a small one", difference)

    def _check_draft_head(self, length: int) -> None:
        """The head must draft the same token after a prefill as after decodes in another slot.

        Its likeliest tokens are often close, so it is wrong only if they differ for every sequence.
        """
        if not self._capabilities.has_draft_head:
            return

        def drafts(slot: int, tokens: list[int], in_largest_graph: bool) -> list[int]:
            row = self._row(slot, tokens, length - 1, length, Outputs.TOKEN)
            row.mode, row.in_largest_graph = Mode.PROPOSE_DRAFTS, in_largest_graph
            return self._device.submit([row])()[0].tokens

        slot = self._spec.slots - 1
        for _ in range(_TRIES):
            tokens = self._tokens(length)
            self._send([self._row(0, tokens, 0, length - 1)])
            first = drafts(0, tokens, False)
            self._decode_ends({slot: tokens[:-1]})
            second = drafts(slot, tokens, True)
            if first and first[:1] == second[:1] and max(first + second) < self._vocabulary:
                return
        raise _WrongLogitsError(
            "its draft head gives no drafts, or others after every kind of call"
        )

    def _check_clearing(self, tokens: list[int]) -> None:
        """Clearing a block must change a sequence if it holds that block, and only then.

        A block is cleared by a copy into a slice of the cache, whose offset a runtime may ignore.
        """
        if not self._capabilities.clears_blocks:
            return
        last = self._row(0, tokens, len(tokens) - 1, len(tokens))
        self._send([self._row(0, tokens, 0, last.start)])
        (before,), changes = self._send([last]), []
        for block in 0, last.blocks[(last.start - 1) // self._spec.block_size]:
            self._device.clear_cache([block])
            changes.append(_difference(self._send([last])[0], before))
        if not changes[0] < changes[1] / 2:
            self.report.clearing_fault = "clearing one block of its cache does not clear that block"

    def _check_exact_sampler(self, tokens: list[int], prefilled: Result) -> None:
        """Tries the exact sampler in a prefill and in a decode, which are different graphs."""
        if not self._capabilities.has_exact_sampler:
            return

        def run(start: int, sampling: ExactSampling) -> Result:
            slot = self._spec.slots - 1  # A wrong offset into the counts would not show in slot 0.
            self._rewind(tokens, start, slot)
            row = self._row(slot, tokens, start, len(tokens), Outputs.TOKEN_AND_LOGITS)
            return self._device.submit([replace(row, sampling=sampling)])()[0]

        assert prefilled.logits is not None
        for start in 0, len(tokens) - 1:
            fault = sampler.first_fault(prefilled.logits[0], partial(run, start))
            self.report.sampler_fault = self.report.sampler_fault or fault
        if self._capabilities.applies_masks and not self.report.sampler_fault:
            self._check_masks(tokens, prefilled)

    def _check_masks(self, tokens: list[int], prefilled: Result) -> None:
        """The graph that applies masks must find the logits that another graph has kept."""
        slot, end = self._spec.slots - 1, len(tokens)
        self._send([self._row(slot, tokens, 0, end, Outputs.KEPT)])

        def run(is_largest: bool, sampling: ExactSampling) -> Result:
            row = Row(slot, end - 1, tokens[-1:], Outputs.TOKEN_AND_LOGITS, sampling)
            row.mode, row.in_largest_graph = Mode.SAMPLE, is_largest
            return self._device.submit([row])()[0]

        assert prefilled.logits is not None
        for is_largest in False, True:
            fault = sampler.mask_fault(prefilled.logits[0], partial(run, is_largest))
            if (
                not _difference(run(is_largest, ExactSampling(())), prefilled)
                <= self.report.tolerance
            ):
                fault = "it does not keep the logits that are to be masked"
            self.report.mask_fault = self.report.mask_fault or fault

    def _check_fed_back_token(self, tokens: list[int], start: int) -> None:
        """A decode must give the same logits whether its token is fed back or sent by the host.

        The token comes from a Row that begins at ``start``.
        """
        end = len(tokens)
        self._send([self._row(0, tokens, 0, end - 1)])
        pending = self._device.submit([self._row(0, tokens, start, end)])
        following = self._device.submit([self._row(0, [*tokens, LAST_SAMPLED], end, end + 1)])
        tokens = tokens + pending()[0].tokens
        fed_back = self._copy_of(following()[0])
        self._rewind(tokens, end)
        (sent,) = self._send([self._row(0, tokens, end, end + 1)])
        if not _difference(fed_back, sent) <= self.report.tolerance:
            self.report.sampler_fault = "the next decode does not get the token that it sampled"

    def _check_fused_graph(self, tokens: list[int], in_largest_graph: bool = False) -> None:
        """The fused graph returns only tokens, which must be the target's likeliest."""
        if not self._capabilities.has_fused_speculation:
            return
        length = len(tokens)
        for start in 0, length:  # The first call is a prefill, and the second drafts and verifies.
            row = self._row(0, tokens, start, len(tokens), Outputs.TOKEN)
            row.mode, row.in_largest_graph = Mode.DRAFT_AND_VERIFY, in_largest_graph
            tokens = tokens + self._send([row])[0].tokens[:1]
        if self.report.sampler_fault:
            return
        gaps = []
        for end in length, length + 1:
            (result,) = self._send([self._row(0, tokens, 0, end)])
            assert result.logits is not None
            gaps.append(_gap(result.logits[0], tokens[end], 1))
        if not max(gaps) <= 4 * self.report.tolerance:
            self.report.sampler_fault = "the fused graph's tokens are not the target's likeliest"

    def _check_embeddings(self) -> None:
        """A prompt's output must not depend on its row, the prompts beside it or its graph."""
        length = min(_PROMPT_TOKENS, self._spec.max_len)
        # Fewer prompts would each take a call of their own.
        prompts = [self._tokens(max(length - row, 1)) for row in range(min(self._spec.slots, 8))]
        rows = [Row(slot, 0, each, Outputs.POOLED) for slot, each in enumerate(prompts)]
        alone = self._send([Row(0, 0, prompts[-1], Outputs.POOLED)])
        self._compare("two rows", self._send(rows)[-1:], alone)

        def differences(tokens: list[int]) -> Iterator[tuple[str, float]]:
            row = Row(0, 0, tokens, Outputs.POOLED)
            (usual,) = self._send([row])
            (largest,) = self._send([replace(row, in_largest_graph=True)])
            yield "a prompt", _difference(largest, usual)

        self._compare_sizes(length, differences)

    def _rewind(self, tokens: list[int], position: int, slot: int = 0) -> None:
        """Lets a slot go on from an earlier position. A recurrent state may have to start over."""
        if self._capabilities.is_recurrent and position:
            self._send([self._row(slot, tokens, 0, position)])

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
                rows.append(self._row(slot, tokens, 0 if remaining == _DECODES else end - 1, end))
                rows[-1].sampling = sampling if self._capabilities.max_top_k else GREEDY
            for slot, result in zip(by_slot, self._send(rows), strict=True):
                results[slot].append(result)
        return {slot: each[1:] for slot, each in results.items()}

    def _send(self, rows: list[Row]) -> list[Result]:
        """Runs the rows, and checks that logits are finite and that tokens agree with them."""
        results = [self._copy_of(each) for each in self._device.submit(rows)()]
        for row, result in zip(rows, results, strict=True):
            logits = result.logits
            # Where there are logits to compare with, a token that is marked is the sampler's fault.
            is_marked = not (result.is_finite or self._capabilities.returns_logits)
            if is_marked or (logits is not None and not np.isfinite(logits).all()):
                remedy = "; float16 may overflow, so try --dtype bfloat16"
                raise _WrongLogitsError(
                    "its outputs are not finite" + remedy * (self._spec.dtype == "float16")
                )
            for token in result.tokens:
                if not 0 <= token < self._vocabulary:
                    self.report.sampler_fault = f"it gave {token}, which is no token of this model"
                elif (
                    logits is not None and _gap(logits[0], token, row.library_sampling.top_k) > _TIE
                ):
                    self.report.sampler_fault = (
                        f"it gave token {token} where its logits favour {int(logits[0].argmax())}"
                    )
        return results

    def _compare(self, what: str, ours: list[Result], theirs: list[Result]) -> None:
        """Records how far two lists of results differ, and raises if that exceeds the tolerance.

        It takes the median over the positions, because rounding can send a single position to
        another expert in a mixture-of-experts model.
        """
        pairs = zip(ours, theirs, strict=True)
        self._judge(what, float(np.median([_difference(*pair) for pair in pairs])))

    def _judge(self, what: str, difference: float) -> None:
        self.report.differences[what] = difference
        if not difference <= self.report.tolerance:
            raise _WrongLogitsError(
                f"{what} disagree by {difference:.2g}, where {self.report.tolerance:g} is allowed"
            )

    def _row(
        self, slot: int, tokens: list[int], start: int, end: int, outputs: Outputs | None = None
    ) -> Row:
        row = Row(slot, start, tokens[start:end], outputs or self._outputs)
        if self._spec.paging:
            # Slot 0 takes the highest-numbered blocks, and the other slot takes the lowest.
            order = range(self._spec.num_blocks)[:: 1 if slot else -1]
            groups, count = len(self._spec.cache_groups), -(-end // self._spec.block_size)
            # If there are too few, a short window's first blocks are used again.
            row.blocks, *row.other_blocks = (
                list(islice(cycle(order[group::groups]), count)) for group in range(groups)
            )
        return row

    def _blocks_for(self, length: int) -> int:
        return -(-length // self._spec.block_size) * len(self._spec.cache_groups)

    def _tokens(self, count: int) -> list[int]:
        common_ids = range(min(3, self._vocabulary - 1), min(_COMMON_TOKENS, self._vocabulary))
        tokens = self._random.choices(common_ids, k=count)
        if isinstance(self._start_token, int) and 0 <= self._start_token < self._vocabulary:
            tokens[0] = self._start_token
        return tokens

    @staticmethod
    def _copy_of(result: Result) -> Result:
        """Returns a copy that outlives the device's next call.

        An embedding is put in the copy's ``logits``, so that it is compared in the same way.
        """
        values = result.logits if result.pooled is None else result.pooled
        copied = None if values is None else values.copy()
        return Result(result.tokens, copied, is_finite=result.is_finite)


def _difference(one: Result, other: Result) -> float:
    """Returns how far two results' logits differ, relative to their standard deviation.

    Results without logits differ by 0 if their tokens are the same, and otherwise by 1.
    """
    if one.logits is None or other.logits is None:
        return float(one.tokens != other.tokens)
    if other.logits.size < _FEW_LABELS:  # So few values have no spread to speak of.
        return float(abs(one.logits - other.logits).max() / max(abs(other.logits).max(), 1))
    return float((one.logits - other.logits).std() / max(other.logits.std(), 1e-30))


def _gap(logits: Logits, token: int, top_k: int) -> float:
    """How far the token's logit lies below the ``top_k`` largest, in standard deviations."""
    floor = np.partition(logits, -top_k)[-top_k]
    return float((floor - logits[token]) / max(logits.std(), 1e-30))
