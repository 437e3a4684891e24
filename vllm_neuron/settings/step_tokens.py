"""Chooses how many tokens vLLM's scheduler may put in one step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vllm_neuron.compat import versions
from vllm_neuron.device.spec import Spec

# A step may hold more than one chunk, so that several short prompts can share it.
_FEWEST_BY_DEFAULT = 512
# vLLM's largest default for the tokens in a step on a GPU. If images may not be split, vLLM wants
# room in a step for the largest that the processor can make, even one that max_model_len rules out.
_WHOLE_IMAGE_BUDGET = 16384


def is_chunked(spec: Spec, user_args: Mapping[str, Any]) -> bool:
    """Whether a prompt may be spread over several steps."""
    return bool(spec.paging and user_args.get("enable_chunked_prefill", not versions.IS_V0))


def fewest(spec: Spec, user_args: Mapping[str, Any]) -> int:
    """Returns the smallest budget with which every request can be scheduled."""
    decode_tokens = spec.slots * (1 + spec.lookahead)
    if is_chunked(spec, user_args):
        return decode_tokens
    if not spec.task.generates:
        return spec.max_len * spec.slots
    # vLLM wants room in a step for as many tokens as an encoder makes.
    return max(spec.max_len + decode_tokens, spec.model.encoder_positions)


def budget(spec: Spec, user_args: Mapping[str, Any]) -> int:
    """Returns vLLM's ``max_num_batched_tokens``. The default gives way to flags that need more."""
    default = user_args.get("max_num_scheduled_tokens", 0)
    if spec.takes_media and user_args.get("disable_chunked_mm_input"):
        default = max(
            default, spec.max_len + spec.slots * (1 + spec.lookahead), _WHOLE_IMAGE_BUDGET
        )
    if spec.paging and is_chunked(spec, user_args):
        default = max(default, spec.paging.chunk, _FEWEST_BY_DEFAULT)
    return int(max(user_args.get("max_num_batched_tokens", default), fewest(spec, user_args)))
