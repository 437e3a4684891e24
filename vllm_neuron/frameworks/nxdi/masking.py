"""Adds graphs to an NxDI model that only sample, under masks, from the logits that it has kept.

NxD chooses a graph by the shapes of its inputs, and binds state and weights to it by their names.
So these graphs hold no layer of the model, and share the sampler's state by its name alone.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from neuronx_distributed.parallel_layers import parallel_state
from neuronx_distributed.parallel_layers.layers import SPMDRank
from neuronx_distributed_inference.models.model_wrapper import DecoderModelInstance, ModelWrapper
from torch import Tensor

from vllm_neuron.device.interface import Row
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.nxdi.graph_patches import Sampler, sampler_sizes
from vllm_neuron.frameworks.nxdi.support import MASK_GRAPHS
from vllm_neuron.frameworks.runtime import kept_logits, mask_graphs
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket


def add_to(model: Any, spec: GraphSpec) -> None:
    """Puts the graphs after the prefill, since NxD takes both ends of the list for whole models.

    The first graph gives it the state and the weights. The last one tells it which weights must
    keep their layout, and must return as many outputs as the first.
    """
    model.models.insert(1, Wrapper(spec, model.token_generation_model.config))


def of(model: Any) -> Wrapper | None:
    return next((graph for graph in model.models if isinstance(graph, Wrapper)), None)


class Wrapper(ModelWrapper):
    """It is compiled with NxDI's default flags, which keep float32 as it is."""

    def __init__(self, spec: GraphSpec, decode_config: Any) -> None:
        config = copy.deepcopy(decode_config)
        self.buckets = mask_graphs.buckets(spec)
        config.neuron_config.buckets = [[each.batch, each.width] for each in self.buckets]
        super().__init__(config, _Graph, tag=MASK_GRAPHS)
        self.spec, self._sizes = spec, sampler_sizes(spec)

    def input_generator(self) -> list[tuple[Tensor, ...]]:
        return [self._inputs(bucket, [])[0] for bucket in self.buckets]

    def get_model_instance(self) -> Any:
        return _Instance(_Graph, self.config, spec=self.spec)

    def launch(self, bucket: Bucket, rows: Sequence[Row]) -> Any:
        """Starts a call, and returns every core's outputs. NxDI's would give all the same masks."""
        return self.model.nxd_model.forward_async(list(map(list, self._inputs(bucket, rows))))

    def _inputs(self, bucket: Bucket, rows: Sequence[Row]) -> Sequence[tuple[Tensor, ...]]:
        assert self._sizes
        config = self.neuron_config
        width, cores = -(-self._sizes.vocabulary // config.tp_degree), config.local_ranks_size
        return mask_graphs.inputs(self._sizes, bucket.batch, bucket.width, rows, width, cores)


class _Instance(DecoderModelInstance):
    def load_module(self) -> None:
        self.module = self.model_cls(self.config, **self.kwargs)

    def get(self, bucket_rank: int | None, **_: Any) -> tuple[Any, dict[Tensor, int]]:
        """The state's outputs follow the tokens, the logits and the summary."""
        return self.module, self.module.exact_sampler.aliases(3)


class _Graph(torch.nn.Module):
    """Its members have the names that they have in the model."""

    def __init__(self, config: Any, spec: GraphSpec) -> None:
        super().__init__()
        self.rank_util = SPMDRank(world_size=config.neuron_config.tp_degree)
        self.exact_sampler = Sampler(spec, parallel_state.get_tensor_model_parallel_group())

    def forward(self, ids: Tensor, settings: Tensor, masks: Tensor) -> list[Tensor]:
        sampler = self.exact_sampler
        logits = kept_logits.read(sampler.logits, settings, sampler.sizes, ids.shape[1])
        # This writes the logits back, since NxD would take a tensor that is only read for a weight.
        tokens, summary, state = sampler(logits, ids, settings, self.rank_util.get_rank(), masks)
        return [tokens, logits, summary, *state]
