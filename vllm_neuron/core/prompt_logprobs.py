"""Computes prompt logprobs, which the code also calls scoring.

A prompt is scored in chunks, and short chunks of several prompts share one call of the device.
"""

from __future__ import annotations

from vllm_neuron.core.logprobs import report
from vllm_neuron.core.sequence import Sequence
from vllm_neuron.device.interface import Device, Pending, Result, Row

# The most prompt positions that one call scores. This limits the memory that the logits take.
SCORING_CHUNK = 256


class Scoring:
    """Scores the prompts of one step.

    The chunks go to the device before the step's own rows, which may read what the chunks write to
    the cache.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._waiting: list[tuple[Sequence, Row]] = []
        # The result for each chunk's last position, by the chunk's slot and end.
        self._last: dict[tuple[int, int], Result] = {}

    def add(self, sequence: Sequence, row: Row) -> None:
        """Queues a chunk, after running the queued ones if it does not fit in their call.

        Only a prompt's last chunk may be short, so that no slot is in a call twice.
        """
        if len(row.tokens) + sum(len(each.tokens) for _, each in self._waiting) > SCORING_CHUNK:
            self._flush()
        self._waiting.append((sequence, row))

    def submit(self, rows: list[Row]) -> Pending:
        """Runs the remaining chunks, and then starts the step's own rows.

        A row that ends where a chunk does reuses that chunk's result, and is not sent.
        """
        self._flush()
        if not self._last:
            return self._start(rows)
        known = [self._last.get((row.slot, row.end)) for row in rows]
        others = [row for row, result in zip(rows, known, strict=True) if result is None]
        pending = self._start(others)

        def collect() -> list[Result]:
            results = iter(pending())
            return [result or next(results) for result in known]

        return collect

    def _start(self, rows: list[Row]) -> Pending:
        return self._device.submit(rows) if rows else list

    def _flush(self) -> None:
        """Runs the queued chunks, and appends their logprobs to their sequences."""
        waiting, self._waiting = self._waiting, []
        results = self._start([row for _, row in waiting])()
        for (sequence, row), result in zip(waiting, results, strict=True):
            assert result.logits is not None
            count, mode = sequence.options.prompt_logprobs or 0, sequence.options.logprobs_mode
            for logits, token in zip(result.logits, sequence.tokens[row.start + 1 :], strict=False):
                sequence.prompt_logprobs.append(report(logits, token, count, mode))
            tapped = [each[-1:].copy() for each in result.tapped]
            self._last[row.slot, row.end] = Result(logits=result.logits[-1:].copy(), tapped=tapped)
