"""The check at start of copies between the device's cache and the host's memory.

They read and write slices of the cache, whose offsets a runtime may ignore.
"""

from __future__ import annotations

import random

import numpy as np

from vllm_neuron.device.interface import BlockCopies, Device, Outputs, Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.model.config import load_config
from vllm_neuron.sampling.types import Logits

BLOCKS_PER_GROUP = 2  # They are neighbours, and so share a copy.
_LAST_BLOCK_TOKENS = 8
# A copy changes no bit, so it must change the logits far less than another prompt does.
_TOLERANCE = 0.01


def first_fault(device: Device, spec: Spec, path: str) -> str | None:
    """Moves a sequence to other blocks through the host's memory at ``path``, and goes on there."""
    groups = len(spec.cache_groups)
    count = min(BLOCKS_PER_GROUP, (spec.num_blocks - 1) // (2 * groups))
    length = (count - 1) * spec.block_size + min(_LAST_BLOCK_TOKENS, spec.block_size)
    length = min(length, spec.max_len - 1)
    low = list(range(1, 1 + count * groups))
    high = list(range(spec.num_blocks - len(low), spec.num_blocks))
    ids, draw = range(load_config(spec.model).vocab_size), random.Random(0)
    moved, other = draw.choices(ids, k=length), draw.choices(ids, k=length)

    def run(blocks: list[int], start: int, tokens: list[int]) -> Logits:
        first, *rest = (blocks[at : at + count] for at in range(0, len(blocks), count))
        row = Row(0, start, tokens, Outputs.LOGITS, blocks=first, other_blocks=rest)
        (result,) = device.submit([row])()
        assert result.logits is not None
        return result.logits.copy()

    def decode(blocks: list[int]) -> Logits:
        return run(blocks, length - 1, moved[-1:])

    run(high, 0, moved)
    expected = decode(high)
    on_host = range(len(low))[::-1]
    device.copy_blocks(BlockCopies(path, list(zip(high, on_host, strict=True)), []))
    for blocks in low, high:
        run(blocks, 0, other)
    untouched = decode(high)
    device.copy_blocks(BlockCopies(path, [], list(zip(low, on_host, strict=True))))
    errors = np.abs(decode(low) - expected).max(), np.abs(decode(high) - untouched).max()
    device.graph_counts.take()  # These calls served no request, so they stay out of the metrics.
    allowed = _TOLERANCE * np.abs(untouched - expected).max()
    if not errors[0] <= allowed:
        return "a sequence that was copied to the host and back gives other logits"
    return None if errors[1] <= allowed else "a copy from the host changes other blocks"
