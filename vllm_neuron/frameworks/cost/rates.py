"""The work of one call on one core, and the two sets of rates that turn it into time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

_GB, _TFLOP = 1e9, 1e12


@dataclass(frozen=True)
class Work:
    """What one core does in one call of a graph."""

    streamed_bytes: float = 0  # What it reads in order, such as the weight of a product.
    gathered_weight_bytes: float = 0  # The picked experts, and the rows of embeddings.
    gathered_cache_bytes: float = 0  # The cache's blocks and states that it reads or writes.
    weight_flops: float = 0  # In 16-bit products with a weight.
    attention_flops: float = 0  # In all other 16-bit products.
    float32_flops: float = 0
    layers: int = 0
    collectives: int = 0
    sent_bytes: float = 0  # What it sends to other cores, if they form a ring.
    cores: int = 1  # How many cores run the call together.
    stages: int = 1  # In a pipeline, the work is divided among this many calls in a row.


@dataclass(frozen=True)
class Rates:
    """How fast a core works. Rates are in bytes or floating-point operations a second."""

    name: str
    streaming: float
    weight_gathers: float
    cache_gathers: float
    weight_products: float
    attention_products: float
    float32_products: float
    links: float = math.inf
    collective_ms: float = 0
    layer_ms: float = 0  # For a layer's small operators, which are not counted one by one.
    # The least that a call takes, by its number of cores. They all wait for each other first.
    barrier_ms: tuple[tuple[int, float], ...] = ((1, 0),)
    queued_barrier_ms: float = 0  # The most of that wait which is added to a longer call.

    def ms(self, work: Work) -> float:
        """Reading and multiplying overlap. Nothing overlaps with a collective."""
        reading = (
            work.streamed_bytes / self.streaming
            + work.gathered_weight_bytes / self.weight_gathers
            + work.gathered_cache_bytes / self.cache_gathers
        )
        multiplying = (
            work.weight_flops / self.weight_products
            + work.attention_flops / self.attention_products
            + work.float32_flops / self.float32_products
        )
        busy = 1e3 * (max(reading, multiplying) + work.sent_bytes / self.links)
        busy += work.collectives * self.collective_ms + work.layers * self.layer_ms
        cores, waits = zip(*self.barrier_ms, strict=True)
        barrier = float(np.interp(work.cores, cores, waits))
        return max(work.stages * barrier, busy + work.stages * min(barrier, self.queued_barrier_ms))


# AWS's architecture pages give a chip of two cores 820 GiB/s and 190 TFLOP/s, or a quarter of that
# in float32. No device reaches these rates, and they leave the links out. They show what a graph
# wastes.
NOMINAL = Rates(
    name="nominal",
    streaming=410 * 2**30,
    weight_gathers=410 * 2**30,
    cache_gathers=410 * 2**30,
    weight_products=95 * _TFLOP,
    attention_products=95 * _TFLOP,
    float32_products=95 * _TFLOP / 4,
)

# foxl-ai/kiln measured these on Trn1 with SDK 2.32. The remarks name the sections of its
# docs/neuron-notes.md at fc21e10, or its files in bench/results/ at a04d1fa.
MEASURED = Rates(
    name="measured",
    streaming=227 * _GB,  # A chain of products, in "Decode at scale".
    weight_gathers=60 * _GB,  # Our estimate from its step of Qwen3-30B-A3B.
    cache_gathers=100 * _GB,  # From its results for Qwen3-0.6B.
    # These three are from "The attention kernels against their floors". Attention ran at 11 to 21.
    weight_products=82 * _TFLOP,
    attention_products=16 * _TFLOP,
    float32_products=82 * _TFLOP / 5.2,
    links=46 * _GB,  # An all-reduce on 32 cores took 0.044 ms for each MiB: "Expert parallelism".
    collective_ms=0.02,  # From 0.01 to 0.03, in "MoE expert gathers".
    layer_ms=0.1,  # We fitted this to its steps of Qwen3-0.6B on one core.
    barrier_ms=((1, 0.1), (2, 0.15), (8, 2.5), (16, 3.8), (32, 5.1)),  # "Collectives across chips".
    queued_barrier_ms=0.8,  # "The runtime's per-execution barrier".
)
