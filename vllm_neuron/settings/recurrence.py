"""Switches off what a model with recurrent layers cannot have. Neither changes any answer."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from vllm_neuron.device.spec import Spec
from vllm_neuron.model.architecture import has_recurrent_layers, shared_meta_model
from vllm_neuron.model.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


def is_recurrent(checkpoint: Checkpoint) -> bool:
    return checkpoint.task.generates and has_recurrent_layers(shared_meta_model(checkpoint))


def without_speculation(spec: Spec, config: Any) -> Spec:
    """Drops speculation from the Spec and from vLLM's ``config``, if either model is recurrent."""
    draft = spec.speculation and not spec.is_eagle and spec.speculation.draft
    if config.speculative_config and (is_recurrent(spec.model) or (draft and is_recurrent(draft))):
        logger.warning("Speculation is off: a recurrent layer cannot take a rejected draft back.")
        config.speculative_config = None
        return replace(spec, speculation=None)
    return spec


def without_prefix_caching(spec: Spec, cache_config: Any) -> None:
    if cache_config.enable_prefix_caching and is_recurrent(spec.model):
        logger.warning(
            "Prefix caching is off: a cached prefix has no recurrent state to go with it."
        )
        cache_config.enable_prefix_caching = False
        # vLLM has already derived these for a cache of states, and would refuse them without one.
        cache_config.mamba_block_size, cache_config.mamba_cache_mode = None, "none"
