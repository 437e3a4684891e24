"""A checkpoint's tensors as they would be in a float checkpoint of its text decoder alone.

Every framework reads a multimodal or quantized checkpoint through this module, so none of them
needs to know of either.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.model import text_config
from vllm_neuron.model.architecture import name_of, shared_meta_model
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.weights import stored_experts
from vllm_neuron.model.weights.files import Tensors, Weights
from vllm_neuron.model.weights.formats import StoredFormat
from vllm_neuron.model.weights.lazy import Lazy, Random, Stored
from vllm_neuron.model.weights.quantized_layers import unpacked
from vllm_neuron.model.weights.validation import is_quantized, layouts

_SOUNDS_LIKE_TEXT = re.compile(r"language|text|llm")


def lazy_tensors(checkpoint: Checkpoint) -> dict[str, Lazy]:
    """Returns the decoder's tensors by name, having read little but the files' headers."""
    if checkpoint.is_random:
        source = replace(checkpoint, pooling=None) if checkpoint.label_tokens else checkpoint
        return {name: Random(name, each.shape) for name, each in _saved_layout(source).items()}
    stored = stored_tensors(checkpoint)
    tensors: dict[str, Lazy] = dict(stored)
    if checkpoint.stored_format:
        tensors = unpacked(stored, StoredFormat(**checkpoint.stored_format), checkpoint.path)
        if checkpoint.stored_format["method"] == "gptq":
            _drop_added_biases(tensors, checkpoint)
        if stored_experts.has_separate(tensors):
            stored_experts.stack(tensors, _saved_layout(checkpoint))
    if checkpoint.whole_config:
        model = shared_meta_model(replace(checkpoint, pooling=None))
        if checkpoint.config["model_type"] == "qwen3_moe":
            stored_experts.separate(tensors, model.config.hidden_size)
        _complete_head(tensors, checkpoint, model)
    return tensors


def stored_tensors(checkpoint: Checkpoint) -> dict[str, Stored]:
    """Returns the decoder's tensors as they are stored, under the names of the decoder alone."""
    weights = Weights(checkpoint.path)
    names = {name: name for name in weights}
    if checkpoint.whole_config:
        names = _decoder_names(list(weights), shared_meta_model(replace(checkpoint, pooling=None)))
    return {name: Stored(weights, original) for name, original in names.items()}


def headers(checkpoint: Checkpoint) -> Tensors:
    """Returns the decoder's tensors for an audit. Those that would be unpacked have no values."""
    tensors = lazy_tensors(checkpoint).items()
    return {name: t.mapped() if isinstance(t, Stored) else t.header() for name, t in tensors}


def read(tensor: Lazy, dtype: torch.dtype) -> Tensor:
    """Returns the values, with floats in ``dtype``. They stay in the file if they can."""
    header = tensor.header()
    if isinstance(tensor, Stored) and (header.dtype == dtype or is_quantized(header)):
        return tensor.mapped()
    return tensor.read(dtype)


def _saved_layout(checkpoint: Checkpoint) -> Tensors:
    return layouts(shared_meta_model(checkpoint), loads_with_transformers_5=False)[0]


def _decoder_names(stored: list[str], model: Any) -> dict[str, str]:
    """Maps each name of the decoder alone to the name that it has in the multimodal checkpoint.

    Families put the decoder under different prefixes, so its embedding shows where it is. Its head
    lies beside it or further out.
    """
    root, _, embedding = name_of(model.get_input_embeddings(), model).partition(".")
    found = re.compile(rf"(.*\.|){re.escape(embedding)}\.\w+")
    stems = {match[1] for match in map(found.fullmatch, stored) if match}
    if not stems:
        return {name: name for name in stored}  # The audit says what is missing.
    stem = min(stems, key=lambda each: (not _SOUNDS_LIKE_TEXT.search(each), len(each), each))
    levels = [stem[: match.end()] for match in re.finditer(r"^|\.", stem)]
    heads = tuple(f"{name}." for name, _ in model.named_children() if name != root)
    names = {}
    for name in stored:
        within = (name.removeprefix(level) for level in levels if name.startswith(level))
        if head := next((each for each in within if each.startswith(heads)), None):
            names[head] = name
        elif name.startswith(stem) and not name.startswith(f"{stem}encoder."):
            names[f"{root}.{name.removeprefix(stem)}"] = name
        elif name.startswith("mtp."):
            names[name] = name
    return names


def _complete_head(tensors: dict[str, Lazy], checkpoint: Checkpoint, model: Any) -> None:
    """Supplies a head that was left out because the decoder's own config ties it.

    transformers 4 goes by that config when it saves, and 5 by the whole model's, as we do.
    """
    whole = checkpoint.whole_config or {}
    sections = (whole.get(key) or {} for key in text_config.SECTIONS)
    if model.config.tie_word_embeddings or not any(s.get("tie_word_embeddings") for s in sections):
        return
    embedding = f"{name_of(model.get_input_embeddings(), model)}.weight"
    if embedding in tensors:
        head = f"{name_of(model.get_output_embeddings(), model)}.weight"
        tensors.setdefault(head, tensors[embedding])


def _drop_added_biases(tensors: dict[str, Lazy], checkpoint: Checkpoint) -> None:
    """AutoGPTQ stores a bias of zeros even for a layer that has none."""
    if biases := [name for name in tensors if name.endswith(".bias")]:
        wanted = _saved_layout(checkpoint)
        for name in biases:
            is_wanted = name in wanted or name.partition(".")[2] in wanted
            is_packed = not isinstance(tensors.get(name.removesuffix("bias") + "weight"), Stored)
            if is_packed and not is_wanted and not tensors[name].read(torch.float32).any():
                del tensors[name]
