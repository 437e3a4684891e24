"""Tells a TNX model where its weights are. It reads them later, a layer at a time."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.model.weights.decoder_weights import lazy_tensors
from vllm_neuron.model.weights.lazy import Lazy

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


def attach(model: Any, spec: GraphSpec) -> None:
    if spec.model.is_plain:
        model.load_state_dict_dir(spec.model.path)
        return
    # TNX reads only floats under its own names, so each module gets a reader of ours.
    tensors = {name.removeprefix("model."): t for name, t in lazy_tensors(spec.model).items()}
    for name, other in (_HEAD, _EMBEDDING), (_EMBEDDING, _HEAD):  # Only one of a tie is stored.
        if other in tensors:
            tensors.setdefault(name, tensors[other])
    for name, module in model.chkpt_model.named_modules():
        module.materialize = partial(_materialize, module, name, tensors)


@torch.no_grad()
def _materialize(module: Any, prefix: str, tensors: Mapping[str, Lazy]) -> None:
    for name, parameter in module.named_parameters(prefix):
        if tensor := tensors.get(name.removeprefix("model.")):
            if torch.nn.parameter.is_lazy(parameter):
                parameter.materialize(tensor.shape)
            tensor.fill(parameter.data)
