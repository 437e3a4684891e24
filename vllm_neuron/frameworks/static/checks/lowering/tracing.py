"""Lowers each graph of one core to HLO, in the steps that torch-neuronx's tracer takes."""

from __future__ import annotations

from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch_xla.core import xla_builder, xla_model

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.static.checks.lowering.hlo import Lowered, Source, parse
from vllm_neuron.frameworks.static.graph import builder
from vllm_neuron.frameworks.static.graph.parallel.collectives import Collectives

_XLA = torch_xla._XLAC


@torch.no_grad()
def lower(spec: GraphSpec) -> list[Lowered]:
    cores, group = Collectives(spec.tp), [list(range(spec.tp))]
    module = builder.to_trace(spec, cores).to("xla")  # The move unties tied weights.
    if spec.tp > 1:  # xla_model.all_reduce would do nothing, as this process has one device.
        cores.sum = lambda part: _XLA._xla_all_reduce("sum", part, 1.0, group, False)
        cores.gather = lambda share: xla_model.all_gather(share, -1, group, pin_layout=False)
        cores.sum_among = lambda part, size: _XLA._xla_all_reduce(
            "sum", part, 1.0, cores.groups(size), False
        )
        cores.gather_among = lambda share, dim, size: xla_model.all_gather(
            share, dim, cores.groups(size), pin_layout=False
        )
    graphs = [_lower(module, spec, *each) for each in builder.examples(spec, module).items()]
    _XLA._clear_pending_irs(str(torch_xla.device()))
    return graphs


def _lower(module: Any, spec: GraphSpec, tag: str, example: dict[str, Tensor]) -> Lowered:
    inputs = {name: each.to("xla") for name, each in example.items()}
    states = dict(module.named_buffers())
    context = _XLA.lowering.LoweringContext()
    context.build([*module(**inputs), *module.buffers()])
    # The next graph must not depend on this one's new states, nor on its last collective.
    for name, state in states.items():
        owner, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(owner), leaf, state)
    _XLA._set_all_reduce_token(_XLA._xla_get_default_device(), None)

    weights = dict(module.named_parameters())
    named = [
        *((Source("input"), each) for each in inputs.values()),
        *((Source("state", name), each) for name, each in states.items()),
        *((Source("weight", name), each) for name, each in weights.items()),
    ]
    known = {context.tensor_parameter_id(tensor): source for source, tensor in named}
    sources = {
        number: known.get(number) or Source("constant", value=None if each.dim() else each.item())
        for number, each in context.device_parameter_id_tensor_mapping().items()
    }
    read = {
        name: (tuple(weights[name].shape), weights[name].dtype)
        for role, name, _ in sources.values()
        if role == "weight"
    }
    text = xla_builder.get_computation_hlo(
        xla_builder.computation_from_module_proto(tag, context.hlo())
    )
    return Lowered(spec, tag, example, parse(text, sources), read)
