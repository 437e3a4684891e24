"""Turns the outputs of a static graph into Results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

from torch import Tensor

from vllm_neuron.device.interface import Result, Row
from vllm_neuron.frameworks.runtime import exact_sampler
from vllm_neuron.frameworks.static.graph.draft_head import NO_DRAFT
from vllm_neuron.frameworks.static.graph.signature import DecoderOutputs
from vllm_neuron.sampling.graph_format import TOKEN, Sizes
from vllm_neuron.sampling.types import Logits


class Output:
    """The outputs of one call of a graph. Each is copied from the device only when it is read."""

    def __init__(self, tensors: Sequence[Sequence[Tensor]], sizes: Sizes | None) -> None:
        """``sizes`` are those of the graph's exact sampler, if it has one."""
        self._outputs = DecoderOutputs.of(tensors, has_summary=bool(sizes))
        self._sizes, self._positions = sizes, self._outputs.logits[0].shape[1]

    @cached_property
    def _summaries(self) -> list[list[list[float]]]:
        """By row and position. Lists are quicker than an array to take apart."""
        summary = self._outputs.summary
        return [] if summary is None else summary.cpu().numpy().tolist()

    def take(self, index: int, row: Row) -> Result:
        """Returns the Result for ``row``, which ran as batch row ``index``."""
        summaries = self._summaries  # This waits for the call, whatever the Row asks for.
        outputs, last, result = row.outputs, min(len(row.tokens), self._positions), Result()
        wanted = slice(0 if outputs.every_position else last - 1, last)
        if outputs.tokens:
            if not summaries or last > len(summaries[index]):
                _take_greedy(result, self._logits(index)[wanted])
            else:
                own = summaries[index][wanted]
                result.tokens = [int(each[TOKEN]) for each in own]
                exact_sampler.complete(result, row, own)
        if outputs.logits or result.undecided_from is not None:
            result.logits = self._logits(index)[wanted]
        for each in self._outputs.taps:
            result.tapped.append(each.cpu().numpy()[index, : len(row.tokens)])
        return result

    def _logits(self, index: int) -> Logits:
        by_rank = self._outputs.logits
        vocabulary = self._sizes.vocabulary if self._sizes else by_rank[0].shape[-1]
        return exact_sampler.logits_of(by_rank, index, vocabulary)


class HiddenOutput:
    """The output of one call of a pipeline's stage before the last."""

    def __init__(self, tensors: Sequence[Sequence[Tensor]]) -> None:
        self._on_device = tensors[0][0]  # Every core has the same values.

    @cached_property
    def _hidden(self) -> Logits:
        return self._on_device.cpu().float().numpy()

    def take(self, index: int, row: Row) -> Result:
        return Result(hidden=self._hidden[index, : len(row.tokens)])


class DraftOutput:
    """The output of one call of a graph that drafts."""

    def __init__(self, tensors: Sequence[Sequence[Tensor]]) -> None:
        self._on_device = tensors[0][0]  # Every core has the same values.

    @cached_property
    def _drafts(self) -> Logits:
        return self._on_device.cpu().numpy()

    def take(self, index: int, row: Row) -> Result:
        """The drafts end before the first that is no token, which a NaN is not either."""
        tokens = takewhile(lambda each: each > NO_DRAFT, self._drafts[index].tolist())
        return Result(list(map(int, tokens)))


def _take_greedy(result: Result, logits: Logits) -> None:
    result.tokens = logits.argmax(-1).tolist()
    # NumPy's argmax picks a NaN if there is one, so this check finds it.
    result.is_finite = all(map(math.isfinite, logits[range(len(logits)), result.tokens]))
