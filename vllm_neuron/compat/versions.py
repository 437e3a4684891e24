"""Which release of vLLM is installed, and how the releases' configurations differ."""

from __future__ import annotations

import importlib
import logging
from contextlib import suppress
from typing import Any

from packaging.version import Version
from vllm.version import __version__

from vllm_neuron.compat.releases import verdict
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError

RELEASE = Version(__version__).release[:3]
IS_V0 = RELEASE < (0, 10)


def require_supported() -> None:
    if warning := verdict(__version__):
        logging.getLogger(__name__).warning(warning)


def argument_parser() -> Any:
    module = importlib.import_module("vllm.utils" if IS_V0 else "vllm.utils.argparse_utils")
    return module.FlexibleArgumentParser


def error_class() -> Any:
    """Returns the class that holds the ``message`` of a server's error."""
    if IS_V0:
        return importlib.import_module("vllm.entrypoints.openai.protocol").ErrorResponse
    for package in "serve.engine", "openai.engine":
        with suppress(ImportError, AttributeError):
            return importlib.import_module(f"vllm.entrypoints.{package}.protocol").ErrorInfo
    return importlib.import_module("vllm.entrypoints.openai.protocol").ErrorInfo


def replica_index(parallel: Any) -> int:
    """Returns which data-parallel replica this is.

    The rank would not do: from 0.14 on, it is 0 in each replica of a dense model.
    """
    return int(getattr(parallel, "data_parallel_index", parallel.data_parallel_rank))


def set_scheduler_limits(scheduler: Any, spec: Spec, budget: int, is_chunked: bool) -> None:
    scheduler.max_num_seqs = spec.slots
    scheduler.max_num_batched_tokens = budget
    scheduler.enable_chunked_prefill = is_chunked
    if spec.takes_media:  # We keep the towers' vectors ourselves, so vLLM need not ration them.
        vectors = max(spec.max_len, spec.model.encoder_positions) * spec.slots
        scheduler.encoder_cache_size = scheduler.max_num_encoder_input_tokens = vectors
    if IS_V0:
        scheduler.max_model_len = spec.max_len
        scheduler.chunked_prefill_enabled = is_chunked
    # 0.35 derives this before the platform is asked; a longer prompt would wait for ever.
    if getattr(scheduler, "max_num_scheduled_tokens", None) is not None:
        scheduler.max_num_scheduled_tokens = budget
    # 0.35 admits this many requests, and has checked it only against its own max_num_seqs.
    if getattr(scheduler, "max_num_active_seqs", None):
        scheduler.max_num_active_seqs = min(scheduler.max_num_active_seqs, spec.slots)


def fit_v0_scheduler(config: Any, is_chunked: bool) -> None:
    """Refuses or switches off the combinations that 0.9.2's scheduler gets wrong."""
    has_priorities = config.scheduler_config.policy == "priority"
    if is_chunked and (has_priorities or config.speculative_config):
        lost = "ignores priorities" if has_priorities else "cannot speculate"
        raise UnsupportedError(
            f"vLLM 0.9.2 {lost} under --enable-chunked-prefill. Remove that flag, or upgrade vLLM."
        )
    if has_priorities:  # vLLM would preempt a sequence before it has processed its last token.
        config.model_config.use_async_output_proc = False
