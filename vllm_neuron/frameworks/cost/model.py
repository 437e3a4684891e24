"""Estimates the time of a Spec's decodes and prefills, on any of the frameworks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from vllm_neuron import frameworks
from vllm_neuron.device.buckets import round_up
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import GraphSpec, Spec
from vllm_neuron.errors import UnsupportedError, first_line
from vllm_neuron.frameworks.cost.graphs import GraphCounter
from vllm_neuron.frameworks.cost.rates import MEASURED, Rates, Work
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket
from vllm_neuron.frameworks.static.graph.attention.choice import DENSE_ATTENTION
from vllm_neuron.frameworks.static.graph.layer_caches import SLOT_BLOCK, block_size, localities_of
from vllm_neuron.frameworks.static.graph.shapes import Graph, GraphShapes
from vllm_neuron.frameworks.static.graph.sizeless import remembered
from vllm_neuron.frameworks.static.memory import StaticEstimate


class CostModel:
    """The time that the device takes for the target model's text, without adapters.

    It counts a graph when it is first asked for it. UnsupportedError is raised if the model's code
    cannot run without values.
    """

    def __init__(self, spec: Spec) -> None:
        part = replace(spec.target, stage=None, takes_media=False, takes_prompt_embeds=False)
        self._calls = _StaticCalls(part) if spec.framework == STATIC else _LibraryCalls(part)

    def decode(self, lengths: Sequence[int]) -> list[Work]:
        """Returns the calls that add a token to sequences which then have these lengths."""
        return self._calls.decode(lengths)

    def verify(self, lengths: Sequence[int]) -> list[Work]:
        """Like ``decode``, with all the drafts after that token. Only static graphs are counted."""
        assert isinstance(self._calls, _StaticCalls)
        return self._calls.verify(lengths)

    def draft(self, lengths: Sequence[int]) -> list[Work]:
        """Returns the calls in which a draft head continues sequences of these lengths."""
        assert isinstance(self._calls, _StaticCalls)
        return self._calls.draft(lengths)

    def prefill(self, start: int, end: int) -> list[Work]:
        """Returns the calls for a prompt of ``end`` tokens, of which ``start`` are cached."""
        return self._calls.prefill(start, end)

    def decode_ms(self, lengths: Sequence[int], rates: Rates = MEASURED) -> float:
        return sum(map(rates.ms, self.decode(lengths)))

    def prefill_ms(self, start: int, end: int, rates: Rates = MEASURED) -> float:
        return sum(map(rates.ms, self.prefill(start, end)))


class _StaticCalls:
    """Chooses graphs as the StaticDevice does."""

    def __init__(self, part: GraphSpec) -> None:
        self._shapes, self._work = GraphShapes(part), _counting(part)
        self._max_len, longest = part.max_len, self._shapes.widths[-1]
        self._chunk = min(longest, part.paging.chunk) if part.paging else longest

    def decode(self, lengths: Sequence[int]) -> list[Work]:
        return [self._work(graph) for graph, _ in self._shapes.decodes(self._rows(lengths, 1))]

    def verify(self, lengths: Sequence[int]) -> list[Work]:
        rows = self._rows(lengths, self._shapes.verify_width)
        return [self._work(graph) for graph, _ in self._shapes.decodes(rows)]

    def draft(self, lengths: Sequence[int]) -> list[Work]:
        return [self._work(graph) for graph, _ in self._shapes.drafts(self._rows(lengths, 1))]

    def prefill(self, start: int, end: int) -> list[Work]:
        chunks = _chunks(start, end, self._chunk)
        return [self._work(self._shapes.prefill(stop - at, stop, False)) for at, stop in chunks]

    def _rows(self, lengths: Sequence[int], width: int) -> list[Row]:
        starts = (max(min(each - 1, self._max_len - width), 0) for each in lengths)
        return [Row(slot, at, [0] * width, Outputs.TOKEN) for slot, at in enumerate(starts)]


class _LibraryCalls:
    """NxDI's and TNX's own graphs cannot be made without the libraries.

    So this counts our graphs with dense attention in the library's buckets, and then gives them the
    library's bytes of weights and of cache.
    """

    def __init__(self, part: GraphSpec) -> None:
        estimate = frameworks.get(part.framework).memory_estimate(part.model, part)
        self._buckets = sorted(estimate.graphs(part), key=lambda each: each[2:])
        self._per_token, self._is_paged = estimate.per_token, bool(part.paging)
        ours = GraphSpec(STATIC, part.model, part.dtype, part.max_len, part.slots, part.tp)
        ours = ours.after(DENSE_ATTENTION)
        self._count = _counting(ours)
        self._weight_scale = estimate.weights / StaticEstimate(ours).weights

    def decode(self, lengths: Sequence[int]) -> list[Work]:
        bucket = self._smallest("decode", 1, max(lengths))
        return [self._work(bucket, bucket.context_len)]

    def prefill(self, start: int, end: int) -> list[Work]:
        """A slot cache has no prefixes. The context_len of a library's prefill is its prefix."""
        longest = max(each.width for each in self._buckets)
        chunks = _chunks(start, end, longest) if self._is_paged else [(0, end)]
        buckets = (self._smallest("prefill", stop - at, at) for at, stop in chunks)
        return [self._work(each, each.context_len + each.width) for each in buckets]

    def _smallest(self, kind: str, width: int, context_len: int) -> Bucket:
        of_kind = [each for each in self._buckets if each.kind == kind]
        return next((each for each in of_kind if each.holds(1, width, context_len)), of_kind[-1])

    def _work(self, bucket: Bucket, context_len: int) -> Work:
        work = self._count(Graph(*bucket[:3], round_up(context_len, SLOT_BLOCK)))
        cache = bucket.batch * context_len * self._per_token
        gathered = cache if self._is_paged else 0  # A slot cache is read in order.
        return replace(
            work,
            streamed_bytes=work.streamed_bytes * self._weight_scale + cache - gathered,
            gathered_weight_bytes=work.gathered_weight_bytes * self._weight_scale,
            gathered_cache_bytes=gathered,
        )


def _counting(part: GraphSpec) -> Callable[[Graph], Work]:
    counter = functools.cache(lambda: GraphCounter(part))

    def work(graph: Graph) -> Work:
        try:
            key = graph, localities_of(part), block_size(part), part.cache_groups
            return remembered(
                part, (*key, bool(part.snapshots)), lambda: counter().count(graph).work
            )
        except Exception as error:  # The model's own code may raise anything.
            raise UnsupportedError(
                f"The work in {part.model.path} cannot be counted ({first_line(error)})."
            ) from error

    return work


def _chunks(start: int, end: int, size: int) -> list[tuple[int, int]]:
    return [(at, min(at + size, end)) for at in range(start, end, size)]
