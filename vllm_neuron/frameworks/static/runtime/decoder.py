"""Pads rows to buckets and runs them on static graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from torch import Tensor

from vllm_neuron.device.interface import (
    FIRST_SEEN,
    SAVES_PER_CALL,
    BlockCopies,
    Capabilities,
    Device,
    GraphCounts,
    Mode,
    Outputs,
    Pending,
    Row,
)
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.runtime import exact_sampler, mask_graphs
from vllm_neuron.frameworks.runtime.block_copies import BlockCopier
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket, BucketChoice
from vllm_neuron.frameworks.runtime.call_queue import ASYNC_CALLS, CallQueue
from vllm_neuron.frameworks.runtime.rows import StepCalls, split
from vllm_neuron.frameworks.static import support
from vllm_neuron.frameworks.static.graph.inputs import InputBuilder
from vllm_neuron.frameworks.static.graph.layer_caches import cache_layout
from vllm_neuron.frameworks.static.graph.layers.lora import AdapterTable
from vllm_neuron.frameworks.static.graph.shapes import Graph, GraphShapes
from vllm_neuron.frameworks.static.memory import StaticEstimate
from vllm_neuron.frameworks.static.runtime.outputs import DraftOutput, HiddenOutput, Output
from vllm_neuron.model.architecture import is_recurrent
from vllm_neuron.sampling.types import ExactSampling


class Runtime(Protocol):
    """Runs a decoder, a pooler or a tower, either eagerly or as compiled graphs."""

    @property
    def states(self) -> Sequence[Mapping[str, Tensor]]:
        """Each core's tensors that stay on it between calls, by name."""

    def run(self, *inputs: Mapping[str, Tensor]) -> Sequence[Sequence[Tensor]]:
        """Starts one call, with the same inputs for all cores or with each core's own.

        It returns each output as a tensor on each core.
        """

    def write(self, name: str, row: int, by_rank: Sequence[Tensor]) -> None:
        """Replaces one row of the parameter ``name``, with a value for each rank."""

    def clear_cache(self) -> None: ...

    def clear_blocks(self, blocks: list[int]) -> None:
        """Clears these blocks of a cache that holds only keys and values."""

    def close(self) -> None: ...


class StaticDevice(Device):
    """The Device for a model that generates text, with either a slot cache or a paged cache."""

    def __init__(self, runtime: Runtime, spec: GraphSpec, adapters: AdapterTable | None) -> None:
        self.runtime, self._spec = runtime, spec
        self.graph_counts = GraphCounts()
        self._shapes = shapes = GraphShapes(spec)
        self._inputs = InputBuilder(spec)
        self._adapters = adapters
        # The positions from which each row of the recurrent states can go on.
        self._starts: dict[int, range] = {}
        self._copier = BlockCopier()
        self._block_buffers = list(cache_layout(spec, is_split=not spec.cpu).blocks)
        is_async, self._has_head = support.is_tuned(spec), spec.is_last_stage
        self._queue = CallQueue(ASYNC_CALLS if is_async else 1)
        # In CPU mode nothing is compiled, and the smallest shape is the fastest.
        graphs = [] if spec.cpu else shapes.graphs() + shapes.drafters() + shapes.samplers()
        self._choice = BucketChoice(map(Bucket._make, graphs))
        self._choice.measure(self._padding_call)
        has_states = is_recurrent(spec.model)  # Another stage may have the recurrent layers.
        self.capabilities = Capabilities(
            cache_bytes=StaticEstimate(spec).cache(spec) * spec.tp,
            is_recurrent=has_states,
            can_choose_graphs=self._choice.has_several_sizes,
            # A NaN may have reached any recurrent state, and blocks are of no use without those.
            clears_blocks=bool(spec.paging) and not has_states,
            has_8_bit_weights=bool(spec.quantization),
            has_8_bit_cache=bool(spec.cache_dtype),
            max_top_k=1,
            feeds_back_tokens=is_async,
            keeps_last_tokens=is_async,
            has_draft_head=bool(spec.draft_head),
            has_exact_sampler=is_async,
            applies_masks=is_async,
            prefill_chunk=min(shapes.widths[-1], spec.paging.chunk)
            if spec.paging and not spec.cpu
            else 0,
        )

    def submit(self, rows: list[Row]) -> Pending:
        shapes, inputs, calls = self._shapes, self._inputs, StepCalls(self._queue)
        if rows and rows[0].mode is Mode.PROPOSE_DRAFTS:  # Such Rows are submitted by themselves.
            for graph, together in shapes.drafts(rows):
                self._draft(graph, together, calls)
            return partial(calls.results, rows)
        if not self._has_head:
            rows = [replace(row, outputs=Outputs.NOTHING) for row in rows]
        if inputs.sizes:
            exact_sampler.restart_counts(rows, self.runtime.states, inputs.sizes, self._queue.wait)
        if rows and rows[0].mode is Mode.SAMPLE:  # So do these.
            self._sample(rows, calls)
            return partial(calls.results, rows)
        for graph in shapes.crosses:
            for row in (each for each in rows if each.start == 0):
                self._store_cross_attention(graph, row)
        if decodes := list(filter(self._is_decode, rows)):
            for graph, together in shapes.decodes(decodes):
                self._run(graph, together, calls)
        for group in self._groups([row for row in rows if not self._is_decode(row)]):
            self._prefill(group, calls)
        return partial(calls.results, rows)

    def set_adapter(self, index: int, path: str | None) -> None:
        if self._adapters is None:
            raise UnsupportedError("LoRA is not enabled. Start with --enable-lora.")
        self._queue.wait()
        for name, by_rank in self._adapters.rows(path):
            self.runtime.write(name, index + 1, by_rank)

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        self._queue.abandon()
        self._starts.clear()
        if blocks is None:
            self.runtime.clear_cache()
        else:  # Every Row reads the scratch block, and every Row's padding writes to it.
            self.runtime.clear_blocks([*blocks, self._inputs.scratch])

    def copy_blocks(self, copies: BlockCopies) -> None:
        self._queue.wait()
        names = [f"cache.{name}" for name in self._block_buffers]
        self._copier.copy([core[name] for core in self.runtime.states for name in names], copies)

    def close(self) -> None:
        self._queue.abandon()
        self.runtime.close()

    def _is_decode(self, row: Row) -> bool:
        """The sampler takes every token of a decode but the first for a draft."""
        is_sampled_last = isinstance(row.sampling, ExactSampling) and not _scores(row)
        return not row.is_prefill and len(row.tokens) <= (
            1 if is_sampled_last else self._shapes.verify_width
        )

    def _groups(self, rows: list[Row]) -> list[list[Row]]:
        """Groups neighbouring prefills that can share a call.

        The order is kept, since a Row may attend to blocks that an earlier Row writes.
        """
        groups: list[list[Row]] = []
        for row in rows:
            if (
                groups
                and _can_join(groups[-1], row)
                and self._shapes.shared_prefill([*groups[-1], row], _scores(row))
            ):
                groups[-1].append(row)
            else:
                groups.append([row])
        return groups

    def _prefill(self, rows: list[Row], calls: StepCalls) -> None:
        shapes, scores = self._shapes, _scores(rows[0])
        if len(rows) > 1 and (graph := shapes.shared_prefill(rows, scores)):
            self._run(graph, rows, calls)
            return
        rest: Row | None = rows[0]
        while rest:
            count = (shapes.scoring_widths if scores else shapes.widths)[-1]
            mm_positions = rest.embedded and rest.embedded.mm_positions
            # An image may have to stay whole.
            if mm_positions is not None and count < len(mm_positions):
                count = int(mm_positions[count, FIRST_SEEN]) - rest.start
            head, rest = split(rest, count)
            self._run(shapes.prefill(len(head.tokens), head.end, scores), [head], calls)

    def _run(self, smallest: Graph, rows: Sequence[Row], calls: StepCalls) -> None:
        context_len = max(row.end for row in rows)
        if smallest.is_decode:
            context_len = self._shapes.context_len(rows, smallest.batch)
        # A list's length is an average over its batch, so a smaller batch may not hold it.
        batch = smallest.batch if smallest.is_decode and self._shapes.is_paged else len(rows)
        sizes = batch, max(len(row.tokens) for row in rows), context_len
        graph = Graph(*self._choice.choose(Bucket(*smallest), *sizes, rows[0].in_largest_graph))
        bucket = graph.width if graph.kind in ("prefill", "score") else graph.context_len
        real = sum(len(row.tokens) for row in rows)
        self.graph_counts.count(graph.kind, bucket, real, graph.batch * graph.width)
        self._advance_states(graph, rows)
        self._start(rows, calls, self._inputs(graph, rows))

    def _advance_states(self, graph: Graph, rows: Sequence[Row]) -> None:
        """Refuses a Row for whose start there is no recurrent state, and notes what it leaves."""
        if not (states := self._inputs.states):
            return
        for row in rows:
            if row.start and row.start not in self._starts.get(states.read_by(row), ()):
                raise RuntimeError(
                    f"Slot {row.slot} has no recurrent state for position {row.start}."
                )
            first = row.start if graph.is_decode else row.end
            self._starts[states.written_by(row)] = range(first, row.end + 1)
            for position, snapshot in row.saves:
                self._starts[states.of_snapshot(snapshot)] = range(position, position + 1)

    def _store_cross_attention(self, graph: Graph, row: Row) -> None:
        """It runs even for a Row without vectors, which must not see those of its slot's last."""
        self.graph_counts.count(graph.kind, graph.width, graph.width, graph.width)
        launch = partial(self.runtime.run, self._inputs.for_cross_attention(row))
        self._queue.start(launch, lambda outputs: outputs[0][0].cpu())

    def _draft(self, smallest: Graph, rows: Sequence[Row], calls: StepCalls) -> None:
        chosen = self._choice.choose(Bucket(*smallest), *smallest[1:], rows[0].in_largest_graph)
        graph = Graph(*chosen)
        real, positions = len(rows) * graph.width, graph.batch * graph.width
        self.graph_counts.count(graph.kind, graph.context_len, real, positions)
        self._start(rows, calls, self._inputs(graph, rows))

    def _sample(self, rows: list[Row], calls: StepCalls) -> None:
        graph = Graph(*mask_graphs.choose(self._spec, rows, self._choice, self.graph_counts))
        self._start(rows, calls, *self._sampler_inputs(graph, rows))

    def _sampler_inputs(self, graph: Graph, rows: Sequence[Row]) -> list[dict[str, Tensor]]:
        width = self.runtime.states[0][exact_sampler.COUNTS].shape[1]
        return self._inputs.for_sampler(graph, rows, width)

    def _start(self, rows: Sequence[Row], calls: StepCalls, *inputs: Mapping[str, Tensor]) -> None:
        launch = partial(self._launch, *inputs)
        indices = {row.slot: index for index, row in enumerate(rows)}
        calls.start(rows, launch, lambda output, row: output.take(indices[row.slot], row))

    def _launch(self, *inputs: Mapping[str, Tensor]) -> Output | HiddenOutput | DraftOutput:
        tensors = self.runtime.run(*inputs)
        if "draft_positions" in inputs[0]:
            return DraftOutput(tensors)
        return Output(tensors, self._inputs.sizes) if self._has_head else HiddenOutput(tensors)

    def _padding_call(self, bucket: Bucket) -> Callable[[], object]:
        graph = Graph(*bucket)
        is_sampler = graph.kind == mask_graphs.KIND
        inputs = self._sampler_inputs(graph, []) if is_sampler else [self._inputs(graph, [])]
        # Taking a result waits for the call.
        return lambda: self._launch(*inputs).take(0, Row(0, 0, [0], Outputs.NOTHING))


def _can_join(group: list[Row], row: Row) -> bool:
    """A call saves only a few snapshots, and none of its Rows can restore one of those."""
    saved = [snapshot for each in group for _, snapshot in each.saves]
    has_room = len(saved) + len(row.saves) <= SAVES_PER_CALL
    return _scores(group[0]) == _scores(row) and has_room and row.restores not in saved


def _scores(row: Row) -> bool:
    """Whether the Row asks for every position's outputs, and not only the last one's."""
    return row.outputs.every_position
