"""Decides how a part's graphs attend, and declares the fallbacks to the plainer forms."""

from __future__ import annotations

import functools

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.protocol import OwnFallback
from vllm_neuron.frameworks.static.graph.prepare import prepared_meta_model
from vllm_neuron.machine import interpreter
from vllm_neuron.model.architecture import attends_itself

COPIED_CACHE, DENSE_ATTENTION = "copied cache", "dense attention"
# Sizing asks this often of the same shared model.
_attends_itself = functools.lru_cache(maxsize=4)(attends_itself)


def has_own_attention(spec: GraphSpec) -> bool:
    """Whether the model attends in its own code, which needs every row's keys in one tensor."""
    return has_older_attention(spec) or _attends_itself(prepared_meta_model(spec))


def has_older_attention(spec: GraphSpec) -> bool:
    """Whether the child's transformers has such code for this model, unlike the one here."""
    if not interpreter.chosen() or spec.newer_transformers:
        return False
    return spec.model.config["model_type"] in installed.current().own_attention_types


def decodes_over_pages(spec: GraphSpec) -> bool:
    """Whether decodes use the paged backend. CPU mode's dense one is a fused operator."""
    if spec.cpu or spec.is_tower or not spec.task.generates or DENSE_ATTENTION in spec.fallbacks:
        return False
    # An adapter changes how each row expands a latent, and a page does not know its row's.
    expands_by_row = spec.lora and "kv_lora_rank" in spec.model.config
    return not (expands_by_row or has_own_attention(spec))


def divides_cache(spec: GraphSpec) -> bool:
    """Whether cores that would hold copies of one cache each hold some positions of every block."""
    is_asked = spec.divides_cache and spec.tp > 1 and COPIED_CACHE not in spec.fallbacks
    return is_asked and not spec.plain_graphs and decodes_over_pages(spec)


FALLBACKS = (
    OwnFallback(
        COPIED_CACHE,
        "Cores that share a key head each hold all of its cache, so fewer tokens fit.",
        divides_cache,
        changes="cache",
    ),
    OwnFallback(
        DENSE_ATTENTION,
        "Every row of a decode reads as much of the cache as the longest, so one long conversation "
        "slows the others down.",
        decodes_over_pages,
    ),
)
