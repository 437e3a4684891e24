"""Prompt logprobs: the pieces of one step's prompts, several in a call where they are short."""

from __future__ import annotations

from vllm_neuron.core.logprobs import report
from vllm_neuron.core.sequence import Sequence
from vllm_neuron.device.interface import Device, Pending, Result, Row

# Prompt positions scored at once. It bounds the logits in memory.
PIECE = 256


class Scoring:
    """Flush it before another row goes to the device, since that may read what these write."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._waiting: list[tuple[Sequence, Row]] = []
        self._last: dict[tuple[int, int], Result] = {}  # Of each piece, by its slot and end.

    def add(self, sequence: Sequence, row: Row) -> None:
        """Only a prompt's last piece may be short, so that no slot is in a call twice."""
        if len(row.tokens) + sum(len(each.tokens) for _, each in self._waiting) > PIECE:
            self.flush()
        self._waiting.append((sequence, row))

    def submit(self, rows: list[Row]) -> Pending:
        """Flush, and start the step's own rows. One that ends as a piece does needs no call."""
        self.flush()
        known = [self._last.get((row.slot, row.end)) for row in rows]
        others = [row for row, result in zip(rows, known, strict=True) if result is None]
        pending = self._device.submit(others) if others else list
        if len(others) == len(rows):
            return pending

        def collect() -> list[Result]:
            results = iter(pending())
            return [result or next(results) for result in known]

        return collect

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        results = self._device.submit([row for _, row in waiting])() if waiting else []
        for (sequence, row), result in zip(waiting, results, strict=True):
            assert result.logits is not None
            count, mode = sequence.options.prompt_logprobs or 0, sequence.options.logprobs_mode
            for logits, token in zip(result.logits, sequence.tokens[row.start + 1 :], strict=False):
                sequence.prompt_logprobs.append(report(logits, token, count, mode))
            tapped = [each[-1:].copy() for each in result.tapped]
            self._last[row.slot, row.end] = Result(logits=result.logits[-1:].copy(), tapped=tapped)
