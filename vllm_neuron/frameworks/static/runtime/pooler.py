"""A Device that embeds or classifies whole prompts, in batches of similar length."""

from __future__ import annotations

from collections.abc import Callable

from vllm_neuron.device.interface import Capabilities, Device, GraphCounts, Pending, Result, Row
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket, BucketChoice
from vllm_neuron.frameworks.static.graph.pooler_shapes import Batch, PoolerShapes
from vllm_neuron.frameworks.static.runtime.decoder import Runtime


class PoolingDevice(Device):
    def __init__(self, runtime: Runtime, spec: GraphSpec) -> None:
        self.graph_counts = GraphCounts()
        self.runtime = runtime
        self._shapes = PoolerShapes(spec)
        self._choice = BucketChoice([] if spec.cpu else map(_bucket, self._shapes.batches))
        self._choice.measure(self._padding_call)
        self.capabilities = Capabilities(
            cache_bytes=0, returns_logits=False, can_choose_graphs=self._choice.has_several_sizes
        )

    def submit(self, rows: list[Row]) -> Pending:
        results: dict[int, Result] = {}
        for smallest, group in self._shapes.calls(rows):
            longest, largest = max(len(row.tokens) for row in group), group[0].in_largest_graph
            chosen = self._choice.choose(_bucket(smallest), len(group), longest, largest=largest)
            batch = Batch(chosen.batch, chosen.width)
            inputs = self._shapes.inputs(batch, group)
            real = sum(len(row.tokens) for row in group)
            self.graph_counts.count("embed", batch.width, real, inputs["input_ids"].numel())
            output = self.runtime.run(inputs)[0][0].cpu().numpy()
            for row, values in zip(group, output, strict=False):
                is_by_token = values.ndim == 2
                pooled = values[: len(row.tokens)] if is_by_token else values[None]
                results[row.slot] = Result(pooled=pooled)
        return lambda: [results[row.slot] for row in rows]

    def set_adapter(self, index: int, path: str | None) -> None:
        raise UnsupportedError("A pooling model takes no LoRA adapters.")

    def clear_cache(self, blocks: list[int] | None = None) -> None:
        """A pooling model keeps nothing between calls."""

    def close(self) -> None:
        self.runtime.close()

    def _padding_call(self, bucket: Bucket) -> Callable[[], object]:
        inputs = self._shapes.inputs(Batch(bucket.batch, bucket.width), [])
        return lambda: self.runtime.run(inputs)[0][0].cpu()


def _bucket(batch: Batch) -> Bucket:
    return Bucket("embed", batch.rows, batch.width)
