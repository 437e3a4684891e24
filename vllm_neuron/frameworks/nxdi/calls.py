"""Calls NxDI's graphs directly.

We bypass the model's ``forward``, because it waits for the device and copies all logits to the
host.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from neuronx_distributed_inference.modules.async_execution import AsyncTensorWrapper, execute_model

from vllm_neuron.device.interface import LAST_SAMPLED, GraphCounts, Row
from vllm_neuron.frameworks.fixed_batch import Ints
from vllm_neuron.sampling.types import GREEDY, Logits


class Output:
    """The outputs of one call of a graph. Each is copied from the device only when it is read."""

    def __init__(self, raw: Any, config: Any, vocabulary: int, taps: int) -> None:
        # An asynchronous call gives every rank's outputs, which the next decode can take as its
        # input ids without a copy to the host.
        self.ranked = raw.get_ranked_tensor() if isinstance(raw, AsyncTensorWrapper) else None
        tensors = self.ranked[0] if self.ranked else raw
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        self._tensors, self._taps = tensors[: len(tensors) - taps], tensors[len(tensors) - taps :]
        self._has_sampler = config.on_device_sampling_config is not None
        self._has_logits = config.output_logits or not self._has_sampler
        self._vocabulary = vocabulary
        self._tokens: list[list[int]] | None = None
        self._logits: Logits | None = None
        self._first_logits: list[list[float]] | None = None

    def wait(self) -> list[list[int]]:
        """Waits for the tokens that the graph sampled, and returns them for each batch row."""
        if self._tokens is None:
            tokens = self._tensors[0].cpu() if self._has_sampler else torch.empty(1, 0)
            self._tokens = tokens.reshape(len(tokens), -1).tolist()
        return self._tokens

    def tokens(self, index: int) -> list[int]:
        if not self._has_sampler:
            return self.logits(index).argmax(-1).tolist()  # type: ignore[no-any-return]
        return self.wait()[index]

    def logits(self, index: int) -> Logits:
        if self._logits is None:
            # NxDI pads the logits when tp_degree does not divide the vocabulary.
            self._logits = self._tensors[-1].cpu().float().numpy()[..., : self._vocabulary]
        row: Logits = self._logits[index]
        return row

    def is_finite(self, index: int, position: int, token: int) -> bool:
        """Checks one of the logits, since the sampler picks a token even from NaN logits."""
        if not 0 <= token < self._vocabulary:
            return False
        if self._logits is not None:
            return math.isfinite(self._logits[index, position, token])
        if not self._has_logits:
            return True
        if self._first_logits is None:
            # A NaN in the cache reaches every logit, so one small copy serves the whole batch.
            self._first_logits = self._tensors[-1][:, :, 0].cpu().tolist()
        return math.isfinite(self._first_logits[index][position])

    def tapped(self, index: int) -> list[Logits]:
        return [each.cpu()[index].float().numpy() for each in self._taps]


class Calls:
    """Builds the inputs that graphs take with either kind of cache, and makes the calls."""

    output_class = Output

    def __init__(self, model: Any, vocabulary: int, graph_counts: GraphCounts) -> None:
        self._model = model
        self._graph_counts = graph_counts
        capture = getattr(model.neuron_config, "tensor_capture_config", None)
        self._taps = capture.get_offset() if capture else 0
        self._vocabulary = vocabulary
        self._slots = torch.arange(model.neuron_config.batch_size, dtype=torch.int32)
        self._last: Output | None = None

    def prefill(
        self, row: Row, ids: Ints, positions: Ints, mask_width: int, **paging: Any
    ) -> Output:
        self.wait()
        return self._call(
            self._model.context_encoding_model,
            input_ids=torch.from_numpy(ids[None]),
            position_ids=torch.from_numpy(positions[None]),
            attention_mask=torch.ones(1, mask_width, dtype=torch.int32),
            seq_ids=self._slots[row.slot : row.slot + 1],
            sampling_params=torch.tensor([row.library_sampling], dtype=torch.float32),
            adapter_ids=torch.tensor([_adapter_id(row)], dtype=torch.int32),
            **paging,
        )

    def decode(
        self, graph: Any, rows: Sequence[Row], ids: Ints, starts: Ints, span: int, **paging: Any
    ) -> Output:
        """Runs a decode graph. Batch row i is slot i, unless the graph takes a single row.

        ``span`` is the number of cached positions that the attention mask covers. NxDI chooses the
        bucket from it.
        """
        sampling, adapters = [GREEDY] * len(ids), [0] * len(ids)
        slots = self._slots
        if len(ids) < len(slots):
            slots = slots[rows[0].slot : rows[0].slot + 1]
        else:
            for row in rows:
                sampling[row.slot], adapters[row.slot] = row.library_sampling, _adapter_id(row)
        if rows[0].tokens[0] == LAST_SAMPLED:
            assert self._last is not None
            input_ids = self._last.ranked
        else:
            self.wait()
            input_ids = torch.from_numpy(ids)
        positions = starts[:, None] + np.arange(ids.shape[1], dtype=np.int32)
        cached = np.arange(span, dtype=np.int32) < starts[:, None]
        # This repeats NxDI's choice of bucket, for the metrics. A paged graph's buckets are pairs,
        # of which the length is the second.
        sizes = [each if isinstance(each, int) else each[1] for each in graph.neuron_config.buckets]
        bucket = next((size for size in sizes if size >= span + ids.shape[1]), sizes[-1])
        self._graph_counts.count("decode", bucket, sum(len(row.tokens) for row in rows), ids.size)
        return self._call(
            graph,
            input_ids=input_ids,
            position_ids=torch.from_numpy(positions),
            attention_mask=torch.from_numpy(cached.astype(np.int32)),
            seq_ids=slots,
            sampling_params=torch.from_numpy(np.array(sampling, np.float32)),
            adapter_ids=torch.from_numpy(np.array(adapters, np.int32)),
            **paging,
        )

    def wait(self) -> None:
        """Waits for the last call to finish.

        NxDI lets the runtime hold two calls at once, but we start a second one early only to feed
        tokens back.
        """
        if self._last is not None:
            self._last.wait()

    def forget(self) -> None:
        """Waits for the last call and discards it, ignoring any error that it raises."""
        with suppress(RuntimeError):
            self.wait()
        self._last = None

    def _call(self, graph: Any, **inputs: Any) -> Output:
        inputs |= {"prev_hidden": None, "medusa_args": None, "llava_args": []}
        raw, _ = execute_model(self._model, graph, inputs)
        self._last = self.output_class(raw, self._model.neuron_config, self._vocabulary, self._taps)
        return self._last


def padded(tokens: Sequence[int], length: int) -> tuple[Ints, Ints]:
    """Returns a prompt's token ids and positions, both padded with zeros to ``length``.

    NxDI takes the greatest position for the prompt's end. It would pad the positions with 1 itself,
    which is wrong for a prompt of one token.
    """
    ids, positions = np.zeros((2, length), np.int32)
    ids[: len(tokens)] = tokens
    positions[: len(tokens)] = np.arange(len(tokens))
    return ids, positions


def _adapter_id(row: Row) -> int:
    return 0 if row.adapter is None else row.adapter + 1
