"""Chooses a paged cache's groups, and counts the blocks that a sequence takes in them.

vLLM keeps a block table for each group. In a group whose layers attend to a window or a chunk, it
frees the blocks that the sequence has left behind.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.compat import versions
from vllm_neuron.core.windows import kept_localities
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.architecture import is_recurrent
from vllm_neuron.model.locality import Locality
from vllm_neuron.settings import step_tokens

_ONE_FULL_GROUP = (Locality(),)


def with_groups(spec: Spec, user_args: Mapping[str, Any]) -> Spec:
    """Returns the Spec with its cache's groups. They change how many bytes a block takes."""
    if not spec.paging:
        return spec
    if may_free_blocks(user_args):
        grouped = _with(spec, frameworks.get(spec.framework).cache_groups(spec.target))
        # A recurrent state cannot go back by a block, so a sequence would often have to start over.
        if _saves_blocks(grouped) and _suits_vllm(grouped) and not is_recurrent(spec.model):
            return grouped
    return _with(spec, _ONE_FULL_GROUP)


def require_possible(spec: Spec, user_args: Mapping[str, Any]) -> None:
    """A stored build brings its own groups, which these settings may rule out."""
    if spec.frees_blocks and not (may_free_blocks(user_args) and _suits_vllm(spec)):
        raise UnsupportedError(
            "The compiled graphs keep only each layer's window, which needs vLLM's hybrid cache "
            "manager. That is off with this release of vLLM and these flags. Compile again with "
            "--disable-hybrid-kv-cache-manager."
        )


def may_free_blocks(user_args: Mapping[str, Any]) -> bool:
    if versions.IS_V0 or user_args.get("disable_hybrid_kv_cache_manager"):
        return False
    if versions.RELEASE < (0, 17) and user_args.get("kv_offloading_size"):
        return False  # Its connector takes only one group.
    # In these releases, an event does not say which group its block is in.
    return not (versions.RELEASE < (0, 24) and user_args.get("kv_events_config"))


def peak_blocks(spec: Spec, user_args: Mapping[str, Any], length: int) -> int:
    """Returns the most blocks that one sequence holds on its way to ``length`` tokens.

    vLLM refuses to start with fewer for its longest sequence. The null block is not counted.
    """
    size = spec.block_size
    # vLLM frees a block only once the steps that read it have come back.
    in_flight = spec.steps_in_flight if spec.stages else 2
    new = in_flight * step_tokens.budget(spec, user_args)

    def blocks(kept: Locality) -> int:
        if kept.window:  # A window need not begin where a block does.
            return -(-min(kept.window - 1 + new, length) // size) + 1
        return -(-min(kept.chunk + new if kept.chunk else length, length) // size)

    return sum(map(blocks, kept_localities(spec)))


def resting_blocks(spec: Spec, length: int) -> int:
    """Returns the most blocks that a sequence holds while it decodes, up to ``length`` tokens."""
    size, whole = spec.block_size, -(-length // spec.block_size)

    def blocks(kept: Locality) -> int:
        if kept.window:
            return -(-(kept.window + spec.lookahead) // size) + 1
        return -(-(kept.chunk + spec.lookahead + 1) // size) if kept.chunk else whole

    return sum(min(blocks(each), whole) for each in kept_localities(spec))


def _with(spec: Spec, groups: tuple[Locality, ...]) -> Spec:
    assert spec.paging
    return replace(spec, paging=replace(spec.paging, groups=groups))


def _saves_blocks(spec: Spec) -> bool:
    return any(0 < each.size < spec.max_len for each in kept_localities(spec))


def _suits_vllm(spec: Spec) -> bool:
    kinds = set(kept_localities(spec))
    # vLLM's search for a cached prefix takes every chunk to begin with a block.
    if any(each.chunk % spec.block_size for each in kinds):
        return False
    # 0.13 can combine only one kind of window with full attention.
    is_simple = len(kinds) == 1 or (len(kinds) == 2 and Locality() in kinds)
    return is_simple or versions.RELEASE >= (0, 16)
