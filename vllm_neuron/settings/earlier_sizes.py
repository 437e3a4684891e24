"""The sizes that our first release chose, so that the builds which it stored are still used.

Sizes are part of a build's key, and those that the user does not set follow from the memory
estimate. The first release's estimate was rougher than the current one. Its arithmetic is kept here
as it was, faults included, and must not follow later changes.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron.builds.opening import is_built
from vllm_neuron.device.spec import Paging, Spec
from vllm_neuron.frameworks.memory import Estimator
from vllm_neuron.settings import fitting, places
from vllm_neuron.settings.checkpoint import already_downloaded

logger = logging.getLogger(__name__)

_BLOCK = 32
_CHUNK = 512


def fits(spec: Spec, budget: int) -> bool:
    """Whether the first release judged that every slot fits at its full length."""
    return spec.slots * spec.max_len <= _tokens_within(spec, {}, budget)


def size(spec: Spec, given: Mapping[str, Any], is_paged: bool, budget: int) -> Spec | None:
    """Returns the Spec as the first release sized it, or None if it refused to start."""
    max_tokens = _tokens_within(spec, given, budget)
    if not (is_paged and "num_gpu_blocks_override" in given):
        smaller = list(fitting.halvings(spec, "max_model_len" in given, "max_num_seqs" in given))
        spec = next(
            (each for each in smaller if each.slots * each.max_len <= max_tokens), smaller[-1]
        )
    if not is_paged:
        return spec if spec.slots * spec.max_len <= max_tokens else None
    block = given.get("block_size", _BLOCK)
    per_sequence = -(-(spec.max_len + spec.lookahead) // block)
    least, plenty = (count + 1 + count // 99 for count in (per_sequence, per_sequence * spec.slots))
    blocks = given.get("num_gpu_blocks_override", min(plenty, max_tokens // block))
    chunk = min(given.get("max_num_batched_tokens", max(_CHUNK, 2 * spec.slots)), spec.max_len)
    is_valid = least <= blocks <= max_tokens // block
    return replace(spec, paging=Paging(block, blocks, chunk)) if is_valid else None


def is_kept(earlier: Spec, today: Spec | None, download_dir: str | None) -> bool:
    """Whether to keep the earlier sizes, because they are built and the current ones are not.

    ``today`` has the current sizes, and is None if the current estimate refuses the model.
    """
    if earlier == today:
        return False
    caches = places.read()
    model = already_downloaded(earlier.model, download_dir)  # A key can cover the model's files.
    if not is_built(replace(earlier, model=model), caches):
        return False
    return not (today and is_built(replace(today, model=model), caches))


def explain(earlier: Spec, today: Spec | None) -> None:
    logger.warning(
        "Keeping %s, because a cache has that build. Without it, %s. If the model fails to load "
        "for lack of memory, pass a lower --max-model-len or --max-num-seqs.",
        _describe(earlier),
        f"the choice would be {_describe(today)}" if today else "the memory estimate would refuse",
    )


def _describe(spec: Spec) -> str:
    text = f"max_model_len={spec.max_len} and max_num_seqs={spec.slots}"
    if spec.paging:
        text += f" over {spec.num_blocks} cache blocks"
    if spec.speculation and spec.speculation.draft:
        text += " with a fused draft" if spec.is_fused else " with a separate draft"
    return text


def _tokens_within(spec: Spec, given: Mapping[str, Any], budget: int) -> int:
    """Returns how many tokens of cache fit beside the weights, by the first release's estimate."""
    estimates = [each.first_release_estimate(spec) for each in Estimator(spec).holdings]
    weights = sum(each for each, _ in estimates) // spec.tp
    per_token = sum(each for _, each in estimates)
    spare = max(budget - weights, 0)
    return int(min(spare, given.get("kv_cache_memory_bytes") or spare) // per_token)
