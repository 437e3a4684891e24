"""Decides which kinds of layer get tables for LoRA adapters, if the user has not listed them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import AdapterError
from vllm_neuron.model import peft
from vllm_neuron.settings.checkpoint import adapter_folder

logger = logging.getLogger(__name__)

# Whoever sets one of these flags has adapters for those layers.
_ASKED_BY = {
    "enable_lora_embedding_modules": (peft.EMBEDDING, peft.HEAD),
    "enable_mixed_moe_lora_format": (peft.EXPERTS,),
    "max_expert_lora_rank": (peft.EXPERTS,),
}


def target_modules(spec: Spec, user_args: Mapping[str, Any]) -> list[str] | None:
    """Returns the projections and whatever else the flags or the adapters named at start need.

    None means the projections alone.
    """
    kinds = {kind for flag, asked in _ASKED_BY.items() if user_args.get(flag) for kind in asked}
    for name, path in {**user_args.get("lora_modules", {}), **spec.preloaded_adapters}.items():
        try:
            layers = peft.adaptable(spec.model, None)
            kinds |= peft.lacking_kinds(adapter_folder(name, path, spec), layers)
        except AdapterError as error:  # A machine that only compiles need not have the adapters.
            logger.warning(
                "%s The graphs get no further tables for it. If it changes the embedding, the head "
                "or experts, name those in --lora-target-modules.",
                error,
            )
    if not kinds:
        return None
    logger.info("LoRA gets tables for %s, beside the projections.", ", ".join(sorted(kinds)))
    return sorted({peft.PROJECTIONS, *kinds})
