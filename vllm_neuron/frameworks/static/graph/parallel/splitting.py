"""Changes a model so that it holds one core's share, as its Plan says."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.frameworks.static.graph.layers import linear
from vllm_neuron.frameworks.static.graph.parallel.collectives import Collectives
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan


def split_layers(model: Any, plan: Plan, cores: Collectives, joins_head: bool) -> None:
    """The split weights are left uninitialized, because tracing needs only their shapes."""
    for owner, module in model.named_modules():
        for leaf, parameter in list(module.named_parameters(recurse=False)):
            if (name := f"{owner}.{leaf}") in plan.sharded_dims:
                share = parameter.new_empty(plan.shape(name, parameter))
                setattr(module, leaf, torch.nn.Parameter(share, requires_grad=False))
        if owner in plan.summed:
            module.cores = cores
            linear.patch(module)
        if owner in plan.joined and (joins_head or module is not model.get_output_embeddings()):
            module.register_forward_hook(partial(_join, cores, plan.joined[owner]))


def _join(cores: Collectives, width: int, _: Any, inputs: Any, output: Tensor) -> Tensor:
    return cores.join(output)[..., :width].contiguous()
