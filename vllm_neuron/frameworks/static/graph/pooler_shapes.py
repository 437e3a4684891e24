"""The shapes of a pooling model's graphs, and how a step's prompts are shared out among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vllm_neuron.device.buckets import covering, fit, geometric_buckets
from vllm_neuron.device.interface import Row
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.static.graph.layers import input_embeds
from vllm_neuron.frameworks.static.graph.prepare import prepared_meta_model
from vllm_neuron.model.config import load_config
from vllm_neuron.towers.registry import served_tower

# A call is kept small, so that the prompts that fill it are of nearly one length.
_POSITIONS_PER_CALL = 512
# Most texts are short, so the widths lie closer together there.
_SHORT_WIDTHS = 32, 64, 96, 128, 192, 256, 384
# These widths also have a graph of one row, for a lone prompt or the last of a step.
_LONE_WIDTHS = 64, 128
# What a call is taken to cost beyond its positions, in positions.
_CALL_COST = 64


class Batch(NamedTuple):
    """The shape of one graph's inputs."""

    rows: int
    width: int


class PoolerShapes:
    def __init__(self, spec: GraphSpec) -> None:
        self._spec = spec
        # RoBERTa works out positions by counting the tokens that are not this one.
        self._padding = spec.model.config.get("pad_token_id") or 0
        self._has_types = has_token_types(spec)
        self._tower = served_tower(spec)
        self._embeddings = prepared_meta_model(spec).get_input_embeddings().weight
        self.batches = _batches(spec)

    def examples(self) -> dict[str, dict[str, Tensor]]:
        return {f"embed_{each.rows}x{each.width}": self.inputs(each, []) for each in self.batches}

    def calls(self, rows: Sequence[Row]) -> list[tuple[Batch, list[Row]]]:
        """Returns the cheapest calls that hold all the Rows.

        Each call takes the longest Rows that are left, so a short one may fill a wide graph's spare
        row. Only the choice of graphs remains, which is solved from the shortest Row backwards.
        """
        ordered = sorted(rows, key=lambda row: -len(row.tokens))
        costs, choices = [0] * (len(rows) + 1), {}
        for first in reversed(range(len(rows))):
            costs[first], choices[first] = min(
                (
                    _CALL_COST + each.rows * each.width + costs[min(first + each.rows, len(rows))],
                    each,
                )
                for each in self.batches
                if each.width >= len(ordered[first].tokens)
            )
        calls, first = [], 0
        while first < len(rows):
            batch = choices[first]
            calls.append((batch, ordered[first : first + batch.rows]))
            first += batch.rows
        return calls

    def inputs(self, batch: Batch, rows: Sequence[Row]) -> dict[str, Tensor]:
        """Returns the arguments of a module in graph/pooler.py. CPU mode has no spare rows."""
        shape = len(rows) if rows and self._spec.cpu else batch.rows, batch.width
        ids, mask = np.full(shape, self._padding, np.int32), np.zeros(shape, np.int32)
        mask[:, 0] = 1  # A row of padding must attend to something.
        for index, row in enumerate(rows):
            ids[index, : len(row.tokens)], mask[index, : len(row.tokens)] = row.tokens, 1
        arrays: dict[str, NDArray[Any]] = {"input_ids": ids, "attention_mask": mask}
        if not self._spec.model.classifier:
            arrays["pooling_weights"] = self._shares(shape, rows)
        elif self._has_types:
            arrays["token_type_ids"] = _types(shape, rows)
        inputs = {name: torch.from_numpy(each) for name, each in arrays.items()}
        if self._spec.takes_vectors:
            inputs |= input_embeds.inputs(rows, inputs["input_ids"], self._embeddings, self._tower)
        return inputs

    def _shares(self, shape: tuple[int, int], rows: Sequence[Row]) -> NDArray[Any]:
        """Returns each position's weight in the pooled vector."""
        shares, method = np.zeros(shape, np.float32), self._spec.model.pooling
        for index, row in enumerate(rows):
            count = len(row.tokens)
            if method == "mean":
                shares[index, :count] = 1 / count
            else:
                shares[index, 0 if method == "cls" else count - 1] = 1
        return shares


def has_token_types(spec: GraphSpec) -> bool:
    """Whether the graphs are told which tokens belong to the second text of a pair."""
    return (
        bool(spec.model.classifier) and getattr(load_config(spec.model), "type_vocab_size", 0) > 1
    )


def _types(shape: tuple[int, int], rows: Sequence[Row]) -> NDArray[Any]:
    types = np.zeros(shape, np.int32)
    for index, row in enumerate(rows):
        if row.second_text:
            types[index, slice(*row.second_text)] = 1
    return types


def _batches(spec: GraphSpec) -> list[Batch]:
    longest = spec.max_len
    short = [width for width in _SHORT_WIDTHS if width * 5 <= longest * 4]
    default = [] if spec.few_buckets else [*short, *geometric_buckets(512, longest)]
    widths = covering(spec.prefill_buckets or default, longest)
    batches = [Batch(max(min(spec.slots, _POSITIONS_PER_CALL // each), 1), each) for each in widths]
    if not spec.few_buckets:
        batches += [Batch(1, fit(widths, width)) for width in _LONE_WIDTHS if width < longest]
    return list(dict.fromkeys(batches))
