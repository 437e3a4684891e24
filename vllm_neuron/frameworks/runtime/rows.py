"""Splits Rows into the chunks that fit a graph, and turns the graphs' outputs into Results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from vllm_neuron.device.interface import Mode, Outputs, Result, Row
from vllm_neuron.frameworks.runtime import exact_sampler
from vllm_neuron.frameworks.runtime.call_queue import CallQueue
from vllm_neuron.sampling.types import Logits

Ints = NDArray[np.int32]
T = TypeVar("T")


class Output(Protocol):
    """The outputs of one call of a graph. Each is copied from the device only when it is read."""

    def wait(self) -> object:
        """Waits for the call to finish."""

    def summaries(self, index: int) -> list[list[float]] | None:
        """Returns the exact sampler's summary of each position, or None if there is no such."""

    def tokens(self, index: int) -> list[int]:
        """Returns a token for each position of batch row ``index``.

        For the fused graph, these are the tokens that it accepted.
        """

    def logits(self, index: int) -> Logits:
        """Returns the logits of batch row ``index``, as [positions, vocabulary]."""

    def is_finite(self, index: int, position: int, token: int) -> bool:
        """Whether ``token`` is in the vocabulary and its logit at ``position`` is finite."""


def take(output: Output, index: int, row: Row) -> Result:
    """Returns the Result for ``row``, from a call that ran all of it as batch row ``index``."""
    last = len(row.tokens)
    first = 0 if row.outputs.every_position else last - 1
    result = Result()
    output.wait()  # Otherwise a failure of this call would be blamed on the next one's requests.
    if row.mode is Mode.DRAFT_AND_VERIFY:
        result.tokens = output.tokens(index)
    elif row.outputs.tokens:
        result.tokens = output.tokens(index)[first:last]
    end = first + len(result.tokens)
    summaries = output.summaries(index) if result.tokens else None
    if summaries:
        exact_sampler.complete(result, row, summaries[first:end])
    if row.outputs.logits or result.undecided_from is not None:
        result.logits = output.logits(index)[first : max(last, end)]
    if not summaries:
        for position, token in enumerate(result.tokens, first):
            result.is_finite &= output.is_finite(index, position, token)
    return result


def take_last(output: Output, row: Row) -> Result:
    """Returns the Result for ``row`` from a prefill, which returns only its last position."""
    return take(output, 0, replace(row, tokens=row.tokens[-1:]))


def join(parts: list[Result]) -> Result:
    """Joins the Results of a Row that ran in several chunks."""
    if len(parts) == 1:
        return parts[0]
    if hidden := [part.hidden for part in parts if part.hidden is not None]:
        return Result(hidden=np.concatenate(hidden))
    logits = [part.logits for part in parts if part.logits is not None]
    tokens = [token for part in parts for token in part.tokens]
    tapped = [np.concatenate(each) for each in zip(*(part.tapped for part in parts), strict=True)]
    joined = np.concatenate(logits) if logits else None
    is_finite = all(each.is_finite for each in parts)
    # Only a Row's last chunk uses the exact sampler's settings.
    return replace(parts[-1], tokens=tokens, logits=joined, tapped=tapped, is_finite=is_finite)


class StepCalls:
    """The calls that a step's Rows run in, and the Results that they will give."""

    def __init__(self, queue: CallQueue) -> None:
        self._queue = queue
        self._calls: list[tuple[Sequence[Row], Callable[[], list[Result]]]] = []

    def start(
        self, rows: Sequence[Row], launch: Callable[[], T], read: Callable[[T, Row], Result]
    ) -> None:
        """Launches one call for ``rows``. ``read`` takes one Row's Result from its outputs."""
        results = self._queue.start(launch, lambda output: [read(output, row) for row in rows])
        self._calls.append((rows, results))

    def results(self, rows: list[Row]) -> list[Result]:
        by_slot: dict[int, list[Result]] = {row.slot: [] for row in rows}
        for chunks, results in self._calls:
            for chunk, result in zip(chunks, results(), strict=True):
                by_slot[chunk.slot].append(result)
        return [join(by_slot[row.slot]) for row in rows]


def split(row: Row, count: int) -> tuple[Row, Row | None]:
    """Splits a Row into one for its first ``count`` tokens and one for the rest, if any."""
    if len(row.tokens) <= count:
        return row, None
    outputs = row.outputs if row.outputs.every_position else Outputs.NOTHING
    first, rest = row.embedded.split(count) if row.embedded else (None, None)
    head = replace(row, tokens=row.tokens[:count], outputs=outputs, mode=Mode.PLAIN, embedded=first)
    tail = replace(row, start=head.end, tokens=row.tokens[count:], prefix=(), embedded=rest)
    head.saves = [each for each in row.saves if each[0] <= head.end]
    tail.saves, tail.restores = [each for each in row.saves if each[0] > head.end], None
    if row.hidden is not None:
        head.hidden, tail.hidden = row.hidden[:count], row.hidden[count:]
    return head, tail
