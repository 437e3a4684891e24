"""The Device that encodes images, and the memory that it takes."""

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
from vllm_neuron.frameworks.static.graph.encoders import loading
from vllm_neuron.frameworks.static.graph.signature import by_name
from vllm_neuron.frameworks.static.runtime.decoder import Runtime


class TowerDevice(Device):
    def __init__(self, runtime: Runtime, spec: GraphSpec) -> None:
        self.capabilities = Capabilities(cache_bytes=0, returns_logits=False)
        self.graph_counts, self.runtime = GraphCounts(), runtime
        self._tower, self._is_padded = loading.empty_model(spec), not spec.cpu

    def submit(self, rows: list[Row]) -> Pending:
        results = [Result(pooled=self._encoded(row)) for row in rows]
        return lambda: results

    def set_adapter(self, index: int, path: str | None) -> None:
        raise UnsupportedError("A vision tower takes no LoRA adapters.")

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        """A tower keeps nothing between calls."""

    def close(self) -> None:
        self.runtime.close()

    def _encoded(self, row: Row) -> Any:
        assert row.image is not None
        image, parts = {name: torch.tensor(each) for name, each in row.image.items()}, []
        for inputs, real in self._tower.calls(image, self._is_padded):
            vectors = self.runtime.run(by_name(self._tower, inputs))[0][0].cpu().numpy()
            parts.append(vectors[:real].reshape(-1, vectors.shape[-1]))
            tokens = vectors.size // vectors.shape[-1]
            self.graph_counts.count("vision", tokens, len(parts[-1]), tokens)
        return np.concatenate(parts)


class TowerEstimate(MemoryEstimate):
    """Every core holds the whole tower."""

    per_token = 0

    def __init__(self, part: GraphSpec) -> None:
        tower = loading.empty_model(part)
        self.weights = sum(each.nbytes for each in (*tower.parameters(), *tower.buffers()))
        config = tower.model.config.vision_config
        heads = getattr(config, "num_attention_heads", None) or config.num_heads
        self.layers = Layers.of(tower.named_parameters(), config.hidden_size, heads, tp=1)
        # The second input has a place for each patch: of several tiles, or of one whole image.
        self._graphs = [
            Bucket("vision", *(places.shape if pixels.dim() == 4 else (1, len(places))))
            for pixels, places, *_ in ({} if part.cpu else tower.examples()).values()
        ]

    def graphs(self, part: GraphSpec) -> list[Bucket]:
        return self._graphs

    def slot_cache_positions(self, part: GraphSpec) -> int:
        return 0
