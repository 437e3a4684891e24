"""Rewrites the settings that are written for AWS's plugin into those that do the same job here."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from vllm_neuron.errors import UnsupportedError, require_known
from vllm_neuron.frameworks.compiler.jobs import WORKER_COUNT
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.settings import framework, paging
from vllm_neuron.settings.overrides import fold_into_flags

logger = logging.getLogger(__name__)

CHUNKING = "chunked_prefill_config"
# These keys of chunked_prefill_config tune graphs and a kernel that NxDI no longer builds.
_CHUNK_TUNING = "kernel_q_tile_size", "kernel_kv_tile_size", "tkg_model_enabled"
# With chunked_prefill_config, NxDI packs all sequences into one row, and these keys count rows.
_ROW_COUNTS = "batch_size", "max_batch_size", "tkg_batch_size", "kv_cache_batch_size"
# This key of the user's arguments says that the overrides were written for one of AWS's libraries,
# even if all their keys have become flags.
HAS_LIBRARY_KEYS = "has_library_keys"
_TOWERS = "text_neuron_config", "vision_neuron_config"


def translate(overrides: dict[str, Any], user_args: dict[str, Any]) -> None:
    """Moves what the overrides say about the scheduler into ``user_args``. It edits both."""
    _refuse_towers(overrides)
    if overrides.keys() - {WORKER_COUNT}:
        user_args[HAS_LIBRARY_KEYS] = True
    _fold_chunking(overrides, user_args)
    if user_args.get("enable_chunked_prefill") and user_args.get("enable_prefix_caching") is False:
        # The blocks are for the chunks, so this key does not ask for prefix caching here.
        overrides.pop("is_block_kv_layout", None)
    fold_into_flags(overrides, user_args)
    if user_args.get("max_num_seqs") == 1 and overrides.get("is_continuous_batching") is False:
        del overrides["is_continuous_batching"]  # With one slot the graphs are the same.
    _respell_top_k(overrides)
    _prefer_eagle_to_paging(overrides, user_args)
    _add_reserved_blocks(user_args)


def _refuse_towers(overrides: dict[str, Any]) -> None:
    if keys := [key for key in _TOWERS if key in overrides]:
        raise UnsupportedError(
            f"override_neuron_config has {' and '.join(keys)}, for NxDI's image models, which are "
            "not used here. Remove that setting to serve images on static graphs. To serve only "
            "text on NxDI, move the keys of text_neuron_config up a level, and pass "
            """--limit-mm-per-prompt '{"image": 0}'."""
        )


def _fold_chunking(overrides: dict[str, Any], user_args: dict[str, Any]) -> None:
    """Turns chunked_prefill_config into vLLM's flags. Our chunks run as prefills after a prefix."""
    if (config := overrides.get(CHUNKING)) is None:
        return
    del overrides[CHUNKING]
    if not isinstance(config, dict):
        raise UnsupportedError(f"{CHUNKING} must be a dictionary, not {config!r}.")
    require_known(config, ("max_num_seqs", *_CHUNK_TUNING), CHUNKING)
    if user_args.get("enable_chunked_prefill") is False:
        raise UnsupportedError(f"{CHUNKING} contradicts --no-enable-chunked-prefill. Remove one.")
    user_args["enable_chunked_prefill"] = True
    for key in _ROW_COUNTS:
        if overrides.get(key) == 1:
            del overrides[key]
    overrides.pop("is_continuous_batching", None)  # AWS turns it off for that single row.
    if sequences := config.get("max_num_seqs"):
        if user_args.get("max_num_seqs", sequences) != sequences:
            logger.warning(
                "%s.max_num_seqs=%s takes the place of max_num_seqs=%s.",
                CHUNKING, sequences, user_args["max_num_seqs"],
            )  # fmt: skip
        user_args["max_num_seqs"] = sequences
    if longest := overrides.get("max_context_length"):
        user_args.setdefault("max_num_batched_tokens", longest)
    unused = [key for key in _CHUNK_TUNING if key in config]
    logger.info(
        "%s is served by our own chunked prefill, which runs each chunk as a prefill after a "
        "cached prefix.%s",
        CHUNKING, f" It has no use for {', '.join(unused)}." if unused else "",
    )  # fmt: skip


def _respell_top_k(overrides: dict[str, Any]) -> None:
    """AWS's guide to vLLM recommends global_top_k, which NxDI spells global_topk."""
    sampler = overrides.get("on_device_sampling_config")
    if isinstance(sampler, dict) and "global_top_k" in sampler:
        sampler.setdefault("global_topk", sampler.pop("global_top_k"))
        logger.info("on_device_sampling_config's global_top_k is read as NxDI's global_topk.")


def needs_static_graphs(user_args: Mapping[str, Any], frameworks: list[str]) -> bool:
    """Whether the user asks for EAGLE-3 with prefix caching, and static graphs may give both."""
    config = user_args.get("speculative_config")
    is_eagle3 = isinstance(config, dict) and config.get("method") == "eagle3"
    is_allowed = STATIC in frameworks and not user_args.get(HAS_LIBRARY_KEYS)
    return is_eagle3 and is_allowed and bool(user_args.get("enable_prefix_caching"))


def _prefer_eagle_to_paging(overrides: dict[str, Any], user_args: dict[str, Any]) -> None:
    """Lets a line for AWS's plugin run NxDI's EAGLE, though ours has no prefix caching.

    Such a line has overrides, or the count of blocks that AWS's plugin needs. Any other line that
    asks for both is refused.
    """
    if not (user_args.get(HAS_LIBRARY_KEYS) or "num_gpu_blocks_override" in user_args):
        return
    speculation = user_args.get("speculative_config") or {}
    is_eagle = overrides.get("enable_eagle_speculation")
    is_eagle = is_eagle or speculation.get("method") in ("eagle", "eagle3")
    if not (speculation and is_eagle and user_args.get("enable_prefix_caching")):
        return
    if needs_static_graphs(user_args, framework.candidates(user_args.get("model_impl"))):
        return
    logger.warning(
        "Prefix caching is off, although it was asked for, because our EAGLE graph cannot read a "
        "paged cache. The answers are the same, but a shared prefix is computed for each request. "
        "If that costs more than EAGLE gains, remove --speculative-config."
    )
    del user_args["enable_prefix_caching"]
    user_args.pop("num_gpu_blocks_override", None)
    overrides.pop("prefix_buckets", None)


def _add_reserved_blocks(user_args: dict[str, Any]) -> None:
    """Adds the blocks that vLLM keeps for itself to a count that holds just one sequence.

    AWS's rule for the count leaves them out, and its plugin adds them. This comes before the flags
    are compared with a stored build, which has the raised count.
    """
    flags = "num_gpu_blocks_override", "block_size", "max_model_len"
    is_chunked = user_args.get("enable_chunked_prefill")
    is_paged = user_args.get("enable_prefix_caching", True) or is_chunked
    if not is_paged or user_args.get("max_num_seqs") != 1 or flags - user_args.keys():
        return
    blocks, block, length = (user_args[flag] for flag in flags)
    usable = -(-length // block)
    if 1 < usable <= blocks < (needed := paging.with_reserve(usable)):
        logger.info(
            "num_gpu_blocks_override is raised from %d to %d, since vLLM keeps some blocks back.",
            blocks, needed,
        )  # fmt: skip
        user_args["num_gpu_blocks_override"] = needed
