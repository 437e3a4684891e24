"""Estimates the times by which the core decides whether to use a draft head."""

from __future__ import annotations

import logging
import math
from dataclasses import replace

from vllm_neuron.core.draft_policy import DraftPolicy, StepTimes
from vllm_neuron.device.buckets import covering, geometric_buckets
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.cost.model import CostModel
from vllm_neuron.frameworks.cost.rates import MEASURED

logger = logging.getLogger(__name__)

# What the host spends on a step and on each of its rows. benchmarks/step_time.py shows as much.
_HOST_MS, _HOST_ROW_MS = 1.5, 0.1
# A call that is not queued behind another waits for the whole barrier.
UNQUEUED = replace(MEASURED, queued_barrier_ms=math.inf)
_LENGTHS = 1024, 8192


def step_times(model: CostModel, rows: int, length: int) -> StepTimes:
    lengths, host = [length] * rows, _HOST_MS + rows * _HOST_ROW_MS
    calls = model.draft(lengths) + model.verify(lengths)
    plain = max(model.decode_ms(lengths), host)
    return StepTimes(rows, length, plain, host + sum(map(UNQUEUED.ms, calls)))


def policy_for(spec: Spec) -> DraftPolicy | None:
    """Returns None if there is no head, or no estimate. A head then drafts in every step."""
    if not spec.has_draft_head or spec.cpu:
        return None
    try:
        model = CostModel(spec)
        times = [
            step_times(model, rows, length)
            for rows in geometric_buckets(1, spec.slots)
            for length in covering(_LENGTHS, spec.max_len)
        ]
    except UnsupportedError as error:
        logger.warning("The draft head drafts for batches of any size. %s", error)
        return None
    return DraftPolicy(times, spec.lookahead)
