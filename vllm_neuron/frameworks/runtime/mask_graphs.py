"""The sizes and the inputs of the graphs that only sample, from kept logits and under masks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.device.buckets import covering
from vllm_neuron.device.interface import GraphCounts, Row
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.runtime import exact_sampler
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket, BucketChoice
from vllm_neuron.sampling.graph_format import Sizes

KIND = "sample"
_FEW_MASKS = 4  # Often only a few of a batch's rows have masks.


def buckets(spec: GraphSpec) -> list[Bucket]:
    batches = covering([] if spec.few_buckets else [_FEW_MASKS], spec.slots)
    widths = sorted({1, spec.lookahead + 1})
    return [Bucket(KIND, batch, width) for width in widths for batch in batches]


def kept_bytes(spec: GraphSpec, width: int) -> int:
    """Returns the bytes of the kept logits, on a core that has ``width`` tokens."""
    return (spec.slots + 1) * (spec.lookahead + 1) * width * 4


def choose(
    spec: GraphSpec, rows: Sequence[Row], choice: BucketChoice, graph_counts: GraphCounts
) -> Bucket:
    """Returns the graph that samples these Rows, and counts its call."""
    lengths = [len(row.tokens) for row in rows]
    smallest = next(each for each in buckets(spec) if each.holds(len(rows), max(lengths), 0))
    bucket = choice.choose(smallest, len(rows), smallest.width, largest=rows[0].in_largest_graph)
    graph_counts.count(KIND, bucket.batch, sum(lengths), bucket.batch * bucket.width)
    return bucket


def inputs(
    sizes: Sizes, batch: int, positions: int, rows: Sequence[Row], width: int, cores: int
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Returns each core's token ids, settings and masks. A core has ``width`` tokens."""
    ids = np.zeros((batch, positions), np.int32)
    for index, row in enumerate(rows):
        ids[index, : len(row.tokens)] = row.tokens
    shared = torch.from_numpy(ids), exact_sampler.settings(sizes, batch, enumerate(rows))
    masks = exact_sampler.masks(sizes, width, batch, positions, rows)
    return [(*shared, masks[rank % len(masks)]) for rank in range(cores)]
