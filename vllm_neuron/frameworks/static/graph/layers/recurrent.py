"""Layers that keep a state for each sequence: gated delta nets, Mamba-2 and short convolutions.

A layer is recognized by its parts, and gets a forward method of ours. That keeps the state in our
cache, leaves it alone for padding, and takes its sizes from the weights, so that it also runs on
one core's share. The model's own code is the reference for it in equivalence.py.
"""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vllm_neuron.frameworks.static.graph.context import current
from vllm_neuron.frameworks.static.graph.layers import linear, scans
from vllm_neuron.frameworks.static.graph.parallel.shards import Heads, Shard, evenly
from vllm_neuron.sampling.graph_ops import split, take_rows

# The Shard of each tensor that is split by its first dimension, and that of out_proj's inputs.
Shards = tuple[dict[str, Shard], Shard]


class Kind(NamedTuple):
    parts: set[str]  # The names of its submodules and parameters.
    forward: Callable[..., Tensor]
    shares: Callable[[Any, int], Shards]


def kind_of(layer: Any) -> Kind | None:
    if not hasattr(layer, "out_proj"):
        return None
    parts = {*layer._modules, *layer._parameters, *layer._buffers} - {"act", "norm_groups"}
    return next((kind for kind in _KINDS if kind.parts == parts), None)


def patch(model: Any) -> None:
    """Gives each of the model's recurrent layers our forward method."""
    for layer in model.modules():
        if kind := kind_of(layer):
            layer.forward = MethodType(kind.forward, layer)
            if kind.forward is _mamba:
                size = getattr(layer.norm, "group_size", layer.intermediate_size) // layer.head_dim
                groups = torch.arange(layer.num_heads) // size
                members = groups[:, None] == torch.arange(layer.num_heads // size)
                layer.register_buffer("norm_groups", members.float(), persistent=False)


def _convolved(convolution: Any, inputs: Tensor) -> Tensor:
    """Applies a causal depthwise convolution to [B, T, channels]. Its state is its last inputs."""
    context, (count, channels) = current.get(), inputs.shape[1:]
    taps = convolution.weight[:, 0].float().unbind(1)
    states, index, reach = context.states, context.next_layer(), len(taps) - 1
    (stored,) = states.read(index, (reach, channels), inputs.dtype)
    earlier, length = stored[:, :reach], stored.shape[1]
    for at in range(1, length - reach + 1):
        is_next = states.accepted[:, None, None] == at
        earlier = torch.where(is_next, stored[:, at : at + reach], earlier)
    window = torch.cat([earlier, inputs], 1)
    parts = [window] if states.defers else []
    for each in states.folded:
        last = each.counts[:, None] + torch.arange(reach, device=inputs.device)
        parts.append(take_rows(each.of(window), last))
    states.write(index, [_padded(each, length) for each in parts])
    terms = [window[:, at : at + count].float() * tap for at, tap in enumerate(taps)]
    outputs: Tensor = sum(terms[1:], terms[0])
    return outputs if convolution.bias is None else outputs + convolution.bias


def _scanned(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Any) -> Tensor:
    """Runs ``scans.scan`` on [B, T, heads, size] tensors, of which queries and keys are grouped."""
    context, (batch, _, heads, _) = current.get(), value.shape
    states, index = context.states, context.next_layer()

    def by_head(tensor: Tensor) -> Tensor:
        tensor = _first(tensor.float().transpose(1, 2), states.query_lens)
        return tensor[:, :, None].expand(-1, -1, heads // tensor.shape[1], -1, -1).flatten(0, 2)

    stored, pending = states.read(index, (heads, key.shape[3], value.shape[3]), torch.float32)
    state = scans.advanced(stored, _first(pending, states.accepted))
    query, key, value, log_decay = map(by_head, (query, key, value, log_decay[..., None]))
    beta = None if beta is None else by_head(beta[..., None])
    outputs, written = scans.scan(query, key, value, log_decay, beta, state.flatten(0, 1))
    tokens = torch.cat([key, written, log_decay], 2).unflatten(0, (batch, heads))
    parts = [(state, _padded(tokens, pending.shape[2]))] if states.defers else []
    for each in states.folded:
        later = scans.advanced(each.of(state), _first(each.of(tokens), each.counts))
        parts.append((later, later.new_zeros(len(later), *pending.shape[1:])))
    states.write(index, *zip(*parts, strict=True))
    return outputs.reshape(batch, heads, *outputs.shape[1:]).transpose(1, 2)


def _first(tokens: Tensor, counts: Tensor) -> Tensor:
    """Keeps each row's first ``counts`` tokens of [B, heads, T, size], and zeroes the others."""
    is_kept = torch.arange(tokens.shape[2], device=tokens.device) < counts[:, None]
    return torch.where(is_kept[:, None, :, None], tokens, 0.0)


def _padded(tokens: Tensor, length: int) -> Tensor:
    missing = length - tokens.shape[-2]
    return functional.pad(tokens, (0, 0, 0, missing)) if missing else tokens


def _delta_net(layer: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    heads, key_size, value_size = len(layer.A_log), layer.head_k_dim, layer.head_v_dim
    keys = (len(layer.conv1d.weight) - heads * value_size) // 2
    if hasattr(layer, "in_proj_qkv"):
        projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
        mixed, gate, beta, rate = (each(hidden_states) for each in projections)
    else:  # Qwen3-Next keeps together all that belongs to one key head.
        groups = keys // key_size
        values = heads // groups * value_size
        grouped = layer.in_proj_qkvz(hidden_states).unflatten(2, (groups, -1))
        *parts, gate = split(grouped, [key_size, key_size, values, values])
        mixed = torch.cat([each.flatten(2) for each in parts], 2)
        pairs = layer.in_proj_ba(hidden_states).unflatten(2, (groups, -1))
        beta, rate = (each.flatten(2) for each in pairs.chunk(2, 3))
    mixed = functional.silu(_convolved(layer.conv1d, mixed))
    query, key, value = split(mixed, [keys, keys, heads * value_size])
    query, key = (_of_unit_length(each.unflatten(2, (-1, key_size))) for each in (query, key))
    log_decay = -layer.A_log.float().exp() * functional.softplus(rate.float() + layer.dt_bias)
    value = value.unflatten(2, (heads, value_size))
    outputs = _scanned(query * key_size**-0.5, key, value, log_decay, beta.sigmoid())
    outputs = outputs.to(hidden_states.dtype).reshape(-1, value_size)
    outputs = layer.norm(outputs, gate.reshape(-1, value_size))
    result: Tensor = layer.out_proj(outputs.reshape(*hidden_states.shape[:2], -1))
    return result


def _of_unit_length(vectors: Tensor) -> Tensor:
    return vectors * ((vectors * vectors).sum(-1, keepdim=True) + 1e-6).rsqrt()


def _delta_net_shares(layer: Any, tp: int) -> Shards:
    heads = Heads(layer.num_k_heads, layer.num_v_heads // layer.num_k_heads, tp)
    keys, values = heads.by_group(layer.head_k_dim), heads.by_head(layer.head_v_dim)
    shares = {
        **dict.fromkeys(("in_proj_qkv.weight", "conv1d.weight"), keys + keys + values),
        **dict.fromkeys(
            ("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias"), heads.by_head(1)
        ),
        "in_proj_z.weight": values,
        "in_proj_qkvz.weight": heads.interleaved(2 * layer.head_k_dim, *[layer.head_v_dim] * 2),
        "in_proj_ba.weight": heads.interleaved(0, 1, 1),
    }
    return shares, values


def _mamba(layer: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    heads, channels = len(layer.A_log), len(layer.conv1d.weight)
    values = heads * layer.head_dim
    gate, mixed, step = split(layer.in_proj(hidden_states), [values, channels, heads])
    mixed = layer.act(_convolved(layer.conv1d, mixed))
    value, *grouped = split(mixed, [values, *[(channels - values) // 2] * 2])
    key, query = (each.unflatten(2, (-1, layer.ssm_state_size)) for each in grouped)
    value, gate = (each.float().unflatten(2, (heads, -1)) for each in (value, gate))
    shortest, longest = layer.time_step_limit
    step = functional.softplus(step.float() + layer.dt_bias).clamp(shortest, min(longest, 1e30))
    log_decay = -layer.A_log.float().exp() * step
    outputs = _scanned(query, key, value * step[..., None], log_decay, None)
    outputs = (outputs + value * layer.D[:, None]) * functional.silu(gate)
    # A group of the norm may lie on several cores. ``norm_groups`` says which heads are in each.
    squares = linear.summed(layer.out_proj, (outputs * outputs).sum(3) @ layer.norm_groups)
    size = layer.intermediate_size // layer.norm_groups.shape[1]
    scales = (squares / size + layer.norm.variance_epsilon).rsqrt() @ layer.norm_groups.T
    outputs = (outputs * scales[..., None]).flatten(2) * layer.norm.weight
    result: Tensor = layer.out_proj(outputs.to(hidden_states.dtype))
    return result


def _mamba_shares(layer: Any, tp: int) -> Shards:
    heads = Heads(layer.n_groups, layer.num_heads // layer.n_groups, tp)
    keys, values = heads.by_group(layer.ssm_state_size), heads.by_head(layer.head_dim)
    channels, each = values + keys + keys, heads.by_head(1)
    shares = {
        **dict.fromkeys(("in_proj.weight", "in_proj.bias"), values + channels + each),
        **dict.fromkeys(("conv1d.weight", "conv1d.bias"), channels),
        **dict.fromkeys(("A_log", "D", "dt_bias", "norm_groups"), each),
        "norm.weight": values,
    }
    return shares, values


def _short_convolution(layer: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    before, after, inputs = layer.in_proj(hidden_states).chunk(3, 2)
    outputs = after * _convolved(layer.conv, before * inputs)
    result: Tensor = layer.out_proj(outputs.to(hidden_states.dtype))
    return result


def _short_convolution_shares(layer: Any, tp: int) -> Shards:
    channels = evenly(layer.conv.in_channels, tp)
    shares = {
        **dict.fromkeys(("in_proj.weight", "in_proj.bias"), channels + channels + channels),
        **dict.fromkeys(("conv.weight", "conv.bias"), channels),
    }
    return shares, channels


_SCANNING = {"conv1d", "A_log", "dt_bias", "norm", "out_proj"}
_KINDS = [
    *(
        Kind(_SCANNING | {f"in_proj_{name}" for name in names}, _delta_net, _delta_net_shares)
        for names in (("qkv", "z", "b", "a"), ("qkvz", "ba"))
    ),
    Kind(_SCANNING | {"in_proj", "D"}, _mamba, _mamba_shares),
    Kind({"in_proj", "conv", "out_proj"}, _short_convolution, _short_convolution_shares),
]
