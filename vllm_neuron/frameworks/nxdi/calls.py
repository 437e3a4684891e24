"""Calls NxDI's graphs below its ``forward``, which waits for the device and copies all logits."""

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
    def __init__(self, raw: Any, config: Any, vocabulary: int, taps: int) -> None:
        self.ranked = raw.get_ranked_tensor() if isinstance(raw, AsyncTensorWrapper) else None
        tensors = self.ranked[0] if self.ranked else raw
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        self._tensors, self._taps = tensors[: len(tensors) - taps], tensors[len(tensors) - taps :]
        self._has_sampler = config.on_device_sampling_config is not None
        self._has_logits = config.output_logits or not self._has_sampler
        self._vocabulary = vocabulary
        self._tokens: list[list[int]] | None = None
        self._logits: Logits | None = None

    def wait(self) -> list[list[int]]:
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
            # They are padded when tp_degree does not divide the vocabulary.
            self._logits = self._tensors[-1].cpu().float().numpy()[..., : self._vocabulary]
        row: Logits = self._logits[index]
        return row

    def is_finite(self, index: int, position: int, token: int) -> bool:
        """The sampler picks some token from NaN too, so this reads that token's one logit."""
        if not 0 <= token < self._vocabulary:
            return False
        if self._logits is not None:
            return math.isfinite(self._logits[index, position, token])
        if not self._has_logits:
            return True
        return math.isfinite(self._tensors[-1][index, position, token : token + 1].cpu())

    def tapped(self, index: int) -> list[Logits]:
        return [each.cpu()[index].float().numpy() for each in self._taps]


class Calls:
    """The inputs that both kinds of cache share."""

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
        """Batch row i is slot i, unless there is one row. ``span`` picks the bucket."""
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
        # NxDI's own rule. A paged graph's buckets are pairs, of which the length is the second.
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
        """NxDI lets the runtime hold two calls, and we use the second only to feed tokens back."""
        if self._last is not None:
            self._last.wait()

    def forget(self) -> None:
        """Lets the last call end, whether or not it fails."""
        with suppress(RuntimeError):
            self.wait()
        self._last = None

    def _call(self, graph: Any, **inputs: Any) -> Output:
        inputs |= {"prev_hidden": None, "medusa_args": None, "llava_args": []}
        raw, _ = execute_model(self._model, graph, inputs)
        self._last = self.output_class(raw, self._model.neuron_config, self._vocabulary, self._taps)
        return self._last


def padded(tokens: Sequence[int], length: int) -> tuple[Ints, Ints]:
    """Ids and positions. NxDI reads the greatest position, and would itself pad them with 1."""
    ids, positions = np.zeros((2, length), np.int32)
    ids[: len(tokens)] = tokens
    positions[: len(tokens)] = np.arange(len(tokens))
    return ids, positions


def _adapter_id(row: Row) -> int:
    return 0 if row.adapter is None else row.adapter + 1
