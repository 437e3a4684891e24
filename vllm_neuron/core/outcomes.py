"""Turns a device's results into tokens and logprobs."""

from __future__ import annotations

import logging
import os
from concurrent.futures import ThreadPoolExecutor

from vllm_neuron.core.sequence import Outcome, Work
from vllm_neuron.device.interface import Result, Want

logger = logging.getLogger(__name__)

Job = tuple[Work, Want, Result, Outcome]

# Less work than this for a thread is slower than no thread: NumPy calls are short, and the
# interpreter's lock changes hands between them.
_LOGITS_PER_THREAD = 1 << 20
_MAX_THREADS = 4


class Decider:
    """Decides each row's tokens, on several threads when many rows are sampled on the host."""

    def __init__(self) -> None:
        self._threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        self._pool = ThreadPoolExecutor(_MAX_THREADS, thread_name_prefix="neuron-sampler")

    def decide(self, jobs: list[Job]) -> None:
        """Fill in each job's Outcome, and extend its sequence."""
        shared, size = [], 0
        for job in jobs:
            options, logits = job[0].sequence.options, job[2].logits
            # A user's logits processor was not written for threads.
            if logits is None or options.processors or options.late_processors:
                _decide(*job)
            else:
                shared.append(job)
                size += logits.size
        threads = max(min(self._threads, size // _LOGITS_PER_THREAD), 1)
        others = [self._pool.submit(_decide_all, shared[i::threads]) for i in range(1, threads)]
        _decide_all(shared[::threads])
        for other in others:
            other.result()

    def close(self) -> None:
        self._pool.shutdown()


def _decide_all(jobs: list[Job]) -> None:
    for job in jobs:
        _decide(*job)


def _decide(work: Work, want: Want, result: Result, outcome: Outcome) -> None:
    sequence = work.sequence
    if sequence.is_scoring:
        outcome.prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, []
    if want is Want.TOKEN:
        outcome.tokens = result.tokens
        sequence.tokens += result.tokens
        return
    try:
        _accept(work, want, result, outcome)
    except Exception as error:  # A user's logits processor may raise anything.
        logger.warning("A request failed while sampling: %r", error)
        outcome.tokens, outcome.logprobs, outcome.prompt_logprobs = [], [], None
        outcome.error, sequence.ended = error, True


def _accept(work: Work, want: Want, result: Result, outcome: Outcome) -> None:
    """Decide position by position, for as long as the decision is what the device assumed.

    Each token is sampled as it would be without drafts, so drafts change speed alone.
    """
    sequence, options = work.sequence, work.sequence.options
    assumed = result.tokens[:-1][: len(work.drafts)] if want is Want.RUN else work.drafts
    for index in range(len(assumed) + 1):
        if result.logits is None:
            token, logprobs = result.tokens[index], result.logprobs
        elif want is Want.TOKEN_AND_LOGITS:
            token = result.tokens[0]
            logprobs = sequence.sampler.report(result.logits[0], token)
        else:
            grammar = None if work.grammar is None else work.grammar[index]
            token, logprobs = sequence.sampler.sample(
                sequence.tokens, result.logits[index], grammar
            )
        sequence.tokens.append(token)
        outcome.tokens.append(token)
        if logprobs:
            outcome.logprobs.append(logprobs)
        if assumed[index : index + 1] != [token] or token in options.ending_tokens:
            return
