"""The part of the check at start that compares a compiled vision tower with the host's.

Some towers have a single graph, so they cannot be compared with themselves as a decoder is. They
are small enough for the host to be their reference.
"""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from vllm_neuron.checks.startup import TOLERANCES, CheckReport
from vllm_neuron.device.interface import Device, Mode, Outputs, Row
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import DeviceLostError
from vllm_neuron.model.vision import QWEN_FRAMES, Vision

_COMPARISON = "the vision tower and the host's"
_TOKENS_A_SIDE = 8  # The host's time grows with the picture.
_WAVES = 6


def check(device: Device, host_tower: Device, spec: Spec, report: CheckReport) -> None:
    """Adds what it finds to the report. A wrong output or a failed graph is not raised."""
    started, vision = time.monotonic(), Vision.of(spec.model)
    images = _images(vision, spec.max_len)
    expected = _encoded(host_tower, images[0])
    try:
        try:
            outputs = [_encoded(device, image) for image in images]
        except DeviceLostError:  # The child may have been killed from outside.
            outputs = [_encoded(device, image) for image in images]
    except (IndexError, RuntimeError) as error:
        report.tower_fault = f"running its vision tower failed ({error})"
    else:
        _judge(outputs, expected, TOLERANCES[spec.dtype], report)
    device.graph_counts.take()  # These calls served no request, so they stay out of the metrics.
    report.seconds += time.monotonic() - started


def _judge(outputs: list[Any], expected: Any, tolerance: float, report: CheckReport) -> None:
    if not all(np.isfinite(each).all() for each in outputs):
        report.tower_fault = "its vision tower's outputs are not finite"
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


def _encoded(tower: Device, image: dict[str, Any]) -> Any:
    row = Row(0, 0, [], Outputs.POOLED, mode=Mode.ENCODE_IMAGE, image=image)
    return np.array(tower.submit([row])()[0].pooled)


def _images(vision: Vision, max_len: int) -> list[dict[str, Any]]:
    """Returns inputs like a processor's. Each ends with the same tokens as the first."""
    if vision.tile_side:  # Several tiles may take another graph than one does.
        tile = _picture(vision.tile_side)
        return [{"pixel_values": tile}, {"pixel_values": np.stack([-tile, tile])}]
    tokens = min(_TOKENS_A_SIDE, math.isqrt(min(max_len, vision.most_tokens)))
    patches, side = tokens * vision.merge, vision.patch_side
    picture = _picture(patches * side)
    if not vision.rotary_axes:
        return [{"pixel_values": picture}]
    # Qwen lists the patches token by token, each with its colours, frames and pixels.
    axis = tokens, vision.merge, side
    listed = picture.reshape(3, *axis, *axis).transpose(1, 4, 2, 5, 0, 3, 6)
    frames = listed.reshape(patches**2, 3, 1, -1).repeat(QWEN_FRAMES, 2)
    grid = np.array([1, patches, patches])
    return [{"pixel_values": frames.reshape(patches**2, -1), "image_grid_thw": grid}]


def _picture(side: int) -> Any:
    """Returns [3, side, side] of coloured waves, which are more like a photo than noise is."""
    across, down, phase = np.random.default_rng(0).uniform(-20, 20, (3, _WAVES, 3, 1, 1))
    points = np.linspace(0, 1, side)
    waves = np.sin(across * points + down * points[:, None] + phase)
    return np.tanh(waves.sum(0)).astype(np.float32)
