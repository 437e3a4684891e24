"""Runs a draft head in a decoder's graphs.

The head's entry at a position is made from the token there and the target's hidden state one
position earlier, so position 0 has none, and a block depends on no later token. The cache holds
each position's hidden state too. So the head keeps nothing by slot, and goes on wherever the target
can: after a prefix hit, rejected drafts or a copy back from the host.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.device.spec import NO_DRAFT_HEAD
from vllm_neuron.frameworks.protocol import OwnFallback
from vllm_neuron.frameworks.static.graph.attention.backend import Scoring
from vllm_neuron.frameworks.static.graph.attention.paged import finite
from vllm_neuron.frameworks.static.graph.context import ForwardContext, current
from vllm_neuron.frameworks.static.graph.parallel.collectives import Collectives
from vllm_neuron.model import draft_heads
from vllm_neuron.sampling.graph_ops import BELOW_ALL, constant, in_groups

FALLBACK = OwnFallback(
    NO_DRAFT_HEAD,
    "The draft head is left out, so there is no speculation and each step gives one token.",
    lambda spec: bool(spec.draft_head),
    cures=("The graph draft",),
)
NO_DRAFT = -1  # A graph gives this in place of a token if the head's logits are not finite.
_HIDDEN_STATES = -2  # Their place among the cache's layers, just before the head's attention.
_QUERY_LAYERS = "q_proj", "q_a_proj", "q_b_proj"
_FINAL = -1  # The tap for the input of the target's output head.
_LANES = 128


class HeadRunner:
    def __init__(self, model: Any, head: draft_heads.Head) -> None:
        self._model, self._head = model, head
        self._rotary = head.rotary_emb or model.base_model.rotary_emb
        layers = draft_heads.decoder_layers(model)
        for tap in head.taps:
            if tap < len(layers):
                layers[tap].register_forward_pre_hook(partial(_keep_input, tap), with_kwargs=True)
            else:
                layers[-1].register_forward_hook(partial(_keep_output, tap))
        if not head.taps:  # It must come before the hook that drops most positions.
            model.get_output_embeddings().register_forward_pre_hook(
                partial(_keep_input, _FINAL), prepend=True, with_kwargs=True
            )

    def cache(self, context: ForwardContext, input_ids: Tensor) -> None:
        """Stores what a draft will need of the tokens that the target has just run."""
        tapped = [context.for_draft_head[tap] for tap in self._head.taps or [_FINAL]]
        hidden = finite(self._head.hidden_state(tapped))
        before = context.cache.exchange_hidden(context.next_layer(), hidden, context.inputs)
        hidden = torch.cat([before, hidden[:, :-1]], 1) if hidden.shape[1] > 1 else before
        rope = self._rotary(hidden, context.inputs.positions.long())
        context.attention = _OnlyStoring(context)
        for name, layer in self._head.layer.self_attn.named_children():
            if name in _QUERY_LAYERS and not isinstance(layer.forward, _QueriesIfNeeded):
                layer.forward = _QueriesIfNeeded(layer)
        with suppress(_Stored):
            self._head(self._embedded(input_ids), hidden, rope)

    def drafts(self, context: ForwardContext) -> Tensor:
        """Returns [B, drafts] with the head's likeliest tokens, as floats."""
        inputs, head, cache = context.inputs, self._head, context.cache
        assert inputs.draft_positions is not None
        token, drafts = inputs.input_ids, []
        padding = token.new_zeros(*token.shape, head.hidden_size, dtype=self._model.dtype)
        hidden = cache.exchange_hidden(_HIDDEN_STATES, padding, inputs)
        cos, sin = self._rotary(hidden, inputs.draft_positions.long())
        last_token = self._model.config.get_text_config().vocab_size - 1
        for at in range(inputs.draft_positions.shape[1]):
            rope = cos[:, at : at + 1], sin[:, at : at + 1]
            output, hidden = head(self._embedded(token), hidden, rope)
            # Its hooks would join the cores' logits, of which only the largest are needed.
            logits = (head.lm_head or self._model.get_output_embeddings()).forward(output[:, 0])
            best, index = _likeliest(logits, head.vocabulary, cache.cores)
            if head.d2t is not None:
                index = index + head.d2t.index_select(0, index[:, 0].long())[:, None]
            token = index.clamp(0, last_token)
            drafts.append(torch.where(finite(best) == best, token, NO_DRAFT))
        return torch.cat(drafts, 1)

    def _embedded(self, tokens: Tensor) -> Tensor:
        table = self._head.embed_tokens or self._model.get_input_embeddings()
        embeds: Tensor = table(tokens.long())
        return embeds


class _Stored(Exception):
    pass


class _OnlyStoring:
    """An attention backend that ends the head's call as soon as it has the keys and values."""

    def __init__(self, context: ForwardContext) -> None:
        self._cache, self._slots = context.cache, context.inputs.slot_mapping

    def attend(
        self, index: int, module: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        # Nothing looks for a NaN in the head's cache, so one would stay for the block's next owner.
        self._cache.store(index, finite(key), finite(value), self._slots)
        raise _Stored


class _QueriesIfNeeded:
    """The layer's code makes its queries first, so their projections give zeros when unneeded."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._forward = layer, layer.forward

    def __call__(self, states: Tensor) -> Tensor:
        if isinstance(current.get().attention, _OnlyStoring):
            # Every parameter of a linear layer has a row for each output.
            return states.new_zeros(*states.shape[:-1], len(next(self._layer.parameters())))
        queries: Tensor = self._forward(states)
        return queries


def _keep_input(tap: int, _: Any, args: tuple[Any, ...], named: dict[str, Any]) -> None:
    if context := current.get(None):
        context.for_draft_head[tap] = args[0] if args else named["hidden_states"]


def _keep_output(tap: int, _: Any, args: Any, output: Any) -> None:
    _keep_input(tap, _, (output,) if isinstance(output, Tensor) else output, {})


def _likeliest(logits: Tensor, vocabulary: int, cores: Collectives) -> tuple[Tensor, Tensor]:
    """Takes a core's logits [B, width]. Returns each row's largest and its index, as [B, 1]."""

    def largest(values: Tensor, indices: Tensor) -> Tensor:
        best = values.amax((1, 2), keepdim=True)
        index = torch.where(values == best, indices, vocabulary - 1).amin((1, 2), keepdim=True)
        return torch.cat([best, index], 2)

    width, folded = logits.shape[1], in_groups(logits.float(), _LANES, BELOW_ALL)
    indices = np.arange(folded[0].numel(), dtype=np.float32).reshape(-1, _LANES)
    own = constant(indices, logits)
    if width < vocabulary:
        own = own + cores.rank() * width
        # The last core's share may end in padding.
        found = largest(torch.where(own < vocabulary, folded, BELOW_ALL), own)
        by_core = cores.join(found).reshape(len(logits), -1, 2)
        found = largest(by_core[..., :1], by_core[..., 1:])
    else:
        found = largest(folded, own)
    return found[..., 0], found[..., 1].clamp(max=vocabulary - 1)
