"""Calls NxDI's graphs directly.

We bypass the model's ``forward``, because it waits for the device and copies all logits to the
host.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from neuronx_distributed_inference.modules.async_execution import AsyncTensorWrapper, execute_model

from vllm_neuron.device.interface import LAST_SAMPLED, GraphCounts, Row
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.nxdi.graph_patches import sampler_sizes
from vllm_neuron.frameworks.runtime import exact_sampler
from vllm_neuron.frameworks.runtime.rows import Ints
from vllm_neuron.model.config import load_config
from vllm_neuron.sampling.types import GREEDY, Logits


class OutputLayout(NamedTuple):
    """What a model's graphs return."""

    vocabulary: int  # NxDI pads the logits when tp_degree does not divide this.
    has_sampler: bool
    has_exact_sampler: bool
    has_logits: bool
    has_first_logits: bool  # Only a build by one of AWS's backends can lack even these.


class Output:
    """The outputs of one call of a graph. Each is copied from the device only when it is read."""

    def __init__(self, raw: Any, layout: OutputLayout) -> None:
        # An asynchronous call gives every rank's outputs. Without the exact sampler, the next
        # decode can take those as its input ids.
        self.ranked = raw.get_ranked_tensor() if isinstance(raw, AsyncTensorWrapper) else None
        self._by_rank = self.ranked or [[raw] if isinstance(raw, torch.Tensor) else raw]
        self._tensors = self._by_rank[0]
        self._layout = layout
        # The exact sampler's summary comes after the logits.
        self._logits_at = -1 - layout.has_exact_sampler
        self._tokens: list[list[int]] | None = None

    def wait(self) -> list[list[int]]:
        """Waits for the tokens that the graph sampled, and returns them for each batch row."""
        if self._tokens is None:
            tokens = self._tensors[0].cpu() if self._layout.has_sampler else torch.empty(1, 0)
            self._tokens = tokens.reshape(len(tokens), -1).tolist()
        return self._tokens

    def tokens(self, index: int) -> list[int]:
        if not self._layout.has_sampler:
            return self.logits(index).argmax(-1).tolist()  # type: ignore[no-any-return]
        return self.wait()[index]

    @cached_property
    def _summaries(self) -> Any:
        return self._tensors[-1].cpu().tolist()

    def summaries(self, index: int) -> list[list[float]] | None:
        return self._summaries[index] if self._layout.has_exact_sampler else None

    def logits(self, index: int) -> Logits:
        by_rank = [tensors[self._logits_at] for tensors in self._by_rank]
        return exact_sampler.logits_of(by_rank, index, self._layout.vocabulary)

    def is_finite(self, index: int, position: int, token: int) -> bool:
        """Checks one of the logits, since NxDI's sampler picks a token even from NaN logits."""
        if not 0 <= token < self._layout.vocabulary:
            return False
        return not self._layout.has_first_logits or math.isfinite(self._firsts[index][position])

    @cached_property
    def _firsts(self) -> Any:
        """A NaN in the cache reaches every logit, so one small copy serves the whole batch."""
        return self._tensors[self._logits_at][:, :, 0].cpu().tolist()


class Calls:
    """Builds the inputs that graphs take with either kind of cache, and makes the calls."""

    output_class = Output

    def __init__(self, model: Any, spec: GraphSpec, graph_counts: GraphCounts) -> None:
        config = model.neuron_config
        self._model = model
        self._graph_counts = graph_counts
        self.sizes = sampler_sizes(spec)
        has_sampler = config.on_device_sampling_config is not None
        has_logits = bool(self.sizes) or config.output_logits or not has_sampler
        returned = has_sampler, bool(self.sizes), has_logits, has_logits or not spec.adopted
        self.layout = OutputLayout(load_config(spec.model).vocab_size, *returned)
        self._slots = torch.arange(config.batch_size, dtype=torch.int32)
        self._last: Output | None = None

    def prefill(self, row: Row, ids: Ints, positions: Ints, mask: Ints, **paging: Any) -> Output:
        self._wait_unless_queued()
        return self._call(
            self._model.context_encoding_model,
            input_ids=torch.from_numpy(ids[None]),
            position_ids=torch.from_numpy(positions[None]),
            attention_mask=torch.from_numpy(mask),
            seq_ids=self._slots[row.slot : row.slot + 1],
            sampling_params=self._sampling(1, [(0, row)]),
            adapter_ids=torch.tensor([_adapter_id(row)], dtype=torch.int32),
            **paging,
        )

    def decode(
        self,
        graph: Any,
        rows: Sequence[Row],
        ids: Ints,
        starts: Ints,
        context_len: int,
        **paging: Any,
    ) -> Output:
        """Runs a decode graph. Batch row i is slot i, unless the graph takes a single row.

        ``context_len`` is the number of cached positions that the attention mask covers. NxDI
        chooses the bucket from it.
        """
        adapters, slots = [0] * len(ids), self._slots
        placed = [(row.slot, row) for row in rows]
        if len(ids) < len(slots):
            slots, placed = slots[rows[0].slot : rows[0].slot + 1], [(0, rows[0])]
        for index, row in placed:
            adapters[index] = _adapter_id(row)
        if rows[0].tokens[0] == LAST_SAMPLED and not self.sizes:
            assert self._last is not None
            input_ids = self._last.ranked
        else:
            self._wait_unless_queued()
            input_ids = torch.from_numpy(ids)
        positions = starts[:, None] + np.arange(ids.shape[1], dtype=np.int32)
        cached = np.arange(context_len, dtype=np.int32) < starts[:, None]
        # This repeats NxDI's choice of bucket, for the metrics. A paged graph's buckets are pairs,
        # of which the length is the second.
        sizes = [each if isinstance(each, int) else each[1] for each in graph.neuron_config.buckets]
        bucket = next((size for size in sizes if size >= context_len + ids.shape[1]), sizes[-1])
        self._graph_counts.count("decode", bucket, sum(len(row.tokens) for row in rows), ids.size)
        return self._call(
            graph,
            input_ids=input_ids,
            position_ids=torch.from_numpy(positions),
            attention_mask=torch.from_numpy(cached.astype(np.int32)),
            seq_ids=slots,
            sampling_params=self._sampling(len(ids), placed),
            adapter_ids=torch.from_numpy(np.array(adapters, np.int32)),
            **paging,
        )

    def forget(self) -> None:
        self._last = None

    def _sampling(self, batch: int, placed: list[tuple[int, Row]]) -> torch.Tensor:
        if self.sizes:
            return exact_sampler.settings(self.sizes, batch, placed)
        sampling = [GREEDY] * batch
        for index, row in placed:
            sampling[index] = row.library_sampling
        return torch.from_numpy(np.array(sampling, np.float32))

    def _wait_unless_queued(self) -> None:
        """NxDI itself starts a second call early only to feed tokens back, and so do plain graphs.

        They are the fallback, and so must do nothing that AWS has not tried.
        """
        if self._last is not None and not self.sizes:
            self._last.wait()

    def _call(self, graph: Any, **inputs: Any) -> Output:
        inputs |= {"prev_hidden": None, "medusa_args": None, "llava_args": []}
        raw, _ = execute_model(self._model, graph, inputs)
        self._last = self.output_class(raw, self.layout)
        return self._last


def padded(tokens: Sequence[int], length: int, start: int = 0) -> tuple[Ints, Ints]:
    """Returns a prompt's token ids and positions, both padded with zeros to ``length``.

    NxDI takes the greatest position for the prompt's end. It would pad the positions with 1 itself,
    which is wrong for a prompt of one token.
    """
    ids, positions = np.zeros((2, length), np.int32)
    ids[: len(tokens)] = tokens
    positions[: len(tokens)] = np.arange(start, start + len(tokens))
    return ids, positions


def _adapter_id(row: Row) -> int:
    return 0 if row.adapter is None else row.adapter + 1
