"""The draft heads of MTP and EAGLE-3, built from transformers' own layers.

A head is one decoder layer. From a token and the target's hidden state before it, it guesses the
next token, and its own output then stands in for the hidden state. It is attached to the target as
a submodule, so whatever splits, quantizes or measures the target does the same to the head.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama import modeling_llama
from transformers.models.qwen3 import modeling_qwen3

from vllm_neuron.model.checkpoint import Checkpoint, DraftHead
from vllm_neuron.model.config import load_config

NAME = "draft_head"  # The target's attribute that holds its head.
# These store their MTP head under `mtp.`, and these as the layer after their last.
MTP_APART = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"
MTP_AS_LAYER = "deepseek_v3", "glm4_moe"
_QWEN3_HEAD = "Eagle3Qwen3ForCausalLM"

Rope = tuple[Tensor, Tensor]


class Head(torch.nn.Module):
    """What the graphs use of a head. Where a module is None, they use the target's."""

    layer: Any
    # The target's layers whose inputs it reads. With none, it reads what the output head does.
    taps: tuple[int, ...] = ()
    embed_tokens: Any
    rotary_emb: Any
    lm_head: Any
    d2t: Tensor | None  # What to add to an index of its logits to get the target's token.

    def __init__(self, hidden_size: int, vocabulary: int) -> None:
        super().__init__()
        self.hidden_size, self.vocabulary = hidden_size, vocabulary
        self.embed_tokens = self.rotary_emb = self.lm_head = None
        self.register_buffer("d2t", None)

    def hidden_state(self, tapped: Sequence[Tensor]) -> Tensor:
        return tapped[0]

    def forward(self, embeds: Tensor, hidden: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        """Returns the input of the output head, and the hidden state for the next draft."""
        raise NotImplementedError


class MtpHead(Head):
    def __init__(self, model: Any) -> None:
        config, base = copy.deepcopy(model.config), model.base_model
        super().__init__(config.hidden_size, config.vocab_size)
        for key, kind in ("layer_types", "full_attention"), ("mlp_layer_types", "sparse"):
            if kinds := getattr(config, key, None):
                kinds.append(kind)
        self.enorm, self.hnorm, self.norm = (
            type(base.norm)(self.hidden_size, eps=config.rms_norm_eps) for _ in range(3)
        )
        self.eh_proj = torch.nn.Linear(2 * self.hidden_size, self.hidden_size, bias=False)
        self.layer = type(base.layers[-1])(config, config.num_hidden_layers)

    def forward(self, embeds: Tensor, hidden: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        joined = self.eh_proj(torch.cat([self.enorm(embeds), self.hnorm(hidden)], -1))
        output = self.layer(joined, position_embeddings=rope, attention_mask=None)
        normed = self.norm(output if isinstance(output, Tensor) else output[0])
        return normed, normed


class Eagle3Head(Head):
    def __init__(self, model: Any, draft: Checkpoint, has_embeddings: bool) -> None:
        options, target = _eagle_options(draft), model.config.get_text_config()
        kind, layer, rotary = (
            "llama",
            modeling_llama.LlamaDecoderLayer,
            modeling_llama.LlamaRotaryEmbedding,
        )
        if _QWEN3_HEAD in (options.get("architectures") or ()):
            kind, layer, rotary = (
                "qwen3",
                modeling_qwen3.Qwen3DecoderLayer,
                modeling_qwen3.Qwen3RotaryEmbedding,
            )
        config = load_config(
            replace(draft, config=draft.config | {"model_type": kind}, trust_remote_code=False)
        )
        width = config.hidden_size
        super().__init__(width, options.get("draft_vocab_size") or config.vocab_size)
        self.taps = _taps(options, target.num_hidden_layers)
        self.layer, self.rotary_emb = layer(config, 0), rotary(config)
        for name in "q_proj", "k_proj", "v_proj":  # They read the token beside the hidden state.
            outputs = getattr(self.layer.self_attn, name).out_features
            wider = torch.nn.Linear(2 * width, outputs, bias=config.attention_bias)
            setattr(self.layer.self_attn, name, wider)

        def norm(size: int) -> Any:
            return modeling_llama.LlamaRMSNorm(size, eps=config.rms_norm_eps)

        tapped = len(self.taps) * target.hidden_size
        self.layer.hidden_norm, self.norm = norm(width), norm(width)
        self.input_norm = norm(tapped) if options.get("norm_before_fc") else torch.nn.Identity()
        self.fc_norm = torch.nn.ModuleList(
            norm(target.hidden_size) for _ in self.taps if options.get("fc_norm")
        )
        self.fc = torch.nn.Linear(tapped, width, bias=False)
        self.lm_head = torch.nn.Linear(width, self.vocabulary, bias=False)
        if has_embeddings:
            self.embed_tokens = torch.nn.Embedding(config.vocab_size, width)
        if self.vocabulary != config.vocab_size:
            self.d2t = torch.zeros(self.vocabulary, dtype=torch.int32)
        self._norms_residual = bool(options.get("norm_before_residual"))
        self._norms_output = bool(options.get("norm_output"))

    def hidden_state(self, tapped: Sequence[Tensor]) -> Tensor:
        joined = self.input_norm(torch.cat(list(tapped), -1))
        if self.fc_norm:
            pairs = zip(self.fc_norm, joined.chunk(len(tapped), -1), strict=True)
            joined = torch.cat([norm(each) for norm, each in pairs], -1)
        projected: Tensor = self.fc(joined)
        return projected

    def forward(self, embeds: Tensor, hidden: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        layer, normed = self.layer, self.layer.hidden_norm(hidden)
        joined = torch.cat([layer.input_layernorm(embeds), normed], -1)
        attended = layer.self_attn(joined, position_embeddings=rope, attention_mask=None)[0]
        hidden = attended + (normed if self._norms_residual else hidden)
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        normed = self.norm(hidden)
        return normed, normed if self._norms_output else hidden


def make(model: Any, head: DraftHead) -> Head:
    """Returns the head for a Hugging Face model, in that model's dtype and without its weights."""
    made = Eagle3Head(model, head.draft, head.has_embeddings) if head.draft else MtpHead(model)
    for parameter in made.parameters():
        parameter.data = parameter.data.to(model.dtype)
    return made.eval()


def attached(model: Any, head: DraftHead | None) -> Any:
    """Changes the model in place, and returns it."""
    if head:
        model.add_module(NAME, make(model, head))
    return model


def of(model: Any) -> Head | None:
    head: Head | None = getattr(model, NAME, None)
    return head


def decoder_layers(model: Any) -> Any:
    """Returns the list of a model's layers, or None if it has none."""
    count = model.config.get_text_config().num_hidden_layers
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    return next((each for each in lists if len(each) >= count), None)


def why_unsupported(head: DraftHead, model: Any) -> str | None:
    """Says why this head cannot draft for the model, or returns None."""
    config = model.config.get_text_config()
    if not head.draft:
        if config.model_type not in (*MTP_APART, *MTP_AS_LAYER):
            return (
                "MTP heads run for Qwen3.5, Qwen3-Next, GLM-4 MoE and DeepSeek-V3, and not for "
                f"{config.model_type}"
            )
        return None
    options, path = _eagle_options(head.draft), head.draft.path
    if options.get("num_hidden_layers") != 1 or not options.get("use_aux_hidden_state", True):
        return f"{path} is not an EAGLE-3 head of one layer that reads the target's inner layers"
    width = options.get("hidden_size")
    if (options.get("target_hidden_size") or width) != config.hidden_size:
        return f"the head {path} was trained for a target of another hidden size"
    if width != config.hidden_size and not head.has_embeddings:
        return f"the head {path} has neither embeddings of its own nor the target's hidden size"
    taps, count = _taps(options, config.num_hidden_layers), config.num_hidden_layers
    if decoder_layers(model) is None or not 0 <= taps[0] <= taps[-1] <= count:
        return f"the head {path} reads the layers {list(taps)}, and the target has {count}"
    return None


def from_speculators(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens the config.json of the speculators library, which nests that of the head's layer."""
    layer = config.get("transformer_layer_config") or {}
    kept = {key: value for key, value in config.items() if key != "transformer_layer_config"}
    flat = {"norm_before_residual": True} | kept | {"model_type": "llama", **layer}
    flat.pop("auto_map", None)  # It names that library's classes.
    return flat | {"architectures": [_QWEN3_HEAD] * (flat["model_type"] == "qwen3")}


def _eagle_options(draft: Checkpoint) -> dict[str, Any]:
    """Some publishers put the head's own settings in a section."""
    return {**draft.config, **(draft.config.get("eagle_config") or {})}


def _taps(options: Mapping[str, Any], layers: int) -> tuple[int, ...]:
    named = options.get("eagle_aux_hidden_state_layer_ids") or options.get("layer_ids")
    return tuple(sorted(named or (2, layers // 2, layers - 3)))
