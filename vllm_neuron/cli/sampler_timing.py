"""Times a decode with our exact sampler, and one with the sampler of the plain graphs.

A graph does the same work whatever its rows ask for. On NxDI the graphs differ only in their
samplers and in whether they gather the logits. The plain static graphs have no sampler and other
compiler flags, so there the two times compare whole graphs.
"""

from __future__ import annotations

import statistics
import time
from contextlib import closing
from dataclasses import replace

from vllm_neuron.builds.loader import BuildLoader
from vllm_neuron.device.interface import Device, Outputs, Row
from vllm_neuron.device.spec import PLAIN_GRAPHS, Spec
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.settings import load_options

_CALLS = 15


def decode_ms(device: Device, spec: Spec) -> float:
    """Returns the median time of a decode of all slots, from its launch to its tokens."""

    def run(start: int) -> float:
        blocks = [[slot % spec.num_blocks] * (_CALLS + 1) for slot in range(spec.slots)]
        rows = [Row(slot, start, [2], Outputs.TOKEN, blocks=own) for slot, own in enumerate(blocks)]
        for row in rows:
            row.other_blocks = [row.blocks] * (len(spec.cache_groups) - 1)
        started = time.perf_counter()
        device.submit(rows)()
        return (time.perf_counter() - started) * 1e3

    run(0)
    return statistics.median(run(start + 1) for start in range(min(_CALLS, spec.max_len - 1)))


def of_plain_graphs(spec: Spec) -> dict[str, float | str]:
    """Builds and times the graphs without our sampler. A failure is reported in place of a time."""
    plain = spec.after(PLAIN_GRAPHS)
    variants = {"plain graphs'": plain}
    if spec.framework == NXDI:
        overrides = spec.overrides | {"output_logits": False}
        without_logits = replace(plain, sampling="device", overrides=overrides)
        variants = {"NxDI's": plain, "NxDI's, without logits": without_logits}
    return {name: _time_build(each) for name, each in variants.items()}


def _time_build(spec: Spec) -> float | str:
    try:
        with (
            closing(BuildLoader(replace(load_options.read(), artifacts=None))) as loader,
            closing(loader.open(spec)) as device,
        ):
            return decode_ms(device, spec)
    except (RuntimeError, ValueError) as error:
        return f"not timed: {error}"
