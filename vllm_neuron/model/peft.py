"""Fits a PEFT LoRA adapter to a model, and refuses one that would not be applied exactly."""

from __future__ import annotations

import functools
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_neuron.errors import AdapterError
from vllm_neuron.model import peft_experts, peft_files
from vllm_neuron.model.architecture import name_of, projections, shared_meta_model
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.peft_files import Pair
from vllm_neuron.model.weights import loader
from vllm_neuron.model.weights.conversion import renamer
from vllm_neuron.model.weights.files import has_weights

# Identifies one version of an adapter: its path, and each file's inode, size and times.
Stamp = tuple[str | int, ...]

# A layer's kind is the last part of its name, but these three have one name in every model.
EMBEDDING, HEAD, EXPERTS = "embed_tokens", "lm_head", "experts"
PROJECTIONS = "all-linear"  # In a list of kinds, it stands for those that get tables by default.
_ROUTERS = "gate", "router"
# The other names in such a list that bring several kinds. vLLM joins some projections.
_BRINGS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    EXPERTS: _ROUTERS,
}
_OF_DECODER = re.compile(r"(?:model\.)?(?:language_model|text_model|llm|thinker)\.(.+)")
_OF_ENCODER = re.compile(
    r"(model\.|thinker\.)?"
    r"(vision_\w+|visual|audio_\w+|embed_(vision|audio)|multi_modal_projector|connector)\."
)
# PEFT wraps stacked experts once for each projection, so the first one lies within the second.
_OF_EXPERTS = re.compile(r"(.*\.experts)(?:(\.base_layer)|\.(\d+)\.(\w+))?")
_MERGE = "Merge it into the model with PEFT's merge_and_unload."
_ROUNDING = 2**-8  # Training may have held the model's weights in bfloat16.


class Factors(NamedTuple):
    """The two low-rank matrices of one layer's adapter, which PEFT calls A and B.

    Those of routed experts have a first dimension for the experts.
    """

    down: Tensor  # [rank, input]. An embedding has an input for each token.
    up: Tensor  # [output, rank], already scaled


class Layers(dict[str, tuple[int, int]]):
    """The input and output widths of the layers that get tables, by the model's names for them."""

    def __init__(self, checkpoint: Checkpoint, wanted: list[str] | None) -> None:
        self.checkpoint, self._model = checkpoint, shared_meta_model(checkpoint)
        self.wanted = wanted or [PROJECTIONS]
        self.stacks = dict(peft_experts.stacks_of(self._model))
        widths = {k: each for k, each in projections(self._model).items() if ".experts." not in k}
        # The kind of every layer that could have a table.
        self.kinds = {name: name.rpartition(".")[2] for name in widths}
        self.optional: set[str] = set()  # Those of them that get none by default.
        for name, kind, sizes in self._optional_layers():
            self.kinds[name], widths[name] = kind, sizes
            self.optional.add(name)
        listed = {kind for each in self.wanted for kind in (each, *_BRINGS.get(each, ()))}
        for name, sizes in widths.items():
            is_default = PROJECTIONS in listed and name not in self.optional
            if (
                is_default
                or self.kinds[name] in listed
                or (name in listed and name not in self.stacks)
            ):
                self[name] = sizes

    def _optional_layers(self) -> Iterator[tuple[str, str, tuple[int, int]]]:
        model = self._model
        if isinstance(table := model.get_input_embeddings(), torch.nn.Embedding):
            yield name_of(table, model), EMBEDDING, (table.num_embeddings, table.embedding_dim)
        if isinstance(head := model.get_output_embeddings(), torch.nn.Linear):
            yield name_of(head, model), HEAD, (head.in_features, head.out_features)
        yield from ((name, EXPERTS, stack.widths) for name, stack in self.stacks.items())
        for name, module in model.named_modules() if self.stacks else ():
            is_router = (kind := name.rpartition(".")[2]) in _ROUTERS and hasattr(module, "weight")
            if is_router and not isinstance(module, torch.nn.Linear):
                yield name, kind, (module.weight.shape[1], len(module.weight))

    def shapes(self, name: str, rank: int, expert_rank: int) -> tuple[list[int], list[int]]:
        """Returns the shapes of a layer's Factors that hold any adapter of those ranks."""
        (inputs, outputs), experts = self[name], []
        if stack := self.stacks.get(name):
            rank, experts = expert_rank * len(stack.roles), [stack.experts]
        return [*experts, rank, inputs], [*experts, outputs, rank]

    def own_name(self, name: str) -> str | None:
        """Returns the model's name for a layer that an adapter names as a checkpoint may.

        A checkpoint may have names that transformers changes as it loads, may lack the base model's
        prefix, or may keep the decoder within a multimodal model. Returns None for a layer of an
        image or audio encoder, which no text passes through.
        """
        if name in self.kinds:
            return name
        if _OF_ENCODER.match(name):
            return None
        within = match[1] if (match := _OF_DECODER.fullmatch(name)) else name
        renamed = self._rename(f"{within}.weight").removesuffix(".weight")
        prefixed = f"{self._model.base_model_prefix}.{renamed}"
        spellings = within, renamed, prefixed, f"model.{renamed}", renamed.removeprefix("model.")
        # transformers 4 has another name than 5 for Mixtral's experts.
        older = (each.replace(".mlp.", ".block_sparse_moe.") for each in spellings)
        return next((each for each in (*spellings, *older) if each in self.kinds), name)

    @functools.cached_property
    def _rename(self) -> Callable[[str], str]:
        return renamer(self._model)


def adaptable(checkpoint: Checkpoint, wanted: list[str] | None) -> Layers:
    """Returns the layers that get adapter tables, which are those of the ``wanted`` kinds.

    The default is every projection. The tables for the embedding, the head and routed experts are
    large, and would slow every step of those who do not use them.
    """
    return Layers(checkpoint, wanted)


def files_in(path: str) -> list[Path]:
    """Returns the files in the folder that make up an adapter."""
    files = (Path(path, name) for name in ("adapter_config.json", *peft_files.WEIGHT_FILES))
    return [file for file in files if os.path.isfile(file)]


def stamp(path: str) -> Stamp:
    """Returns a value that changes whenever the adapter at ``path`` does.

    The value is ``(path,)`` if the folder has none of an adapter's files.
    """
    parts: Stamp = (path,)
    for file in files_in(path):
        with suppress(OSError):  # The file may have just been deleted.
            stat = file.stat()
            parts += stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return parts


def lacking_kinds(path: str, layers: Layers) -> set[str]:
    """Returns the kinds of layer that the adapter at ``path`` changes, and that have no tables."""
    pairs, _ = peft_files.read_tensors(Path(path))
    return _lacking(_targets(pairs, peft_files.read_config(Path(path)), layers), layers)


def read_adapter(
    path: str, layers: Layers, max_rank: int, max_expert_rank: int | None = None
) -> dict[str, Factors]:
    """Reads the adapter at ``path``, and returns its factors by layer name.

    Raises AdapterError unless they fit those ranks and ``layers``, which :func:`adaptable` gives.
    """
    try:
        config = peft_files.read_config(Path(path))
        pairs, others = peft_files.read_tensors(Path(path))
        targets = _targets(pairs, config, layers)
        _require_own_weights(others, layers)
        if kinds := sorted(_lacking(targets, layers)):
            raise AdapterError(
                f"it adapts {', '.join(kinds)}, for which the graphs have no tables. Start with "
                f"--lora-target-modules {' '.join([*layers.wanted, *kinds])}, or where vLLM lacks "
                "that flag, with that list in the override target_modules."
            )
        return _all_factors(targets, config, layers, (max_rank, max_expert_rank or max_rank))
    except AdapterError as error:
        raise AdapterError(f"The LoRA adapter at {path} cannot be used: {error}") from error


class _Target(NamedTuple):
    """What one pair of stored factors changes."""

    name: str  # The name that the patterns in adapter_config.json are matched against.
    layer: str  # The model's name for the layer, or for the stack of experts.
    place: tuple[int, str] | None  # The index and the role, if it is one expert's projection.
    pair: Pair


def _targets(pairs: dict[str, Pair], config: dict[str, Any], layers: Layers) -> list[_Target]:
    own_name, targets = functools.cache(layers.own_name), []
    for name, pair in pairs.items():
        match = _OF_EXPERTS.fullmatch(name)
        if not (layer := own_name(f"{match[1]}.down_proj" if match else name)):
            continue
        place = None
        if match and layer in layers.stacks:
            stem, is_inner, index, role = match.groups()
            owner = layer.removesuffix("down_proj")
            first = "gate_up_proj" if f"{owner}gate_up_proj" in layers.stacks else "up_proj"
            if index:
                place = int(index), peft_experts.ROLES.get(role, role)
                layer = layer if place[1] == "down_proj" else owner + first
                stack = layers.stacks[layer]
                layer = layer if place[0] < stack.experts and place[1] in stack.roles else name
            else:
                is_alone = f"{stem}.base_layer" not in pairs
                is_first = is_alone and peft_files.targets_parameter(config, f"{stem}.{first}")
                leaf = first if is_inner or is_first else "down_proj"
                name, layer = f"{stem}.{leaf}", owner + leaf
        elif peft_files.targets_parameter(config, f"{name}.weight"):
            name += ".weight"
        if layer not in layers.kinds:
            raise AdapterError(
                f"it adapts {name}, which is not among this model's adaptable layers "
                f"({', '.join(sorted({*layers.kinds.values()}))}). It is for another base model, "
                "or must be merged into this one."
            )
        targets.append(_Target(name, layer, place, pair))
    whole = {each.layer for each in targets if not each.place}
    is_doubled = len({(each.layer, each.place) for each in targets}) < len(targets)
    if is_doubled or any(each.place and each.layer in whole for each in targets):
        raise AdapterError("it adapts a layer under two names. Save it again with PEFT.")
    if not targets:
        raise AdapterError("it adapts only the image or audio half, which is not served.")
    return targets


def _lacking(targets: list[_Target], layers: Layers) -> set[str]:
    kinds = {layers.kinds[each.layer] for each in targets if each.layer not in layers}
    return kinds.difference(_ROUTERS) if EXPERTS in kinds else kinds


def _require_own_weights(tensors: dict[str, Tensor], layers: Layers) -> None:
    """PEFT saves an adapted embedding or head whole, and loads it over the model's own."""
    saved = {}
    for key, tensor in tensors.items():
        name, _, leaf = key.rpartition(".")
        layer = layers.own_name(name.removesuffix(".base_layer")) or name
        if layers.kinds.get(layer) not in (EMBEDDING, HEAD) or leaf not in ("weight", "bias"):
            raise AdapterError(f"it holds {key}, and only LoRA factors are applied. {_MERGE}")
        saved[f"{layer}.{leaf}"] = tensor
    # Only the worker may have the model's weights, and it reads the adapter again.
    if not saved or layers.checkpoint.is_random or not has_weights(layers.checkpoint.path):
        return
    model = loader.empty_model(layers.checkpoint, torch.bfloat16)
    for names, own in loader.stream(model, layers.checkpoint, is_wanted=saved.__contains__):
        for name in names:
            if saved[name].shape != own.shape:
                raise AdapterError(
                    f"its {name} is {list(saved[name].shape)}, and this model's is "
                    f"{list(own.shape)}. An adapter cannot add or remove tokens. {_MERGE}"
                )
            parts = zip(saved[name].split(1024), own.split(1024), strict=True)
            if not all(a.float().allclose(b.float(), 2 * _ROUNDING, 1e-6) for a, b in parts):
                raise AdapterError(
                    f"it holds a {name} that differs from this model's, so it was trained with "
                    f"new tokens or on another base model. {_MERGE}"
                )


def _all_factors(
    targets: list[_Target], config: dict[str, Any], layers: Layers, max_ranks: tuple[int, int]
) -> dict[str, Factors]:
    adapter, by_expert = {}, defaultdict[str, dict[tuple[int, str], Factors]](dict)
    stacked = [each for each in targets if each.layer in layers.stacks and not each.place]
    stacks = [(layers.stacks[each.layer], each.pair) for each in stacked]
    is_turned = bool(stacks) and peft_experts.are_turned(stacks, config)
    for name, layer, place, pair in targets:
        factors, (inputs, outputs) = Factors(pair["A"], pair["B"]), layers[layer]
        limit, flag = max_ranks[0], "max_lora_rank"
        if stack := layers.stacks.get(layer):
            limit, roles = max_ranks[1], len(stack.roles)
            flag = flag if limit == max_ranks[0] else "max_expert_lora_rank"
            if place:
                outputs //= roles
            elif len(factors.down) % stack.experts or factors.up.shape[1] % stack.experts:
                raise AdapterError(
                    f"{name} is not for {stack.experts} experts, as this model's is."
                )
            else:
                factors = Factors(*peft_experts.unflattened(stack, pair, is_turned))
        factors = _scaled(name, factors, (inputs, outputs), config)
        # A stack that joins the gate and up_proj has room for the ranks of both.
        rank = -(-factors.down.shape[-2] // (roles if stack and not place else 1))
        if rank > limit:
            raise AdapterError(f"its rank {rank} is over {flag} ({limit}). Raise that flag.")
        if place:
            by_expert[layer][place] = factors
        else:
            adapter[layer] = factors
    for layer in list(by_expert):
        adapter[layer] = Factors(*peft_experts.stacked(layers.stacks[layer], by_expert.pop(layer)))
    return adapter


def _scaled(name: str, stored: Factors, widths: tuple[int, int], config: dict[str, Any]) -> Factors:
    """Checks one pair of tensors, and multiplies the adapter's scale into B."""
    down, up = stored.down.float(), stored.up.float()
    rank, inputs = down.shape[-2:]
    if (inputs, *up.shape[-2:]) != (*widths, rank):
        raise AdapterError(
            f"{name} maps {inputs} to {up.shape[-2]} features, and this model's maps "
            f"{widths[0]} to {widths[1]}. It is for another base model or another vocabulary."
        )
    # The rank sets the scale, so there is no right answer if the two files disagree on it.
    if "r" in config and rank != (stated := peft_files.setting(name, config, "r", "rank_pattern")):
        raise AdapterError(
            f"{name} has rank {rank}, and adapter_config.json says {stated:g}. "
            "Use the files of one revision."
        )
    alpha = peft_files.setting(name, config, "lora_alpha", "alpha_pattern")
    up = up * (alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    if not (down.isfinite().all() and up.isfinite().all()):
        raise AdapterError(f"{name} has weights that are not finite.")
    return Factors(down, up)
