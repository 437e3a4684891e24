"""The Device that encodes images, video or audio, and the memory that it takes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from vllm_neuron.device.interface import Capabilities, Device, GraphCounts, Pending, Result, Row
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.memory.estimate import MemoryEstimate
from vllm_neuron.frameworks.memory.loaded_graphs import Layers
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket
from vllm_neuron.frameworks.static.graph import encoder
from vllm_neuron.frameworks.static.runtime.decoder import Runtime
from vllm_neuron.towers.base import Tower


def _buckets(tower: Tower, spec: GraphSpec) -> list[int]:
    return [] if spec.cpu else encoder.buckets(tower, spec)


class TowerDevice(Device):
    def __init__(self, runtime: Runtime, spec: GraphSpec) -> None:
        self.graph_counts, self.runtime = GraphCounts(), runtime
        self._empty = encoder.empty_model(spec)
        self._buckets = _buckets(self._empty.tower, spec)
        largest = max(self._buckets, default=0)
        self.capabilities = Capabilities(0, returns_logits=False, largest_tower_bucket=largest)

    def submit(self, rows: list[Row]) -> Pending:
        results = [Result(encoded=self._encoded(row)) for row in rows]
        return lambda: results

    def set_adapter(self, index: int, path: str | None) -> None:
        raise UnsupportedError("A tower takes no LoRA adapters.")

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        """A tower keeps nothing between calls."""

    def close(self) -> None:
        self.runtime.close()

    def _encoded(self, row: Row) -> Any:
        assert row.encoder_inputs is not None
        inputs, parts = {name: torch.tensor(each) for name, each in row.encoder_inputs.items()}, []
        for call, real in self._empty.tower.calls(self._empty.model, inputs, self._buckets):
            vectors = self.runtime.run(call)[0][0].cpu().numpy()
            parts.append(vectors[:real].reshape(-1, vectors.shape[-1]))
            tokens = vectors.size // vectors.shape[-1]
            self.graph_counts.count(self._empty.tower.kind, tokens, len(parts[-1]), tokens)
        return np.concatenate(parts)


class TowerEstimate(MemoryEstimate):
    """Every core holds the whole tower."""

    per_token = 0

    def __init__(self, part: GraphSpec) -> None:
        empty = encoder.empty_model(part)
        self.weights = sum(each.nbytes for each in (*empty.parameters(), *empty.buffers()))
        self.layers = Layers.of(empty.named_parameters(), *empty.tower.width_and_heads, tp=1)
        shapes = map(empty.tower.attention_shape, _buckets(empty.tower, part))
        self._graphs = [Bucket(empty.tower.kind, *shape) for shape in shapes]

    def graphs(self, part: GraphSpec) -> list[Bucket]:
        return self._graphs

    def slot_cache_positions(self, part: GraphSpec) -> int:
        return 0
