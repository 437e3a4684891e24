"""Makes a model small, so that a check of its code takes little time whatever the model's size."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.architecture import meta_model
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config

Config = dict[str, Any]

_FEWEST_LAYERS = 2
_MOST_KINDS = 4  # A list with more different values than this numbers the layers.
_VOCABULARY, _INNER_WIDTH, _EXPERTS = 256, 48, 32
_INNER = re.compile(r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|n_inner|dff|hidden_dim")
_KEY_HEADS = re.compile(r".*key_value_heads|.*kv_heads")
# A number below this is no limit that a short prompt would miss.
SMALL_LIMIT = 16
# These never make a model behave differently from some position on. RoPE's settings are among them,
# because support.py and positions.py see to those.
_NO_LIMIT = re.compile(r".*(_id|_ids|_index|position|rope|rotary|theta|layer|vocab|seed).*|top_k")
_WIDTH = re.compile(r"hidden_size|.*_dim|.*_heads|.*_rank|.*intermediate_size.*|.*experts")


def with_few_layers(checkpoint: Checkpoint, fewest: int = _FEWEST_LAYERS) -> Checkpoint:
    """Returns the model with the fewest layers that still include each kind of layer."""
    loaded, config = load_config(checkpoint), dict(checkpoint.config)
    total, kinds = loaded.num_hidden_layers, layer_kinds(checkpoint)
    count = max(fewest, (config.get("first_k_dense_replace") or 0) + 1)
    for each in kinds, *(value for value in loaded.to_dict().values() if _by_layer(value, total)):
        firsts = {json.dumps(kind): each.index(kind) for kind in each}.values()
        count = max(count, max(firsts) + 1 if each is kinds or len(firsts) <= _MOST_KINDS else 0)
    if config.get("num_kv_shared_layers"):  # The layers that share a cache repeat all the kinds.
        config["num_kv_shared_layers"], count = count, 2 * count
    if count >= total:
        return checkpoint
    for key, value in config.items():
        if _by_layer(value, total) or (key == "hybrid_override_pattern" and value):
            config[key] = value[:count]
    if by_layer := config.get("per_layer_config"):
        config["per_layer_config"] = {at: each for at, each in by_layer.items() if int(at) < count}
    config |= dict.fromkeys(_spellings(loaded, "num_hidden_layers"), count)
    return replace(checkpoint, config=config)


def layer_kinds(checkpoint: Checkpoint) -> list[str]:
    """Returns a name for each layer. Layers of one name have the same settings of attention."""
    loaded = load_config(checkpoint)
    types = getattr(loaded, "layer_types", None) or [""] * loaded.num_hidden_layers
    own = {int(at): each for at, each in (checkpoint.config.get("per_layer_config") or {}).items()}
    return [json.dumps([kind, own.get(index)], sort_keys=True) for index, kind in enumerate(types)]


def with_narrow_layers(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the model with a small vocabulary, small MLPs and few experts."""

    def narrowed(key: str, value: int) -> int:
        if "vocab_size" in key:
            return min(value, _VOCABULARY)
        if key.endswith("_experts"):
            return min(value, _EXPERTS)
        if key.endswith("token_id"):
            return min(value, _VOCABULARY - 1)
        return min(value, _INNER_WIDTH) if _INNER.fullmatch(key) else value

    return _changed(checkpoint, narrowed)


def with_few_heads(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the model with a few heads of the same size, and so with a small hidden size."""
    loaded = load_config(checkpoint)
    heads = getattr(loaded, "num_attention_heads", 0)
    if heads <= 4:
        return checkpoint
    # A recurrent layer's heads may have to fill the hidden size too.
    names = "hidden_size", "num_attention_heads", "mamba_n_heads"
    scaled = {key for name in names for key in _spellings(loaded, name)}

    def fewer(key: str, value: int) -> int:
        if _KEY_HEADS.fullmatch(key):
            return 4 if value == heads else min(value, 2)
        if key in ("linear_num_key_heads", "linear_num_value_heads"):
            return int(value * 2 // loaded.linear_num_key_heads)
        return value * 4 // heads if key in scaled else value

    return _changed(checkpoint, fewer)


def possible_limits(checkpoint: Checkpoint) -> set[tuple[str, int]]:
    """Returns the config's numbers, with their keys, that may be a window or another limit."""
    found: set[tuple[str, int]] = set()

    def note(key: str, value: int) -> int:
        if value > SMALL_LIMIT and not (_NO_LIMIT.fullmatch(key) or _WIDTH.fullmatch(key)):
            found.add((key, value))
        return value

    _changed(checkpoint, note)
    return found


def with_small_limits(checkpoint: Checkpoint, max_len: int) -> tuple[Checkpoint, dict[int, int]]:
    """Returns the model with windows, chunks and other limits that a short prompt passes.

    Any number that a sequence can reach, and that shapes no weight, may be such a limit. The
    dictionary gives the true value of each small one.
    """
    candidates = {each for each in possible_limits(checkpoint) if each[1] < max_len}
    shapes = _shapes(checkpoint) if candidates else None
    limits = {
        found
        for found in candidates
        if _shapes(
            _changed(checkpoint, lambda *each, found=found: each[1] // (1 + (each == found)))
        )
        == shapes
    }
    # They differ from the config's small numbers, so that a mask shows which one it follows. They
    # are even, as some models require.
    taken = {value for value in load_config(checkpoint).to_dict().values() if type(value) is int}
    free = (each for each in range(6, max_len, 4) if each not in taken)
    small = dict(zip(sorted({value for _, value in limits}), free, strict=False))

    def shrunk(key: str, value: int) -> int:
        return small.get(value, value) if (key, value) in limits else value

    return _changed(checkpoint, shrunk), {each: value for value, each in small.items()}


def _spellings(config: Any, name: str) -> set[str]:
    """Returns a size's keys in config.json. Whisper's decoder has each of its sizes twice."""
    key = config.attribute_map.get(name, name)
    return {key, key.replace("encoder_", "decoder_")}


def _by_layer(value: Any, layers: int) -> bool:
    return isinstance(value, list) and len(value) == layers


def _shapes(checkpoint: Checkpoint) -> list[Any] | None:
    try:
        return [each.shape for each in meta_model(checkpoint).parameters()]
    except UnsupportedError:
        return None


def _changed(checkpoint: Checkpoint, change: Callable[[str, int], int]) -> Checkpoint:
    """Changes each whole number in the config, at any depth. Its class's defaults count too."""

    def visit(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: visit(str(name), each) for name, each in value.items()}
        if isinstance(value, list):
            return [visit(key, each) for each in value]
        return change(key, value) if type(value) is int else value

    config = visit("", checkpoint.config)
    for key, value in load_config(checkpoint).to_dict().items():
        if key not in config and type(value) is int and change(key, value) != value:
            config[key] = change(key, value)
    return replace(checkpoint, config=config)
