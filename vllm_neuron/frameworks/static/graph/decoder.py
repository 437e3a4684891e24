"""Wraps a Hugging Face model as a function of tensors, whose shapes alone select the graph."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.static.graph.attention import interface, llama4
from vllm_neuron.frameworks.static.graph.context import Cache, ForwardContext, current
from vllm_neuron.frameworks.static.graph.layers.sampler import Sampler
from vllm_neuron.frameworks.static.graph.ops import KnownOperators
from vllm_neuron.frameworks.static.graph.parallel import stage
from vllm_neuron.model import miniature
from vllm_neuron.model.architecture import has_attention_registry, has_recurrent_layers
from vllm_neuron.model.locality import Locality
from vllm_neuron.sampling.graph_ops import take_rows


class Decoder(torch.nn.Module):
    """A causal language model that uses our cache. signature.py describes its inputs."""

    def __init__(
        self, model: Any, block_size: int, localities: list[Locality], has_head: bool = True
    ) -> None:
        """``localities`` has one for each layer.

        Without a head, it is a pipeline's stage, and returns hidden states for the next one.
        """
        super().__init__()
        self.model, self.has_head = model, has_head
        self.takes_hidden_states = self.attends_in_tiles = False
        self.cache: Cache
        self.block_size = block_size
        self.is_traced = self.has_bidirectional_tokens = False
        self.exact_sampler: Sampler | None = None
        self.rank: Tensor  # The weight that tells each core which one it is, if the graphs ask.
        self.attends_itself = not (has_attention_registry(model) or has_recurrent_layers(model))
        if not self.attends_itself:
            _use_our_attention(model)
            llama4.mend(model)
        self._first_locality = localities[0]  # A model with its own attention takes one mask.
        for name, module in model.named_modules():
            module.locality = localities[(miniature.layer_of(name) or 0) % len(localities)]
        self._taps: list[str] = []
        if has_head:
            self.watch_head()

    def tap(self, names: list[str]) -> None:
        """Makes the traced graphs return these modules' outputs too, after the logits."""
        self._taps = names
        for name in names:
            self.model.get_submodule(name).register_forward_hook(partial(_keep, name))

    def watch_head(self) -> None:
        """Hooks the output head, so that it computes logits only at ``logits_indices``.

        We still run the whole model, head included, so that it applies its own scaling and capping
        to the logits.
        """
        head = self.model.get_output_embeddings()
        if _pick_positions not in head._forward_pre_hooks.values():
            head.register_forward_pre_hook(_pick_positions)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        slot_mapping: Tensor,
        block_table: Tensor,
        adapters: Tensor,
        logits_indices: Tensor,
        sampling_params: Tensor,
        rows: Tensor | None = None,
        embeddings: Tensor | None = None,
        mm_positions: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Returns logits [B, picks, vocabulary], and the sampler's summary or the taps, if any."""
        context = ForwardContext(
            self.cache,
            positions,
            slot_mapping,
            block_table,
            logits_indices,
            adapters,
            self.is_traced,
            rows,
        )
        context.embeddings, context.mm_positions = embeddings, mm_positions
        context.has_bidirectional_tokens = self.has_bidirectional_tokens
        if self.exact_sampler:
            input_ids = self.exact_sampler.fed_back(input_ids, sampling_params)
        context.tile = interface.TILE if self.attends_in_tiles else None
        token = current.set(context)
        try:
            inputs = {
                "input_ids": input_ids.long(),
                "position_ids": positions.long(),
                "use_cache": False,
            }
            if self.attends_itself:
                length = block_table.shape[1] * self.block_size
                inputs |= interface.own_attention_inputs(self.model, length, self._first_locality)
            hidden = embeddings if self.takes_hidden_states else None
            with KnownOperators() if self.is_traced else nullcontext():
                output = stage.run(self.model, hidden, **inputs)
        finally:
            current.reset(token)
        if not self.has_head:
            return (output,)
        logits = output.float()
        if self.exact_sampler:
            return logits, self.exact_sampler(logits, input_ids, sampling_params, self.rank)
        return logits, *(context.tapped[name] for name in self._taps)


def _use_our_attention(model: Any) -> None:
    for module in model.modules():
        if isinstance(getattr(module, "config", None), transformers.PretrainedConfig):
            module.config._attn_implementation = interface.IMPLEMENTATION


def _keep(name: str, _: torch.nn.Module, inputs: Any, output: Any) -> None:
    """A forward hook that records a tapped module's output."""
    context, tensor = current.get(), output if isinstance(output, Tensor) else output[0]
    if tensor.shape[:2] != context.positions.shape and len(tensor) != context.positions.numel():
        raise UnsupportedError(f"The output of {name} has no row for each token. Remove that tap.")
    context.tapped[name] = tensor.reshape(*context.positions.shape, -1).to(torch.float32, copy=True)


def _pick_positions(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    context, hidden = current.get(None), inputs[0]
    if context is None or context.logits_indices.shape[1] == hidden.shape[1]:
        return None
    return (take_rows(hidden, context.logits_indices),)
