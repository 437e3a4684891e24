"""Which vLLM this is, and how its configuration differs."""

from __future__ import annotations

import logging
from typing import Any

from packaging.version import Version
from vllm.version import __version__

from vllm_neuron.compat.releases import verdict
from vllm_neuron.device.spec import Spec

RELEASE = Version(__version__).release[:3]
IS_V0 = RELEASE < (0, 10)


def require_supported() -> None:
    if warning := verdict(__version__):
        logging.getLogger(__name__).warning(warning)


def set_scheduler_limits(scheduler: Any, spec: Spec, budget: int, is_chunked: bool) -> None:
    scheduler.max_num_seqs = spec.slots
    scheduler.max_num_batched_tokens = budget
    scheduler.enable_chunked_prefill = is_chunked
    if IS_V0:
        scheduler.max_model_len = spec.max_len
        scheduler.chunked_prefill_enabled = is_chunked
    # 0.35 derives this before the platform is asked; a longer prompt would wait for ever.
    if getattr(scheduler, "max_num_scheduled_tokens", None) is not None:
        scheduler.max_num_scheduled_tokens = budget
