"""Decides whether to compile the fused graph, which holds a draft model and its target."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.settings import cache, memory_budget

logger = logging.getLogger(__name__)

_NO_ROOM = "a fused graph's own copy of both models would not fit"


def decide(spec: Spec, user_args: Mapping[str, Any]) -> Spec:
    """Returns the Spec with fused speculation on, if that is possible and not turned off."""
    asked = user_args["override_neuron_config"].get("enable_fused_speculation")
    if not spec.speculation or spec.is_eagle or asked is False:
        return spec
    fused = replace(spec, speculation=replace(spec.speculation, fused=True))
    obstacle = frameworks.describe(fused).why_not_fused
    if not obstacle and not _has_room(fused, user_args):
        obstacle = _NO_ROOM
    if obstacle and asked:
        raise UnsupportedError(
            f"enable_fused_speculation cannot be honoured: {obstacle}. Remove it."
        )
    if obstacle and spec.speculation.draft:
        logger.info("The draft and the target run in turn, not fused: %s.", obstacle)
    return spec if obstacle else fused


def _has_room(fused: Spec, user_args: Mapping[str, Any]) -> bool:
    wanted = cache.with_default_slots(fused, user_args)
    return memory_budget.MemoryBudget(wanted, cache.budget(fused, user_args)).fits(wanted)
