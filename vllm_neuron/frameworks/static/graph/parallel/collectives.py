"""Changes a model so that it holds one core's share, and exchanges results with the other cores."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.frameworks.static.graph.layers import linear
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.sampling.graph_ops import one_hot


class Collectives:
    """The collectives. Until the caller replaces them with NxD's, they only get shapes right."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.gather: Callable[[Tensor], Tensor] = lambda share: torch.cat([share] * count, -1)
        self.sum: Callable[[Tensor], Tensor] = lambda part: part
        # If this is set, it returns the core's rank, and the cores join by a sum and never gather.
        self.rank_for_sums: Callable[[], Tensor] | None = None

    def join(self, share: Tensor) -> Tensor:
        """Joins all cores' tensors along the last dimension."""
        if not self.rank_for_sums:
            return self.gather(share)
        is_own = one_hot(self.rank_for_sums()[0], self.count)[:, None]
        return self.sum(torch.where(is_own, share[..., None, :], 0).flatten(-2))


def split_layers(model: Any, plan: Plan, cores: Collectives, joins_head: bool) -> None:
    """The split weights are left uninitialized, because tracing needs only their shapes."""
    for owner, module in model.named_modules():
        for leaf, parameter in list(module.named_parameters(recurse=False)):
            if (name := f"{owner}.{leaf}") in plan.cuts:
                share = parameter.new_empty(plan.shape(name, parameter))
                setattr(module, leaf, torch.nn.Parameter(share, requires_grad=False))
        if owner in plan.summed:
            module.cores = cores
            linear.adopt(module)
        if owner in plan.joined and (joins_head or module is not model.get_output_embeddings()):
            module.register_forward_hook(partial(_join, cores, plan.joined[owner]))


def _join(cores: Collectives, width: int, _: Any, inputs: Any, output: Tensor) -> Tensor:
    return cores.join(output)[..., :width].contiguous()
