"""Pads rows to buckets and runs them on static graphs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

from torch import Tensor

from vllm_neuron.device.interface import Capabilities, GraphCounts, Pending, Result, Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.fixed_batch import join, split
from vllm_neuron.frameworks.static.layout import Graph, Layout
from vllm_neuron.frameworks.static.lora import AdapterTable
from vllm_neuron.frameworks.static.signature import DecoderOutputs
from vllm_neuron.model.architecture import Shape
from vllm_neuron.sampling.candidates import TopCandidates
from vllm_neuron.sampling.types import ExactSampling, Logits


class Runtime(Protocol):
    """Runs a Decoder or an Embedder, either eagerly or as compiled graphs."""

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Runs one call and returns its outputs, which may still be on the device."""

    def write(self, name: str, row: int, by_rank: Sequence[Tensor]) -> None:
        """Replaces one row of the parameter ``name``, with a value for each rank."""

    def clear_cache(self) -> None: ...

    def close(self) -> None: ...


class _Output:
    """The outputs of one call of a graph. Each is copied from the device only when it is read."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._outputs = DecoderOutputs.of(tensors)

    @cached_property
    def _logits(self) -> Logits:
        return self._outputs.logits.cpu().numpy()

    @cached_property
    def _candidates(self) -> Logits:
        assert self._outputs.candidates is not None
        return self._outputs.candidates.cpu().numpy()

    def take(self, index: int, row: Row, picks: int) -> Result:
        """Returns the Result for ``row``, which ran as batch row ``index``.

        ``picks`` is the number of positions in each row that the graph returned logits for.
        """
        last = min(len(row.tokens), picks)
        wanted = slice(0 if _scores(row) else last - 1, last)
        result = Result()
        if isinstance(row.sampling, ExactSampling):
            if sampled := TopCandidates(self._candidates[index, last - 1]).sample(row.sampling):
                return Result([sampled.token], logprobs=sampled.logprobs)
            return Result(logits=self._logits[index, wanted])
        if row.outputs.tokens:
            if self._outputs.candidates is not None:
                candidates = [TopCandidates(each) for each in self._candidates[index, wanted]]
                result.tokens = [each.greedy for each in candidates]
                result.is_finite = all(each.is_finite for each in candidates)
            else:
                logits = self._logits[index, wanted]
                # NumPy's argmax picks a NaN if there is one, so the check below finds it.
                result.tokens = logits.argmax(-1).tolist()
                result.is_finite = all(
                    map(math.isfinite, logits[range(len(logits)), result.tokens])
                )
        if row.outputs.logits:
            result.logits = self._logits[index, wanted]
        result.tapped = [
            each.cpu().numpy()[index, : len(row.tokens)] for each in self._outputs.taps
        ]
        return result


class StaticDevice:
    """The Device for a model that generates text, with either a slot cache or a paged cache."""

    def __init__(self, runtime: Runtime, spec: Spec, adapters: AdapterTable | None) -> None:
        self.runtime = runtime
        self.graph_counts = GraphCounts()
        self._layout = layout = Layout(spec)
        self._adapters = adapters
        cache_bytes = Shape.of(spec.model).cache_bytes(
            spec.dtype, spec.tp, (layout.scratch + 1) * layout.block
        )
        self.capabilities = Capabilities(
            cache_bytes=cache_bytes, max_top_k=1, has_exact_sampler=not spec.cpu
        )

    def submit(self, rows: list[Row]) -> Pending:
        layout, results = self._layout, {}
        decodes = [
            row for row in rows if not row.is_prefill and len(row.tokens) <= layout.verify_width
        ]
        if decodes:
            taken = self._run(layout.decode(decodes), decodes)
            results = {row.slot: result for row, result in zip(decodes, taken, strict=True)}
        for group in self._groups([row for row in rows if row.slot not in results]):
            results |= zip((row.slot for row in group), self._prefill(group), strict=True)
        return lambda: [results[row.slot] for row in rows]

    def set_adapter(self, index: int, path: str | None) -> None:
        if self._adapters is None:
            raise UnsupportedError("LoRA is not enabled. Start with --enable-lora.")
        for name, by_rank in self._adapters.rows(path):
            self.runtime.write(name, index + 1, by_rank)

    def clear_cache(self) -> None:
        self.runtime.clear_cache()

    def close(self) -> None:
        self.runtime.close()

    def _groups(self, rows: list[Row]) -> list[list[Row]]:
        """Groups neighbouring prefills that can share a call.

        The order is kept, since a Row may attend to blocks that an earlier Row writes.
        """
        groups: list[list[Row]] = []
        for row in rows:
            is_alike = groups and _scores(groups[-1][0]) == _scores(row)
            if is_alike and self._layout.shares_a_prefill([*groups[-1], row]):
                groups[-1].append(row)
            else:
                groups.append([row])
        return groups

    def _prefill(self, rows: list[Row]) -> list[Result]:
        layout, scores, parts = self._layout, _scores(rows[0]), []
        if len(rows) > 1:
            count, end = max(len(row.tokens) for row in rows), max(row.end for row in rows)
            return self._run(layout.prefill(count, end, scores)._replace(batch=len(rows)), rows)
        rest: Row | None = rows[0]
        while rest:
            head, rest = split(rest, (layout.scoring_widths if scores else layout.widths)[-1])
            parts += self._run(layout.prefill(len(head.tokens), head.end, scores), [head])
        return [join(parts)]

    def _run(self, graph: Graph, rows: list[Row]) -> list[Result]:
        bucket = graph.width if graph.kind in ("prefill", "score") else graph.span
        real = sum(len(row.tokens) for row in rows)
        self.graph_counts.count(graph.kind, bucket, real, graph.batch * graph.width)
        output = _Output(self.runtime.run(self._layout.inputs(graph, rows)))
        return [output.take(index, row, graph.picks) for index, row in enumerate(rows)]


def _scores(row: Row) -> bool:
    """Whether the Row asks for every position's outputs, and not only the last one's."""
    return row.outputs.every_position
