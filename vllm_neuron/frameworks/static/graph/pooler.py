"""Wraps a Hugging Face model that embeds or classifies as a function of tensors.

Every input is [batch, width]. An ``attention_mask`` has 1 for a token, and 0 for the padding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from vllm_neuron.device.interface import LAST_SEEN
from vllm_neuron.frameworks.static.graph.layers import input_embeds
from vllm_neuron.frameworks.static.graph.ops import KnownOperators
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.towers.base import Tower

# What takes the place of transformers' functions for masks, by name, in this thread alone.
_replacements: ContextVar[dict[str, Any]] = ContextVar("vllm_neuron_masks")
_Ahead = Callable[[Tensor, bool], Tensor]


class Embedder(torch.nn.Module):
    """A model that pools its last hidden states into one vector for each prompt."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.tower = Tower()  # The one whose vectors it takes.

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        pooling_weights: Tensor,
        inputs_embeds: Tensor | None = None,
        mm_positions: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Returns [B, hidden]: a weighted sum of the positions' hidden states."""
        ahead = None
        if mm_positions is not None and self.tower.bidirectional_tokens:
            ahead = partial(self._seen_ahead, mm_positions[:, None, :, LAST_SEEN, None])
        masks = traceable_masks(attention_mask, self.model.config, ahead)
        with KnownOperators(), masks, input_embeds.given(inputs_embeds, mm_positions):
            states = self.model(input_ids=input_ids.long(), attention_mask=attention_mask)[0]
        return ((pooling_weights[:, None] @ states.float())[:, 0],)

    def _seen_ahead(self, last: Tensor, queries: Tensor, is_sliding: bool) -> Tensor:
        """Returns the last key that each query sees, in an image whose tokens see each other."""
        return last if self.tower.is_bidirectional(is_sliding) else queries


class Classifier(torch.nn.Module):
    """A model whose own head gives logits for each prompt, or for each token."""

    def __init__(self, model: Any, labels_tokens: bool) -> None:
        super().__init__()
        self.model = model
        # transformers gives its decoders a head called ``score``. A checkpoint's own code may pool
        # in any way under that name.
        is_known = type(model).__module__.startswith("transformers.")
        self._scores_last = is_known and hasattr(model, "score") and not labels_tokens

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Returns [B, labels] or [B, width, labels]."""
        inputs = {"input_ids": input_ids.long(), "attention_mask": attention_mask}
        if token_type_ids is not None:
            inputs["token_type_ids"] = token_type_ids.long()
        with KnownOperators(), traceable_masks(attention_mask, self.model.config):
            if not self._scores_last:
                return (self.model(**inputs).logits.float(),)
            logits = self.model.score(self.model.base_model(**inputs, use_cache=False)[0])
        return ((self._last(input_ids, attention_mask)[:, None] @ logits.float())[:, 0],)

    def _last(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Marks each row's last token other than the padding token, as in the model's training.

        The model's own search ignores the mask, and takes no batch if there is no padding token.
        """
        places = torch.arange(ids.shape[1], device=ids.device, dtype=torch.float32)
        candidates = places * mask
        if (padding := getattr(self.model.config, "pad_token_id", None)) is not None:
            candidates = candidates * (ids != padding)
        return (places == candidates.amax(1, keepdim=True)).float()


def wrapped(model: Any, checkpoint: Checkpoint) -> Embedder | Classifier:
    if checkpoint.classifier:
        return Classifier(model, labels_tokens=checkpoint.classifier == "token")
    return Embedder(model)


@contextmanager
def traceable_masks(padding: Tensor, config: Any, ahead: _Ahead | None = None) -> Iterator[None]:
    """Changes how transformers makes the attention masks for prompts with this ``padding``.

    transformers 5 cannot tell that torch-xla traces it, and would read the mask, to drop one that
    hides nothing. Both releases look each key up in the padding, one value at a time.
    transformers 4 ignores a config's ``is_causal``.
    """
    visible = partial(_visible, padding, getattr(config, "is_causal", True), ahead)
    token = _replacements.set({"is_tracing": lambda *_, **__: True, "sdpa_mask": visible})
    try:
        yield
    finally:
        _replacements.reset(token)


def _replaceable(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _replacements.get({}).get(name, original)(*args, **kwargs)


def _visible(
    padding: Tensor,
    is_causal: bool,
    ahead: _Ahead | None,
    mask_function: Callable[..., Tensor],
    **named: Any,
) -> Tensor:
    """Returns [B, 1, queries, keys]. As in a decoder's graphs, padding has position 0."""
    if named.get("attention_mask") is not None:  # The model may have padded its prompts further.
        padding = named["attention_mask"].to(padding.dtype)
    rows, keys = (torch.arange(each, device=padding.device) for each in padding.shape)
    queries = (keys * padding)[:, None, :, None]
    allows = partial(mask_function, rows[:, None, None, None], rows[:1])
    is_allowed = allows(queries, keys[None, None, None])
    if not is_causal:
        is_allowed = is_allowed | allows(keys[None, None, None], queries)
    if ahead:
        last = ahead(queries, named.get("local_size") is not None)
        is_allowed = is_allowed | ((keys > queries) & (keys <= last))
    return (is_allowed & (padding[:, None, None] > 0)).expand(-1, -1, len(keys), -1)


for _name in {"is_tracing", "sdpa_mask"} & vars(masking_utils).keys():
    setattr(masking_utils, _name, partial(_replaceable, _name, getattr(masking_utils, _name)))
