"""Reads EAGLE drafts in the formats in which they are published. This needs no Neuron library."""

from __future__ import annotations

import re
from typing import Any

import torch

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.architecture import meta_model
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.weights.decoder_weights import lazy_tensors, read
from vllm_neuron.model.weights.files import Tensors
from vllm_neuron.model.weights.validation import Comparison

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
# NxDI's EAGLE 1 draft has no norm before attention, and none after its last layer.
_NOT_IN_EAGLE_1 = re.compile(r"model\.norm\.weight|.*\.input_layernorm\.weight")
_EAGLE_3_LAYER = "midlayer."
_FORMATS = {
    False: (
        "The eagle method takes a draft in the format of EAGLE 1 and 2: decoder layers with no "
        "input_layernorm, an fc layer, and no final norm."
    ),
    True: (
        "The eagle3 method takes a draft in the format of EAGLE 3: one layer called midlayer, an "
        "fc layer, a final norm and an output head."
    ),
}


def check(draft: Checkpoint, stored: Tensors, is_eagle3: bool) -> None:
    """Raises UnsupportedError unless ``stored`` holds the draft's tensors, and no others."""
    model = meta_model(draft)
    # No two names share a tensor object here, since a draft's head is never tied.
    wanted = {name: torch.empty_like(tensor) for name, tensor in model.state_dict().items()}
    width = model.config.hidden_size
    optional = [f"model.{EMBEDDING}"]
    if is_eagle3:
        size = draft.config.get("draft_vocab_size") or model.config.vocab_size
        wanted = _of_eagle3(wanted, width, size)
        optional += ["t2d", *["d2t"] * (size == model.config.vocab_size)]
    else:
        wanted = {name: t for name, t in wanted.items() if not _NOT_IN_EAGLE_1.fullmatch(name)}
        wanted |= {"fc.weight": _shaped(width, 2 * width), "fc.bias": _shaped(width)}
        optional += [HEAD, "fc.bias"]
    try:
        Comparison(draft, model, wanted, stored, optional=optional).require_match()
    except UnsupportedError as error:
        raise UnsupportedError(f"{error} {_FORMATS[is_eagle3]}") from error


def _of_eagle3(plain: dict[str, torch.Tensor], width: int, size: int) -> dict[str, torch.Tensor]:
    """Returns the tensors of an EAGLE 3 draft of ``size`` tokens, from those of a plain model."""
    wanted = {name.replace("model.layers.0.", _EAGLE_3_LAYER): each for name, each in plain.items()}
    for name, tensor in wanted.items():
        if re.search(r"[qkv]_proj\.weight", name):  # It reads the embedding and a hidden state.
            wanted[name] = _shaped(len(tensor), 2 * width)
    return wanted | {
        f"{_EAGLE_3_LAYER}hidden_norm.weight": _shaped(width),
        "fc.weight": _shaped(width, 3 * width),
        HEAD: _shaped(size, width),
        "d2t": _shaped(size).long(),
        "t2d": _shaped(len(plain[HEAD])).bool(),
    }


def _shaped(*shape: int) -> torch.Tensor:
    return torch.empty(shape, device="meta")


def complete(weights: dict[str, Any], target: GraphSpec, is_eagle3: bool, vocabulary: int) -> None:
    """Gives a published draft the names and the tensors that NxDI's draft model has."""
    embeddings = f"model.{EMBEDDING}", EMBEDDING
    stored, dtype = lazy_tensors(target.model), getattr(torch, target.dtype)
    # A target with a tied head stores only one of the two, so either may stand for the other.
    for draft_name, names in (EMBEDDING, (*embeddings, HEAD)), (HEAD, (HEAD, *embeddings)):
        if draft_name not in weights:
            weights[draft_name] = read(next(stored[n] for n in names if n in stored), dtype)
    if not is_eagle3:
        weights.setdefault("fc.bias", torch.zeros_like(weights["fc.weight"][:, 0]))
        return
    for name in [name for name in weights if name.startswith(_EAGLE_3_LAYER)]:
        weights[name.replace(_EAGLE_3_LAYER, "layers.0.")] = weights.pop(name)
    weights.pop("t2d", None)
    if (offsets := weights.pop("d2t", None)) is not None:
        # The draft knows only the commonest tokens, and NxDI's head has a row for every token. The
        # others get a logit of zero, which the likeliest token's exceeds in practice.
        head = weights[HEAD].new_zeros(vocabulary, weights[HEAD].shape[1])
        head[torch.arange(len(offsets)) + offsets.long()] = weights[HEAD]
        weights[HEAD] = head
