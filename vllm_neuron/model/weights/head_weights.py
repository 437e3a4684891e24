"""Finds a draft head's tensors, in the target's checkpoint or in the head's own."""

from __future__ import annotations

import re
from typing import Any

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model import draft_heads
from vllm_neuron.model.checkpoint import Checkpoint, DraftHead
from vllm_neuron.model.weights import stored_experts
from vllm_neuron.model.weights.decoder_weights import lazy_tensors
from vllm_neuron.model.weights.files import Weights, has_weights, is_harmless
from vllm_neuron.model.weights.lazy import Lazy, Random
from vllm_neuron.model.weights.validation import is_quantized, unknown_packing

# Each pair is the start of a stored name, and what the head calls it. The first match counts.
_MTP_APART = (
    (r"mtp\.fc\.", "eh_proj."),
    (r"mtp\.pre_fc_norm_embedding\.", "enorm."),
    (r"mtp\.pre_fc_norm_hidden\.", "hnorm."),
    (r"mtp\.norm\.", "norm."),
    (r"mtp\.layers\.0\.", "layer."),
)
_MTP_AS_LAYER = (
    (r"layers\.{}\.(?=eh_proj|enorm|hnorm|embed_tokens)", ""),
    (r"layers\.{}\.shared_head\.head\.", "lm_head."),
    (r"layers\.{}\.shared_head\.", ""),
    (r"layers\.{}\.", "layer."),
)
_EAGLE = ((r"midlayer\.|layers\.0\.", "layer."), ("", ""))
# Copies of the target's weights, and the maps between the vocabularies where they are not needed.
_SPARE = "embed_tokens.weight", "lm_head.weight", "t2d", "d2t"


def has_embeddings(folder: str) -> bool:
    """Whether an EAGLE-3 head brings embeddings of its own, which its config.json does not say."""
    return has_weights(folder) and any("embed_tokens." in name for name in Weights(folder))


def tensors(module: Any, head: DraftHead, target: Checkpoint) -> dict[str, Lazy]:
    """Returns the tensors of the head ``module`` by its own names, or raises UnsupportedError."""
    wanted = module.state_dict()
    if target.is_random:
        return {name: Random(name, each.shape) for name, each in wanted.items()}
    path, found = (head.draft or target).path, _stored(head, target)
    stored_experts.stack(found, wanted)
    if not found:
        raise UnsupportedError(
            f"{path} has no weights of an MTP head, which fine-tuned and quantized checkpoints "
            "often leave out. Use a checkpoint that has them, or another method in "
            "--speculative-config, such as ngram."
        )
    unused = [name for name in found if name not in (*wanted, *_SPARE) and not is_harmless(name)]
    missing = [name for name in wanted if name not in found]
    faults = [f"lacks {name}" for name in missing] + [f"has no place for {name}" for name in unused]
    for name, like in wanted.items():
        if name in found and tuple(found[name].shape) != like.shape:
            faults.append(f"has {name} as {list(found[name].shape)}, and not {list(like.shape)}")
        elif name in found and is_quantized(header := found[name].header()) > is_quantized(like):
            raise unknown_packing(name, header, path)
    if faults:
        raise UnsupportedError(
            f"The {head.method} head in {path} {faults[0]}. Use a whole checkpoint with the "
            "config.json that it was saved with, or another method in --speculative-config."
        )
    return {name: found[name] for name in wanted}


def _stored(head: DraftHead, target: Checkpoint) -> dict[str, Lazy]:
    is_apart = target.config["model_type"] in draft_heads.MTP_APART
    renamings = _EAGLE if head.draft else _MTP_APART if is_apart else _MTP_AS_LAYER
    layers = target.config.get("num_hidden_layers")
    patterns = [(re.compile(old.format(layers)), new) for old, new in renamings]
    found = {}
    for stored, tensor in lazy_tensors(head.draft or target).items():
        name = stored.removeprefix("model.")
        renamed = (old.sub(new, name, 1) for old, new in patterns if old.match(name))
        if own := next(renamed, None):
            found[own] = tensor
    return found
