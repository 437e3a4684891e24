"""The two spellings of RoPE's settings in config.json.

transformers 4 has ``rope_theta`` and ``rope_scaling``. transformers 5 has ``rope_parameters``,
which holds both, and may hold them once for each kind of layer. Model cards use either.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

KEYS = "rope_theta", "rope_scaling", "rope_parameters"
# These settings belong to one kind of scaling, and go when another kind takes its place.
_OF_SCALING = frozenset(
    """
    type rope_type factor original_max_position_embeddings attention_factor beta_fast beta_slow
    mscale mscale_all_dim truncate low_freq_factor high_freq_factor short_factor long_factor
    """.split()
)
# Long contexts are for the layers that see all of them.
_SCALED_LAYERS = "full_attention"


def kind_of(rope: Mapping[str, Any] | None) -> str:
    rope = rope or {}
    return str(rope.get("rope_type") or rope.get("type") or "default")


def is_by_layer(rope: Mapping[str, Any] | None) -> bool:
    return any(isinstance(value, dict) for value in (rope or {}).values())


def rescaled(old: Mapping[str, Any] | None, new: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the ``rope_parameters`` that result from laying ``new`` over ``old``.

    Settings that name a kind of scaling replace the old scaling, and others only amend it. The base
    frequency, and whatever else is no part of a scaling, stays unless ``new`` gives it.
    """
    old, new = dict(old or {}), dict(new or {"rope_type": "default"})
    if is_by_layer(old) or is_by_layer(new):
        by_layer = new if is_by_layer(new) else {_SCALED_LAYERS: new}
        kept = old if is_by_layer(old) else {}
        return kept | {kind: rescaled(kept.get(kind), each) for kind, each in by_layer.items()}
    if "type" in new or "rope_type" in new:
        old = {key: value for key, value in old.items() if key not in _OF_SCALING}
    return old | new


def changed(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the RoPE keys to set in ``config``, so that neither spelling hides ``changes``."""
    result = {key: changes[key] for key in KEYS if key in changes}
    scaling, parameters = config.get("rope_scaling"), config.get("rope_parameters")
    if "rope_parameters" in changes:
        base = rescaled(parameters, scaling) if scaling else parameters
        parameters = result["rope_parameters"] = rescaled(base, changes["rope_parameters"])
        if scaling:
            result.setdefault("rope_scaling", None)
    elif "rope_scaling" in changes:
        new = changes["rope_scaling"]
        if is_by_layer(parameters) or kind_of(parameters) != "default":
            parameters = result["rope_parameters"] = rescaled(parameters, new)
            result["rope_scaling"] = None
        elif new:
            result["rope_scaling"] = rescaled(scaling, new)
    if parameters and changes.get("rope_theta"):
        result["rope_parameters"] = rescaled(parameters, {"rope_theta": changes["rope_theta"]})
    return result
