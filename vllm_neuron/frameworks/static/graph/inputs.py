"""Turns Rows into the padded inputs of a decoder's graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.device.interface import ROTARY, Row, text_positions
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.runtime import exact_sampler, mask_graphs
from vllm_neuron.frameworks.static import support
from vllm_neuron.frameworks.static.graph import shapes
from vllm_neuron.frameworks.static.graph.attention import choice
from vllm_neuron.frameworks.static.graph.attention.layout import STATE_POSITIONS
from vllm_neuron.frameworks.static.graph.attention.metadata import CachedRow, MetadataBuilder
from vllm_neuron.frameworks.static.graph.layer_caches import cache_layout
from vllm_neuron.frameworks.static.graph.layers import input_embeds
from vllm_neuron.frameworks.static.graph.prepare import prepared_meta_model
from vllm_neuron.frameworks.static.graph.recurrent_states import StateRows
from vllm_neuron.frameworks.static.graph.shapes import Graph
from vllm_neuron.frameworks.static.graph.signature import DecoderInputs, SamplerInputs
from vllm_neuron.towers.registry import served_tower


class InputBuilder:
    def __init__(self, spec: GraphSpec) -> None:
        self._spec, layout = spec, cache_layout(spec)
        self.block_size, self.scratch = layout.block_size, shapes.scratch_block(spec)
        self.states = StateRows(spec) if STATE_POSITIONS in layout.states else None
        self._metadata = MetadataBuilder(layout, self.scratch)
        self._decodes_over_pages = choice.decodes_over_pages(spec)
        self.tower = served_tower(spec)
        self._embeddings = prepared_meta_model(spec).get_input_embeddings().weight
        # The exact sampler's sizes. They are None if the graphs have no such sampler.
        self.sizes = None
        if support.has_exact_sampler(spec):
            self.sizes = exact_sampler.sizes(spec, spec.lookahead + 1)

    def __call__(self, graph: Graph, rows: Sequence[Row]) -> dict[str, Tensor]:
        """Returns the inputs by name. The batch's rows after ``rows`` are padding."""
        # The width of a graph that drafts is the number of its drafts.
        batch, width = graph.batch, 1 if graph.kind == "draft" else graph.width
        padding = batch - len(rows)
        counts = np.array([len(row.tokens) for row in rows] + [0] * padding, np.int32)[:, None]
        starts = np.array([row.start for row in rows] + [0] * padding, np.int32)[:, None]
        offsets = np.arange(width, dtype=np.int32)
        is_real, input_ids = offsets < counts, np.zeros((batch, width), np.int32)
        input_ids[is_real] = [token for row in rows for token in row.tokens]
        positions = (starts + offsets) * is_real
        indices = [0 if row.adapter is None else row.adapter + 1 for row in rows]
        adapters = np.array(indices + [0] * padding, np.int32)
        logits_indices = np.maximum(counts - 1, 0).repeat(graph.logits_per_row, 1)
        cached = [
            CachedRow(row.start, row.end, self._tables(row), row.other_blocks_from) for row in rows
        ]
        has_pages = self._decodes_over_pages and graph.is_decode
        metadata = self._metadata.paged if has_pages else self._metadata.dense
        first = map(torch.from_numpy, (input_ids, positions, adapters, logits_indices))
        if graph.kind == "draft":
            made = self._metadata.drafting(cached, batch, graph.context_len)
        else:
            made = metadata(cached, *graph[1:])
        if self._spec.draft_head:
            made["previous_slots"] = self._metadata.previous_slots(cached, batch)
        inputs = DecoderInputs(*first, **made)
        if graph.kind == "draft":
            return self._for_drafts(inputs, rows, graph.width).by_name()
        if self.states:
            inputs = inputs._replace(**self.states.inputs(rows, batch))
        if not self._spec.is_first_stage:
            inputs = inputs._replace(hidden_states=self._hidden_states(graph, rows))
        elif self._spec.takes_vectors:
            vectors = input_embeds.inputs(rows, inputs.input_ids, self._embeddings, self.tower)
            inputs = inputs._replace(**vectors)
        if self._spec.model.encoder_positions:
            # The spare row holds whichever clip came last, so padding reads a running one's.
            slots = [row.slot for row in rows] or [self._spec.slots]
            slots += slots[:1] * (batch - len(slots))
            inputs = inputs._replace(encoder_rows=torch.tensor(slots, dtype=torch.int32))
        if self.sizes:
            settings = exact_sampler.settings(self.sizes, batch, enumerate(rows))
            inputs = inputs._replace(sampling_params=settings)
        return inputs.by_name()

    def for_sampler(self, graph: Graph, rows: Sequence[Row], width: int) -> list[dict[str, Tensor]]:
        """Returns each core's inputs of a graph that only samples, from ``width`` logits a core."""
        assert self.sizes
        cores = self._spec.tp
        by_rank = mask_graphs.inputs(self.sizes, graph.batch, graph.width, rows, width, cores)
        return [SamplerInputs(*each)._asdict() for each in by_rank]

    def for_cross_attention(self, row: Row | None) -> dict[str, Tensor]:
        """Returns the inputs of the graph that stores a Row's ``encoder_states`` in its slot."""
        shape = 1, self._spec.model.encoder_positions, self._embeddings.shape[1]
        states = torch.zeros(shape, dtype=self._embeddings.dtype)
        if row and row.encoder_states is not None:
            states[0] = torch.tensor(row.encoder_states)
        return {
            "input_ids": torch.zeros(1, 1, dtype=torch.int32),  # Every graph must have these.
            "encoder_rows": torch.tensor(
                [row.slot if row else self._spec.slots], dtype=torch.int32
            ),
            "encoder_states": states,
        }

    def _tables(self, row: Row) -> Sequence[Sequence[int]]:
        if self._spec.paging:
            return row.block_tables
        count = shapes.blocks_per_slot(self._spec)
        return [range(row.slot * count, (row.slot + 1) * count)]

    def _for_drafts(self, inputs: DecoderInputs, rows: Sequence[Row], count: int) -> DecoderInputs:
        positions = inputs.positions + torch.arange(count, dtype=torch.int32)
        if self.tower.has_rotary_axes:
            on_axes = np.zeros((*positions.shape, ROTARY.stop), np.int32)
            for index, row in enumerate(rows):
                shift = row.embedded.shift if row.embedded else 0
                on_axes[index] = text_positions(row.start, row.start + count, shift)
            inputs = inputs._replace(mm_positions=torch.from_numpy(on_axes))
        return inputs._replace(draft_positions=positions)

    def _hidden_states(self, graph: Graph, rows: Sequence[Row]) -> Tensor:
        hidden = np.zeros((graph.batch, graph.width, self._embeddings.shape[1]), np.float32)
        for index, row in enumerate(rows):
            hidden[index, : len(row.tokens)] = row.hidden
        return torch.from_numpy(hidden).to(self._embeddings.dtype)
