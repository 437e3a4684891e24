"""NxDI's graphs over a slot cache, in which each slot has a contiguous part of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vllm_neuron.device.interface import Row
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.nxdi import support, warm_up
from vllm_neuron.frameworks.nxdi.calls import Output, padded
from vllm_neuron.frameworks.nxdi.loaded import Loaded
from vllm_neuron.frameworks.runtime.rows import Ints


class ContiguousGraphs(Loaded):
    """A loaded NxDI model with a slot cache, in the form that FixedBatchDevice calls."""

    positions_per_decode = 1

    def __init__(self, model: Any, spec: GraphSpec) -> None:
        config = model.neuron_config
        self.slot_length: int = config.max_length
        verifies = hasattr(model, "speculation_model") and config.speculation_length > 1
        self.verify_width: int = config.speculation_length if verifies else 1
        super().__init__(model, spec, config.batch_size * self.slot_length, verifies)
        self.verifies_one_row = verifies and config.spec_batch_size < config.batch_size
        if self.verifies_one_row:  # NxDI's asynchronous call assumes a whole batch.
            model.speculation_model.async_mode = False
        self.is_ring = support.ring(spec) is not None
        if self.is_ring:
            self.capabilities = self.capabilities.without_feedback()
        self._buckets = {graph.tag: warm_up.buckets_of(graph) for graph in model.models}
        self._prefills = self._buckets[model.context_encoding_model.tag]
        self.longest_prefill = self._prefills[-1].width

    def prefill(self, row: Row) -> Output:
        count = len(row.tokens)
        smallest = next(each for each in self._prefills if each.width >= count)
        bucket = self._choice.choose(smallest, 1, count, largest=row.in_largest_graph).width
        self.graph_counts.count("prefill", bucket, count, bucket)
        # NxDI takes the first bucket that is strictly wider than the mask, and a right-padded
        # prefill does not read the mask's values. So the mask is one short of our bucket.
        mask = (np.arange(bucket - 1) < count).astype(np.int32)[None]
        return self._calls.prefill(row, *padded(row.tokens, bucket), mask)

    def decode(self, rows: Sequence[Row], ids: Ints, starts: Ints) -> Output:
        context_len = max(row.start for row in rows)
        if ids.shape[1] == 1:
            return self._decode(self._model.token_generation_model, rows, ids, starts, context_len)
        if self.verifies_one_row:
            # NxDI writes zeros to the other slots at the bucket's last position. We choose the
            # largest bucket, whose last position is a spare one.
            only_row = slice(rows[0].slot, rows[0].slot + 1)
            ids, starts = ids[only_row], starts[only_row]
            context_len = self.slot_length - self.verify_width
        return self._decode(self._model.speculation_model, rows, ids, starts, context_len)

    def _decode(
        self, graph: Any, rows: Sequence[Row], ids: Ints, starts: Ints, context_len: int
    ) -> Output:
        """NxDI takes the first bucket that is longer than the mask and any drafts together."""
        buckets = self._buckets[graph.tag]
        is_plain = buckets[0].kind == "decode"
        spare = 1 if is_plain else 1 + graph.neuron_config.speculation_length
        fitting = (each for each in buckets if each.context_len >= context_len + spare)
        smallest = next(fitting, buckets[-1])
        chosen = self._choice.choose(smallest, 1, 1, context_len + spare, rows[0].in_largest_graph)
        if chosen != smallest:
            context_len = chosen.context_len - spare
        return self._calls.decode(graph, rows, ids, starts, context_len)
