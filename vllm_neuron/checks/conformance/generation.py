"""The conformance cases for a device that generates text."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import replace

from vllm_neuron.checks.conformance import exact
from vllm_neuron.checks.conformance.checker import Checker, edge_lengths
from vllm_neuron.device.interface import LAST_SAMPLED, Mode, Outputs, Row
from vllm_neuron.sampling.types import LibrarySampling


def prompt_lengths(checker: Checker) -> None:
    """Prefills prompts of one token, of two, around each bucket's size and at the limit.

    Two decodes follow each prompt, as far as the limit allows.
    """
    limit = checker.spec.max_len
    for index, length in enumerate(edge_lengths(checker.spec)):
        slot = index % checker.spec.slots
        checker.run(checker.row(slot, length, start=0))
        for _ in range(min(2, limit - length)):
            checker.run(checker.row(slot, 1))


def staggered_batches(checker: Checker) -> None:
    """Mixes new prompts with decodes, shuffles the rows, leaves live slots out and reuses slots."""
    rng, live = random.Random(1), set()
    longest = max(min(checker.spec.max_len - 16, 40), 1)
    for _ in range(16):
        rows = []
        for slot in rng.sample(range(checker.spec.slots), checker.spec.slots):
            if rng.random() < (0.1 if slot in live else 0.4):
                rows.append(checker.row(slot, rng.choice([1, rng.randint(1, longest)]), 0))
                live.add(slot)
            elif slot in live and rng.random() < 0.7:
                rows.append(checker.row(slot, 1))
        if rows:
            checker.run(*rows)


def greedy_beside_sampled(checker: Checker) -> None:
    """Each row's token must be within its own top-k, in a full batch in reverse slot order."""
    limit = checker.device.capabilities.max_top_k
    for start in 0, None, None, None:
        slots = reversed(range(checker.spec.slots))
        rows = [checker.row(slot, 1 if start is None else 3 + slot % 8, start) for slot in slots]
        for row in rows:
            if row.slot % 2 and limit:
                row.sampling = LibrarySampling(min(1 + row.slot, limit), 1.0, 1.0 + row.slot % 5)
        checker.run(*rows)


def every_position(checker: Checker) -> None:
    """Asks for a prompt's logits in two pieces, which must not disturb a longer sequence."""
    if not checker.device.capabilities.returns_logits:
        return
    last, limit = checker.spec.slots - 1, checker.spec.max_len
    checker.run(checker.row(0, min(limit - 2, 140), start=0))
    checker.run(checker.row(last, min(limit // 2, 37), start=0, outputs=Outputs.ALL_LOGITS))
    checker.run(checker.chunk(last, 5, Outputs.ALL_LOGITS))
    checker.run(*(checker.row(slot, 1) for slot in sorted({0, last})))


def drafts_and_rejections(checker: Checker) -> None:
    """Verifies drafts of several lengths in one call, and undoes some with a lower start.

    The last call verifies tokens that end exactly at the length limit.
    """
    width, capabilities = checker.spec.lookahead + 1, checker.device.capabilities
    if width == 1 or not (capabilities.verifies_drafts and capabilities.returns_logits):
        return
    slots = range(min(checker.spec.slots, 3))
    checker.run(*(checker.row(slot, 4 + slot, start=0) for slot in slots))
    for turn in range(width + 2):
        rows = []
        for slot in slots:
            outputs = (
                Outputs.ALL_TOKENS
                if (slot + turn) % 2 and capabilities.max_top_k
                else Outputs.ALL_LOGITS
            )
            # The slots take turns with each count of rejections that their last Row allows.
            start = len(checker.held[slot]) - (turn + slot) % max(width - slot, 1) * (turn > 1)
            rows.append(checker.row(slot, max(width - slot, 1), start, outputs))
        checker.run(*rows[turn == 1 :] or rows)
    checker.run(checker.row(0, checker.spec.max_len - 2, start=0))
    checker.run(checker.row(0, 2, outputs=Outputs.ALL_LOGITS))


def fed_back_tokens(checker: Checker) -> None:
    """A decode that is launched before the previous one's tokens are read must use those tokens."""
    if not checker.device.capabilities.feeds_back_tokens:
        return
    slots = list(range(checker.spec.slots))
    checker.run(*(checker.row(slot, 2 + slot % 8, start=0) for slot in slots))
    rows = [checker.row(slot, 1) for slot in slots]
    is_mixed = checker.device.capabilities.keeps_last_tokens
    pending = checker.device.submit(rows)
    for turn in range(3):
        following = [
            replace(row, start=row.end, tokens=[LAST_SAMPLED])
            for row in rows[turn == 1 and len(rows) > 1 :]
        ]
        if is_mixed and turn < 2:  # A new prompt joins in, and the next step feeds its token back.
            following[-1] = checker.row(following[-1].slot, 3, start=0)
        launched = checker.device.submit(following)
        results = zip(rows, checker.check(rows, pending()), strict=True)
        sampled = {row.slot: result.tokens for row, result in results}
        for row in following:
            row.tokens = sampled[row.slot] if row.start else row.tokens
        rows, pending = following, launched
    checker.check(rows, pending())


def chunks_and_prefix_hits(checker: Checker) -> None:
    """Runs chunks that do not align with blocks, a last chunk of one token, and prefix hits.

    With several slots, a hit reads blocks that another row writes in the same step.
    """
    paging, limit = checker.spec.paging, checker.spec.max_len
    if not paging or limit < paging.block_size + 8:
        return
    checker.run(checker.row(0, 3, start=0, outputs=Outputs.NOTHING))
    checker.run(checker.chunk(0, limit - 8))
    checker.run(checker.chunk(0, 1))
    checker.run(checker.row(0, 1))
    if checker.device.capabilities.is_recurrent:
        return
    other = checker.spec.slots - 1
    for shared in {1, (limit - 8) // paging.block_size}:
        for fresh in 1, 5:
            first = checker.row(0, shared * paging.block_size + 2, start=0)
            if not other:  # With a single slot, the hit has to wait until its source has finished.
                checker.run(first)
            checker.share(first, shared, other)
            hit = checker.chunk(other, fresh)
            checker.run(*([first, hit] if other else [hit]))
            checker.run(checker.row(other, 1))


def snapshots_and_wrong_guesses(checker: Checker) -> None:
    """Resumes from snapshots that prefills and decodes took, and takes a decode back.

    With several slots, a Row restores a snapshot that another saves in the same step.
    """
    block, count, other = checker.spec.block_size, checker.spec.snapshots, checker.spec.slots - 1
    length = min(checker.spec.max_len - 8, 150)
    if count < 2 or length < block + 4:
        return

    def resumed(position: int, snapshot: int, slot: int) -> Row:
        row = checker.row(slot, 3, start=position)
        row.prefix, row.restores = checker.held[slot][:position], snapshot
        return row

    first = checker.row(0, length, start=0)
    first.saves = [(block, count - 1), (length - 3, 0)]
    if other:
        checker.share(first, 1, other)
    checker.run(first, *([resumed(block, count - 1, other)] if other else []))
    checker.run(resumed(length - 3, 0, 0))
    checker.run(checker.row(0, 1))
    decodes = [checker.row(slot, 1) for slot in sorted({0, other}, reverse=True)]
    decodes[-1].saves = [(length + 1, 0)]
    checker.run(*decodes)
    checker.run(checker.row(0, 1, start=length + 1))
    checker.run(checker.row(0, 1))
    checker.run(resumed(length + 1, 0, 0))


def fused_runs(checker: Checker) -> None:
    """The fused graph must return the greedy tokens, beside plain rows and up to the limit."""
    if not checker.device.capabilities.has_fused_speculation:
        return
    limit, slots = checker.spec.max_len, range(min(checker.spec.slots, 3))
    rows = [checker.row(slot, (1, 6, limit - 3)[slot], 0) for slot in slots]
    for row in rows[::2]:
        row.outputs, row.mode = Outputs.TOKEN, Mode.DRAFT_AND_VERIFY
    for turn in range(6):
        active = rows[turn == 2 and len(rows) > 1 :]
        for row, result in zip(active, checker.run(*active), strict=True):
            rows.remove(row)
            if len(checker.held[row.slot]) < limit:
                following = replace(checker.row(row.slot, 1, outputs=row.outputs), mode=row.mode)
                following.tokens = result.tokens[-1:] or following.tokens
                rows.append(following)


CASES: list[Callable[[Checker], None]] = [
    prompt_lengths,
    staggered_batches,
    greedy_beside_sampled,
    exact.exact_draws,
    exact.masked_draws,
    exact.exact_drafts,
    every_position,
    drafts_and_rejections,
    fed_back_tokens,
    chunks_and_prefix_hits,
    snapshots_and_wrong_guesses,
    fused_runs,
]
