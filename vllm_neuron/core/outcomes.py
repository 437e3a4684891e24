"""Turns a device's results into tokens and logprobs."""

from __future__ import annotations

import logging
import os
from concurrent.futures import ThreadPoolExecutor

from vllm_neuron.core.sequence import Outcome, Work
from vllm_neuron.device.interface import Mode, Result, Row

logger = logging.getLogger(__name__)

Job = tuple[Work, Row, Result, Outcome]

# A thread with fewer logits than this costs more time than it saves, because the NumPy calls are
# short and the GIL changes hands between them.
_LOGITS_PER_THREAD = 1 << 20
_MAX_THREADS = 4


class TokenChooser:
    """Decides each row's tokens, on several threads when many rows are sampled on the host."""

    def __init__(self) -> None:
        self._threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        self._pool = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="neuron-sampler")

    def choose(self, jobs: list[Job]) -> None:
        """Fills in each job's Outcome, and appends the new tokens to its sequence."""
        threadable, size = [], 0
        for job in jobs:
            options, logits = job[0].sequence.options, job[2].logits
            # A user's logits processor may not be thread-safe, so it runs on this thread.
            if logits is None or options.processors or options.late_processors:
                _choose(*job)
            else:
                threadable.append(job)
                size += logits.size
        threads = max(min(self._threads, size // _LOGITS_PER_THREAD), 1)
        others = [self._pool.submit(_choose_all, threadable[i::threads]) for i in range(1, threads)]
        _choose_all(threadable[::threads])
        for future in others:
            future.result()

    def close(self) -> None:
        self._pool.shutdown()


def decided_count(result: Result) -> int:
    """Returns how many positions the device has sampled. The host samples any others."""
    return len(result.tokens) if result.undecided_from is None else result.undecided_from


def _choose_all(jobs: list[Job]) -> None:
    for job in jobs:
        _choose(*job)


def _choose(work: Work, row: Row, result: Result, outcome: Outcome) -> None:
    sequence = work.sequence
    if sequence.is_scoring:
        outcome.prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, []
    if result.logits is None and len(result.tokens) == 1:
        outcome.tokens, outcome.logprobs = result.tokens, result.logprobs
        sequence.tokens += result.tokens
        return
    try:
        _accept(work, row, result, outcome)
    except Exception as error:  # A user's logits processor may raise anything.
        logger.warning("A request failed while sampling: %r", error)
        outcome.tokens, outcome.logprobs, outcome.prompt_logprobs = [], [], None
        outcome.error, sequence.ended = error, True


def _accept(work: Work, row: Row, result: Result, outcome: Outcome) -> None:
    """Chooses tokens position by position, until one differs from its draft or ends the request.

    Each token is sampled as it would be without drafts, so drafts change only the speed.
    """
    sequence, options = work.sequence, work.sequence.options
    # These are the tokens that the device took as input for the positions after the first.
    is_fused = row.mode is Mode.DRAFT_AND_VERIFY
    assumed = result.tokens[:-1][: len(work.drafts)] if is_fused else work.drafts
    for index in range(len(assumed) + 1):
        if index < decided_count(result):
            token, logprobs = result.tokens[index], None
            if result.logprobs:
                logprobs = result.logprobs[index]
            elif result.logits is not None and options.logprobs is not None:
                logprobs = sequence.sampler.report(result.logits[index], token)
        else:
            assert result.logits is not None
            grammar = None if work.grammar is None else work.grammar[index]
            logits = result.logits[index]
            token, logprobs = sequence.sampler.sample(sequence.tokens, logits, grammar)
        sequence.tokens.append(token)
        outcome.tokens.append(token)
        if logprobs:
            outcome.logprobs.append(logprobs)
        if assumed[index : index + 1] != [token] or token in options.ending_tokens:
            return
