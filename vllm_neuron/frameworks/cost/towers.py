"""Runs a tower's graphs on the meta device, and counts their work."""

from __future__ import annotations

import torch

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.cost.operators import OperatorCounter
from vllm_neuron.frameworks.cost.rates import Work
from vllm_neuron.frameworks.static.graph import encoder


class TowerCounter:
    """Every core runs the whole tower, so the number of cores does not matter."""

    def __init__(self, part: GraphSpec) -> None:
        self._encoder = encoder.empty_model(part).to("meta")
        self.tower = self._encoder.tower
        self.buckets = encoder.buckets(self.tower, part)

    def count(self, size: int) -> Work:
        """``size`` is in the unit of the tower's buckets, and need not be one of them."""
        counter = OperatorCounter(self._encoder.parameters(), ())
        with torch.device("meta"), torch.no_grad():
            inputs = self.tower.blank(size)
            with counter:
                self._encoder(**inputs)
        del counter.counts["instructions"]
        return Work(**counter.counts)
