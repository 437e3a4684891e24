"""Wraps a Hugging Face model as a function of tensors, whose shapes alone select the graph."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.static.graph.attention import cross, hugging_face, llama4
from vllm_neuron.frameworks.static.graph.attention.backend import AttentionBackend
from vllm_neuron.frameworks.static.graph.attention.dense import DenseAttention
from vllm_neuron.frameworks.static.graph.attention.drafting import DraftAttention
from vllm_neuron.frameworks.static.graph.attention.kv_cache import KVCache
from vllm_neuron.frameworks.static.graph.attention.paged import PagedAttention
from vllm_neuron.frameworks.static.graph.context import ForwardContext, current
from vllm_neuron.frameworks.static.graph.draft_head import HeadRunner
from vllm_neuron.frameworks.static.graph.layers import input_embeds
from vllm_neuron.frameworks.static.graph.layers.sampler import Sampler
from vllm_neuron.frameworks.static.graph.ops import KnownOperators
from vllm_neuron.frameworks.static.graph.parallel import stage
from vllm_neuron.frameworks.static.graph.signature import DecoderInputs, SamplerInputs
from vllm_neuron.model import draft_heads
from vllm_neuron.model.architecture import attends_itself
from vllm_neuron.sampling.graph_ops import take_rows
from vllm_neuron.towers.base import Tower


class Decoder(torch.nn.Module):
    """A causal language model that uses our cache. signature.py describes its inputs."""

    def __init__(self, model: Any, has_head: bool = True) -> None:
        """Without a head, it is a pipeline's stage, and returns hidden states for the next one."""
        super().__init__()
        self.model, self.has_head = model, has_head
        self.cache: KVCache
        self.tower = Tower()  # The one whose vectors it takes.
        self.exact_sampler: Sampler | None = None
        self.rank: Tensor  # The weight that tells each core which one it is, if the graphs ask.
        self.attends_itself = attends_itself(model)
        if not self.attends_itself:
            hugging_face.patch(model)
            llama4.patch(model)
        self._taps: list[str] = []
        head = draft_heads.of(model)
        self._drafter = HeadRunner(model, head) if head else None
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
        if _keep_logits_indices not in head._forward_pre_hooks.values():
            head.register_forward_pre_hook(_keep_logits_indices)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor | None = None,
        adapters: Tensor | None = None,
        logits_indices: Tensor | None = None,
        slot_mapping: Tensor | None = None,
        block_table: Tensor | None = None,
        window_tables: Tensor | None = None,
        window_starts: Tensor | None = None,
        pages: Tensor | None = None,
        window_pages: Tensor | None = None,
        sampling_params: Tensor | None = None,
        state_indices: Tensor | None = None,
        query_lens: Tensor | None = None,
        snapshots: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        mm_positions: Tensor | None = None,
        hidden_states: Tensor | None = None,
        previous_slots: Tensor | None = None,
        draft_positions: Tensor | None = None,
        encoder_rows: Tensor | None = None,
        token_masks: Tensor | None = None,
        encoder_states: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """Returns the outputs of signature.py. NxD wants every input spelled out here."""
        given = locals()
        if self.exact_sampler and token_masks is not None:
            masked = SamplerInputs(*(given[name] for name in SamplerInputs._fields))
            return self.exact_sampler.sample_kept(masked, self.rank)
        if encoder_states is not None and encoder_rows is not None:
            return (cross.store(self.model, self.cache, encoder_states, encoder_rows),)
        inputs = DecoderInputs(*(given[name] for name in DecoderInputs._fields))
        if self.exact_sampler and sampling_params is not None:
            input_ids = self.exact_sampler.fed_back(input_ids, sampling_params)
        context = ForwardContext(inputs, self.cache, self._backend(inputs))
        token = current.set(context)
        try:
            named = {"input_ids": input_ids.long(), "position_ids": inputs.positions.long()}
            own = hugging_face.own_attention_inputs(self.model) if self.attends_itself else {}
            operators = KnownOperators() if self.cache.is_traced else nullcontext()
            with operators, input_embeds.given(inputs_embeds, mm_positions):
                if self._drafter and draft_positions is not None:
                    return (self._drafter.drafts(context),)
                output = stage.run(self.model, hidden_states, **{"use_cache": False} | named | own)
                if self._drafter:
                    self._drafter.cache(context, input_ids)
        finally:
            current.reset(token)
        if not self.has_head:
            return (output,)
        logits = output.float()
        if self.exact_sampler:
            return logits, self.exact_sampler(logits, input_ids, sampling_params, self.rank)
        return logits, *(context.tapped[name] for name in self._taps)

    def _backend(self, inputs: DecoderInputs) -> AttentionBackend:
        if inputs.draft_positions is not None:
            return DraftAttention(self.cache, inputs)
        if inputs.pages is not None or inputs.window_pages is not None:
            return PagedAttention(self.cache, inputs)
        return DenseAttention(self.cache, inputs, self.tower.is_bidirectional)


def _keep(name: str, _: torch.nn.Module, inputs: Any, output: Any) -> None:
    """A forward hook that records a tapped module's output."""
    context, tensor = current.get(), output if isinstance(output, Tensor) else output[0]
    if (
        tensor.shape[:2] != context.inputs.positions.shape
        and len(tensor) != context.inputs.positions.numel()
    ):
        raise UnsupportedError(f"The output of {name} has no row for each token. Remove that tap.")
    context.tapped[name] = tensor.reshape(*context.inputs.positions.shape, -1).to(
        torch.float32, copy=True
    )


def _keep_logits_indices(
    _: torch.nn.Module, inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...] | None:
    context, hidden = current.get(None), inputs[0]
    if context is None or context.inputs.logits_indices.shape[1] == hidden.shape[1]:
        return None
    return (take_rows(hidden, context.inputs.logits_indices),)
