"""Calls TNX's graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from vllm_neuron.device.buckets import fit
from vllm_neuron.device.interface import Capabilities, GraphCounts, Row
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.runtime.call_queue import CallQueue
from vllm_neuron.frameworks.runtime.rows import Ints
from vllm_neuron.frameworks.tnx.config import generation_config
from vllm_neuron.frameworks.tnx.support import cache_dtype
from vllm_neuron.model.architecture import ModelDims
from vllm_neuron.sampling.types import GREEDY, Logits


class _Finished:
    """TNX's calls return only when they have finished, and have no taps and no exact sampler."""

    def wait(self) -> None:
        pass

    def summaries(self, index: int) -> None:
        return None


class _Tokens(_Finished):
    """The Output of a graph that samples on the device and returns no logits."""

    def __init__(self, runs: list[list[int]], vocabulary: int) -> None:
        self.tokens = runs.__getitem__
        self._vocabulary = vocabulary

    def is_finite(self, index: int, position: int, token: int) -> bool:
        """Our graphs give an id outside the vocabulary where the logits were not finite."""
        return 0 <= token < self._vocabulary

    def logits(self, index: int) -> Logits:
        raise UnsupportedError("These graphs return no logits. Set VLLM_NEURON_SAMPLING=exact.")


class _Logits(_Finished):
    """The Output of a graph that returns logits. Its tokens are the greedy ones."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits.float().numpy()  # [rows, positions, vocabulary], not contiguous.

    def tokens(self, index: int) -> list[int]:
        tokens: list[int] = self._logits[index].argmax(-1).tolist()
        return tokens

    def is_finite(self, index: int, position: int, token: int) -> bool:
        return bool(np.isfinite(self._logits[index, position, token]))

    def logits(self, index: int) -> Logits:
        return np.ascontiguousarray(self._logits[index])


class Graphs:
    """A loaded TNX model, in the form that FixedBatchDevice calls."""

    positions_per_decode = 1
    verifies_one_row = False
    is_ring = False

    def __init__(self, model: Any, spec: GraphSpec) -> None:
        self.slots = spec.slots
        self.queue = CallQueue(1)
        self.slot_length: int = model.token_buckets[-1]
        self.longest_prefill: int = model.context_buckets[-1]
        self.verify_width = 1 if spec.is_fused else spec.verify_width or 1
        sampler = model.neuron_config.on_device_generation
        positions = self.slots * self.slot_length
        self.capabilities = Capabilities(
            cache_bytes=ModelDims.of(spec.model).cache_bytes(cache_dtype(spec), spec.tp, positions),
            max_top_k=(1 if sampler.deterministic else sampler.global_top_k) if sampler else 0,
            returns_logits=sampler is None,
            verifies_drafts=self.verify_width > 1,
            has_8_bit_weights=bool(model.neuron_config.quant),
            has_8_bit_cache=bool(model.neuron_config.kv_cache_quant),
        )
        self.graph_counts = GraphCounts()
        self._prefill_buckets, self._decode_buckets = model.context_buckets, model.token_buckets
        self._model = model
        self._vocabulary: int = model.config.vocab_size
        self._sampling = [GREEDY] * spec.slots
        self._every_slot = torch.arange(spec.slots)

    def prepare(self, rows: Sequence[Row]) -> None:
        """TNX needs nothing on the device but a call's inputs."""

    def prefill(self, row: Row) -> Any:
        count = len(row.tokens)
        bucket = fit(self._prefill_buckets, count)
        self.graph_counts.count("prefill", bucket, count, bucket)
        # TNX would mistake a single token for a decode, so the input has at least two. The padding
        # is at position 0, because TNX takes the greatest position for the prompt's end.
        ids, positions = torch.zeros(2, 1, max(count, 2), dtype=torch.long)
        ids[0, :count], positions[0, :count] = torch.tensor(row.tokens), torch.arange(count)
        return self._call([row], ids, positions, torch.tensor([row.slot]))

    def decode(self, rows: Sequence[Row], ids: Ints, starts: Ints) -> Any:
        bucket = fit(self._decode_buckets, int(starts.max()) + ids.shape[1])
        self.graph_counts.count("decode", bucket, sum(len(row.tokens) for row in rows), ids.size)
        tokens = torch.from_numpy(ids).long()
        positions = torch.from_numpy(starts)[:, None] + torch.arange(ids.shape[1])
        if ids.shape[1] == 1:
            return self._call(rows, tokens, positions, self._every_slot)
        inputs = tokens, positions, self._every_slot, self.verify_width
        return _Logits(self._model.speculative_forward(*inputs).permute(2, 0, 1))

    def set_adapter(self, index: int, path: str | None) -> None:
        raise NotImplementedError("transformers-neuronx has no LoRA.")

    def clear_cache(self) -> None:
        self._model.reset()

    def close(self) -> None:
        self._model = None

    @torch.no_grad()
    def _call(self, rows: Sequence[Row], *inputs: torch.Tensor) -> Any:
        if self.capabilities.returns_logits:
            return _Logits(self._model(*inputs)[:, None])
        if any(self._sampling[row.slot] != row.library_sampling for row in rows):
            for row in rows:  # TNX looks the settings up by slot, even in a prefill of one row.
                self._sampling[row.slot] = row.library_sampling
            self._model.update_generation_config(generation_config(self._sampling))
        return _Tokens(self._model(*inputs).reshape(-1, 1).tolist(), self._vocabulary)


class FusedGraphs(Graphs):
    """TNX's fused graph. Every row is greedy, since both models' samplers were built that way."""

    def __init__(self, decoder: Any, spec: GraphSpec) -> None:
        super().__init__(decoder.target, spec)
        self.positions_per_decode = spec.verify_width
        self.capabilities = replace(self.capabilities, has_fused_speculation=True)
        self._model = decoder

    @torch.no_grad()
    def _call(self, rows: Sequence[Row], *inputs: torch.Tensor) -> Any:
        tokens, counts = self._model.speculative_iteration(*inputs)
        pairs = zip(tokens.tolist(), counts.tolist(), strict=True)
        return _Tokens([run[:count] for run, (count,) in pairs], self._vocabulary)

    def clear_cache(self) -> None:
        self._model.target.reset()
        self._model.draft.reset()
