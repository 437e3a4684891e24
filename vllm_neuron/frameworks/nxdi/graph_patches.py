"""What we add to NxDI's graphs: the exact sampler, and a mask over the unused part of a prefix.

A graph that returns no logits also gets an output that shows whether they were finite.

NxDI lets a model class name its own wrapper for each kind of graph, and the wrapper makes the
object that creates the module to be traced. We subclass both, and change that module with hooks.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from neuronx_distributed.parallel_layers.mappings import _gather_along_dim
from neuronx_distributed_inference.models.model_wrapper import DecoderModelInstance, ModelWrapper
from torch import Tensor

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.nxdi import support
from vllm_neuron.frameworks.nxdi.paged_buckets import prefill_pairs
from vllm_neuron.frameworks.runtime import exact_sampler, kept_logits
from vllm_neuron.sampling import in_graph
from vllm_neuron.sampling.graph_format import Sizes

_IDS, _SETTINGS = 0, 4  # Indices of a graph's inputs. NxDI calls the second sampling_params.


def sampler_sizes(spec: GraphSpec) -> Sizes | None:
    """Returns the sizes of this part's exact sampler, or None if it has none."""
    if not support.has_exact_sampler(spec):
        return None
    return exact_sampler.sizes(spec, max(spec.verify_width, 1))


class Wrapper(ModelWrapper):
    def __init__(self, spec: GraphSpec, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._spec, self._sizes = spec, sampler_sizes(spec)
        self.masks_prefix = bool(spec.paging and support.has_additions(spec))
        self._is_paged_prefill = self.masks_prefix and self.neuron_config.is_prefill_stage
        if self._is_paged_prefill:
            self.neuron_config.buckets = prefill_pairs(spec, self.neuron_config.buckets)

    def input_generator(self) -> list[tuple[Tensor, ...]]:
        examples = [list(each) for each in super().input_generator()]
        if self._sizes:
            for example in examples:
                example[_SETTINGS] = exact_sampler.settings(self._sizes, len(example[_SETTINGS]))
        return list(map(tuple, examples))

    def get_model_instance(self) -> Any:
        return _Instance(
            self._spec, self.masks_prefix, self.model_cls, self.config, **self.model_init_kwargs
        )

    def pad_inputs(self, *inputs: Any, **options: Any) -> Any:
        """A paged prefill comes in its graph's shapes. NxDI would move where it starts."""
        return inputs if self._is_paged_prefill else super().pad_inputs(*inputs, **options)


class _Instance(DecoderModelInstance):
    def __init__(
        self, spec: GraphSpec, masks_prefix: bool, *arguments: Any, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._spec, self._masks_prefix = spec, masks_prefix
        self._has_sampler = support.has_exact_sampler(spec)
        config = self.neuron_config
        self._lacks_logits = config.on_device_sampling_config and not config.output_logits

    def load_module(self) -> None:
        super().load_module()
        if self._masks_prefix:
            for layer in self.module.modules():
                if shipped := getattr(layer, "perform_prefix_prefill", None):
                    layer.perform_prefix_prefill = partial(_attend_after_prefix, layer, shipped)
        if self._has_sampler:
            self.module.exact_sampler = _ModelSampler(self.module, self._spec)
        elif self._lacks_logits:
            self.module.first_logits = _FirstLogits(self.module)

    def get(self, bucket_rank: int | None, **options: Any) -> tuple[Any, dict[Tensor, int]]:
        """Returns the module, and for each tensor of its state the output that replaces it."""
        module, aliases = super().get(bucket_rank, **options)
        if self._has_sampler:
            aliases = self.input_output_aliases = module.exact_sampler.join(aliases)
        elif self._lacks_logits:
            aliases = self.input_output_aliases = {each: at + 1 for each, at in aliases.items()}
        return module, aliases


class _FirstLogits:
    """Makes a graph return each position's first logit, right after its tokens.

    NxDI's sampler picks a real token even from NaN logits, so the tokens alone cannot show them.
    """

    def __init__(self, model: Any) -> None:
        self._shipped = model._sample_on_device
        self._logits: Tensor
        model._sample_on_device = self._sample
        model.register_forward_hook(self._add_output)

    def _sample(self, logits: Tensor, *others: Any) -> Any:
        self._logits = logits[:, :, :1].clone()
        return self._shipped(logits, *others)

    def _add_output(self, _: Any, inputs: Any, outputs: list[Tensor]) -> list[Tensor]:
        logits = self._logits
        del self._logits
        return [outputs[0], logits, *outputs[1:]]


class Sampler(torch.nn.Module):
    """The exact sampler. Its state is in parameters, each of which an output replaces."""

    counts: Tensor
    last_tokens: Tensor
    logits: Tensor  # It is there only if other graphs apply masks.

    def __init__(self, spec: GraphSpec, group: Any, width: int | None = None) -> None:
        """``group`` has the cores that share the vocabulary. If it is None, ``width`` is needed."""
        super().__init__()
        sizes = sampler_sizes(spec)
        assert sizes
        self.sizes, self._group = sizes, group
        self._cores: int = group.size() if group else 1
        width = width or -(-sizes.vocabulary // self._cores)
        state = in_graph.State.zeros(sizes, width)._asdict()
        self._keeps_logits = support.applies_masks(spec)
        if self._keeps_logits:
            state["logits"] = kept_logits.zeros(sizes, spec.lookahead + 1, width)
        for name, tensor in state.items():
            self.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))

    def aliases(self, first: int) -> dict[Tensor, int]:
        """Returns the output that replaces each tensor of the state, from output ``first`` on."""
        return {tensor: index for index, tensor in enumerate(self.parameters(), first)}

    def forward(
        self,
        logits: Tensor,
        ids: Tensor,
        settings: Tensor,
        rank: Tensor,
        masks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Returns the tokens, their summary, and the new state."""
        # With expert parallelism, several groups of cores each hold the whole vocabulary.
        shard = in_graph.Shard(rank % self._cores, self._gather)
        sampled = in_graph.sample(logits, ids, settings, self._state(), shard, self.sizes, masks)
        state = list(sampled.state)
        if self._keeps_logits:
            state.append(kept_logits.written(self.logits, logits, settings, self.sizes))
        return sampled.tokens, sampled.summary, state

    def _state(self) -> in_graph.State:
        return in_graph.State(self.counts, self.last_tokens)

    def _gather(self, values: Tensor) -> Any:
        if self._cores == 1:
            return values
        return _gather_along_dim(values, 1, process_group=self._group)


class _ModelSampler(Sampler):
    """Puts the exact sampler in the place of NxDI's.

    The graph's outputs become: NxDI's own results, this core's logits unless those results have the
    whole logits, the sampler's summary, NxDI's state, and the sampler's state.
    """

    def __init__(self, graph: Any, spec: GraphSpec) -> None:
        model = getattr(graph, "target_model", graph)  # A fused graph's draft model stays greedy.
        head = model.lm_head
        if head.gather_output:
            super().__init__(spec, None, head.output_size)
        else:
            super().__init__(spec, head.tensor_parallel_group)
        self._adds_logits = not graph.neuron_config.output_logits
        self._results = 0  # How many of NxDI's outputs come before its state.
        self._ids: Tensor
        self._call: tuple[Tensor, Tensor, list[Tensor]]
        model._sample_on_device = partial(self._sample, model)
        model.register_forward_pre_hook(self._feed_back)
        graph.register_forward_hook(self._add_outputs)

    def join(self, aliases: dict[Tensor, int]) -> dict[Tensor, int]:
        """Returns NxDI's aliases of its state, moved past our outputs, and those of our own."""
        self._results = min(aliases.values())
        moved = {state: index + 1 + self._adds_logits for state, index in aliases.items()}
        return moved | self.aliases(max(moved.values()) + 1)

    def _feed_back(self, _: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self._ids = in_graph.fed_back(inputs[_IDS], inputs[_SETTINGS], self._state())
        return self._ids, *inputs[_IDS + 1 :]

    def _sample(
        self, model: Any, logits: Tensor, settings: Tensor, is_wide: bool, _: bool
    ) -> Tensor:
        tokens, summary, state = self.forward(
            logits, self._ids, settings, model.rank_util.get_rank()
        )
        self._call = logits, summary, state
        return tokens if is_wide else tokens[:, 0]

    def _add_outputs(self, _: Any, inputs: Any, outputs: list[Tensor]) -> list[Tensor]:
        logits, summary, state = self._call
        del self._call, self._ids
        added = [logits, summary] if self._adds_logits else [summary]
        return [*outputs[: self._results], *added, *outputs[self._results :], *state]


def _attend_after_prefix(layer: Any, shipped: Any, *arguments: Any) -> tuple[Tensor, Any]:
    """Attends to a cached prefix and to the new tokens.

    NxDI's kernel honours the prefix's mask. Its code for when there is no kernel does not.
    """
    query, key, value, length, _, is_cached, (old_key, old_value), is_visible = arguments
    strategy = layer.get_flash_attention_strategy(length, has_attention_mask=False)
    if strategy.name != "NONE":
        attended: tuple[Tensor, Any] = shipped(*arguments)
        return attended
    keys = torch.cat([old_key, key], 2).unsqueeze(2)
    values = torch.cat([old_value, value], 2).unsqueeze(2)
    batch, heads, _, size = query.shape
    grouped = query.reshape(batch, key.shape[1], -1, length, size)
    scores = grouped @ keys.transpose(-1, -2) / getattr(layer, "softmax_scale", math.sqrt(size))
    is_cached = is_cached.bool()[:, None, None, :].expand(-1, 1, length, -1)
    mask = torch.cat([is_cached, is_visible], -1).unsqueeze(2)
    scores = torch.where(mask, scores.float(), torch.finfo(torch.float32).min)
    mixed = scores.softmax(-1).to(query.dtype) @ values
    return mixed.reshape(batch, heads, length, size), strategy
