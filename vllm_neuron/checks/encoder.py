"""The part of the check at start that compares a compiled tower with the host's.

Some towers have a single graph, so they cannot be compared with themselves as a decoder is. They
are small enough for the host to be their reference.
"""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from vllm_neuron.checks.probe import TOLERANCES, CheckReport
from vllm_neuron.device.interface import Device, Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import DeviceLostError
from vllm_neuron.towers.base import Inputs
from vllm_neuron.towers.registry import tower_of

_COMPARISON = "the tower and the host's"


def check(device: Device, host_tower: Device, spec: Spec, report: CheckReport) -> None:
    """Adds what it finds to the report. A wrong output or a failed graph is not raised."""
    started, samples = time.monotonic(), tower_of(spec.model).samples(spec.max_len)
    expected = _encoded(host_tower, samples[0])
    try:
        try:
            outputs = [_encoded(device, each) for each in samples]
        except DeviceLostError:  # The child may have been killed from outside.
            outputs = [_encoded(device, each) for each in samples]
    except (IndexError, RuntimeError) as error:
        report.tower_fault = f"running its tower failed ({error})"
    else:
        _judge(outputs, expected, TOLERANCES[spec.dtype], report)
    device.graph_counts.take()  # These calls served no request, so they stay out of the metrics.
    report.seconds += time.monotonic() - started


def _judge(outputs: list[Any], expected: Any, tolerance: float, report: CheckReport) -> None:
    if not all(np.isfinite(each).all() for each in outputs):
        report.tower_fault = "its tower's outputs are not finite"
        return
    difference = max(_difference(each[-len(expected) :], expected) for each in outputs)
    report.differences[_COMPARISON] = difference
    if not difference <= tolerance:
        report.tower_fault = (
            f"{_COMPARISON} disagree by {difference:.2g}, where {tolerance:g} is allowed"
        )


def _difference(vectors: Any, expected: Any) -> float:
    """Takes the median over the tokens, because rounding moves a few of them a long way."""
    spread = np.maximum(expected.std(1), 1e-30)
    return float(np.median((vectors - expected).std(1) / spread))


def _encoded(tower: Device, inputs: Inputs) -> Any:
    return np.array(tower.submit([Row.to_encode(inputs)])()[0].encoded)
