"""Makes inputs for each graph, in which every row has other tokens, positions and settings."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_neuron.checks.sampler import random_mask
from vllm_neuron.device.interface import (
    IS_EMBEDDED,
    LAST_SEEN,
    Embedded,
    Outputs,
    Row,
    text_positions,
)
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.static.graph import encoder
from vllm_neuron.frameworks.static.graph.inputs import InputBuilder
from vllm_neuron.frameworks.static.graph.pooler_shapes import PoolerShapes
from vllm_neuron.frameworks.static.graph.prepare import prepared_meta_model
from vllm_neuron.frameworks.static.graph.shapes import Graph, GraphShapes
from vllm_neuron.model.encoder_states import made_up
from vllm_neuron.sampling.types import TRIES, ExactSampling, Logits, PenaltyUpdate
from vllm_neuron.towers.registry import served_tower, tower_of

ADAPTERS = 2  # With LoRA, the rows take turns with this many adapters and the base model.
# The exact sampler decides every position with these. The penalties favour the settled tokens.
_SAMPLINGS = (
    ExactSampling((), logprobs=5),
    ExactSampling((), 0.2, top_k=20, top_p=0.8),
    ExactSampling((), 2.0, top_k=3, penalties=PenaltyUpdate(1.2, -2, -2, None, (), False)),
    ExactSampling((), 0.5, logprobs=2),
)


class Call(NamedTuple):
    tag: str
    inputs: dict[str, Tensor]
    rows: list[Row]  # Only a decoder's call has them.


def calls(spec: GraphSpec) -> list[Call]:
    """Returns two calls of each graph. A decoder's second call goes on from its first."""
    chance = np.random.default_rng(0)
    if spec.is_tower:
        return list(_of_tower(spec, chance))
    return list((_of_decoder if spec.task.generates else _of_pooler)(spec, chance))


def masked_calls(spec: GraphSpec, width: int) -> Iterator[tuple[Call, list[dict[str, Tensor]]]]:
    """Yields a call of each graph that only samples, with each core's inputs."""
    chance, inputs = np.random.default_rng(1), InputBuilder(spec)
    for graph in GraphShapes(spec).samplers():
        assert inputs.sizes
        rows = []
        for slot in range(graph.batch):
            masks = [random_mask(chance, inputs.sizes.vocabulary) for _ in range(graph.width)]
            uniforms = chance.random(TRIES * graph.width).tolist()
            sampling = _SAMPLINGS[slot % 2]._replace(uniforms=uniforms, masks=masks, logprobs=None)
            tokens = _tokens(spec, chance, graph.width)
            rows.append(Row(slot, 1, tokens, Outputs(True, True, every_position=True), sampling))
        yield Call(graph.tag, {}, rows), inputs.for_sampler(graph, rows, width)


def _of_tower(spec: GraphSpec, chance: np.random.Generator) -> Iterator[Call]:
    tower = tower_of(spec.model)
    for tag, bucket in [*encoder.graphs(spec).items()] * 2:
        yield Call(tag, tower.random_call(bucket, chance), [])


def _of_pooler(spec: GraphSpec, chance: np.random.Generator) -> Iterator[Call]:
    shapes = PoolerShapes(spec)
    for tag, batch in [*zip(shapes.examples(), shapes.batches, strict=True)] * 2:
        lengths = chance.integers(2, batch.width + 1, batch.rows)
        rows = [
            Row(slot, 0, _tokens(spec, chance, length), Outputs.POOLED, second_text=(1, length))
            for slot, length in enumerate(lengths)
        ]
        for row in rows if spec.takes_vectors else ():
            row.embedded = _embedded(row, row.slot, spec, _vectors(row, spec, chance))
        yield Call(tag, shapes.inputs(batch, rows), [])


def _of_decoder(spec: GraphSpec, chance: np.random.Generator) -> Iterator[Call]:
    inputs, made = InputBuilder(spec), 0
    for graph, slot in product(GraphShapes(spec).crosses, range(spec.slots)):
        row = Row(slot, 0, [], Outputs.NOTHING, encoder_states=made_up(spec.model, slot))
        yield Call(graph.tag, inputs.for_cross_attention(row), [])
    for graph in GraphShapes(spec).graphs():
        ends = dict.fromkeys(range(graph.batch), 0)
        for turn in range(2):
            rows = []
            # The slots are not in the batch's order, and the second call ends in a padding row.
            for slot in list(reversed(ends))[: max(graph.batch - turn * (graph.batch > 2), 1)]:
                longest = min(graph.width, min(graph.context_len, spec.max_len) // 2)
                count = int(chance.integers(-(-longest // 2), longest + 1))
                row = Row(slot, ends[slot], _tokens(spec, chance, count), Outputs.LOGITS)
                rows.append(_completed(row, made := made + 1, spec, inputs, graph, chance))
                ends[slot] = row.end
            if spec.snapshots and turn:  # The first row goes on from its own snapshot.
                rows[0].restores = 0
            elif spec.snapshots:
                rows[0].saves = [(rows[0].end, 0)]
            yield Call(graph.tag, inputs(graph, rows), rows)
    for graph in GraphShapes(spec).drafters() * 2:  # These go on from what the others have cached.
        rows = []
        for slot in range(max(graph.batch - 1, 1)):
            row = Row(slot, int(chance.integers(1, 9)), _tokens(spec, chance, 1), Outputs.TOKEN)
            rows.append(_completed(row, made := made + 1, spec, inputs, graph, chance))
        yield Call(graph.tag, inputs(graph, rows), rows)


def _completed(
    row: Row,
    number: int,
    spec: GraphSpec,
    inputs: InputBuilder,
    graph: Graph,
    chance: np.random.Generator,
) -> Row:
    """Gives the Row the features that the part has. Consecutive numbers get different ones."""
    blocks = -(-spec.max_len // inputs.block_size)
    groups = len(spec.paging.groups) if spec.paging else 1
    firsts = ((row.slot * groups + group) * blocks for group in range(groups))
    row.blocks, *row.other_blocks = (
        [(first + at) % inputs.scratch for at in range(blocks)] for first in firsts
    )
    row.adapter = [None, *range(ADAPTERS)][number % (ADAPTERS + 1)] if spec.lora else None
    vectors = _vectors(row, spec, chance)
    if not spec.is_first_stage:
        row.hidden = vectors
    elif spec.takes_vectors:
        row.embedded = _embedded(row, number, spec, vectors)
    if inputs.sizes and graph.kind not in ("score", "draft"):
        sampling = _SAMPLINGS[number % len(_SAMPLINGS)]
        if penalties := sampling.penalties:
            settled = _tokens(spec, chance, 1)
            sampling = sampling._replace(penalties=penalties._replace(settled=settled))
        row.sampling = sampling._replace(
            uniforms=chance.random(TRIES * graph.logits_per_row).tolist()
        )
        row.outputs = Outputs(tokens=True, logits=True, every_position=graph.logits_per_row > 1)
    return row


def _vectors(row: Row, spec: GraphSpec, chance: np.random.Generator) -> Logits:
    width = prepared_meta_model(spec).get_input_embeddings().weight.shape[1]
    return chance.standard_normal((len(row.tokens), width), np.float32)


def _embedded(row: Row, number: int, spec: GraphSpec, vectors: Logits) -> Embedded:
    """Every other token is a vector. Where tokens may see ahead, they see all of the Row."""
    places, tower = text_positions(row.start, row.end, shift=number % 3), served_tower(spec)
    places[::2, IS_EMBEDDED] = 1
    if tower.bidirectional_tokens:
        places[::2, LAST_SEEN] = row.end - 1
    return Embedded(0, places, np.tile(vectors[::2], 1 + tower.deep_layers))


def _tokens(spec: GraphSpec, chance: np.random.Generator, count: int) -> list[int]:
    vocabulary = len(prepared_meta_model(spec).get_input_embeddings().weight)
    tokens: list[int] = chance.integers(2, vocabulary, count).tolist()
    return tokens
