"""The NKI kernels that NxDI launches by default on these chips, with their rules for shapes.

The rules of the sliding-window kernel are those of its source. The others are closed, so their
layouts and rules are inferred from how NxDI calls them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nxdi_on_cpu.ranks import this_rank

_PARTITIONS = 128  # Of a core's on-chip memory. A head must fit across them.
_SHORTEST = 512
_QUERIES_AT_ONCE = 512  # Keeps the scores of a long prompt small.


class Kernel:
    """Launched as ``kernel(...)`` or ``kernel[grid](...)``. A trace notes each launch's kind."""

    def __init__(self, kind: str, function: Callable[..., Any]) -> None:
        self._kind = kind
        self._function = function

    def __getitem__(self, grid: Any) -> Kernel:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        getattr(this_rank, "launched", set()).add(self._kind)
        return self._function(*args, **kwargs)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    *,
    causal: bool = True,
    window: int | None = None,
    prior: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Tensor:
    """All are [heads, tokens, head size]. ``prior`` is keys, values, and which of them count."""
    heads, length, size = q.shape
    assert k.shape == v.shape == q.shape, f"{q.shape}, {k.shape} and {v.shape} must be equal"
    assert q.dtype == k.dtype == v.dtype, "The kernel takes one dtype"
    assert size <= _PARTITIONS, f"The kernel takes heads of up to {_PARTITIONS}, not {size}"
    assert length >= _SHORTEST, f"The kernel takes at least {_SHORTEST} tokens, not {length}"
    cached = 0
    if prior:
        keys, values, used = prior
        assert keys.shape == values.shape == (heads, used.shape[-1], size)
        assert used.numel() == used.shape[-1], "The kernel takes one sequence"
    if q.is_meta:
        return torch.empty_like(q)
    if prior:
        keys, values = (each[:, used.flatten().bool()] for each in (keys, values))
        k, v, cached = torch.cat([keys, k], 1), torch.cat([values, v], 1), keys.shape[1]
    parts = []
    for start in range(0, length, _QUERIES_AT_ONCE):
        end = min(start + _QUERIES_AT_ONCE, length)
        first = max(cached + start - window, 0) if window else 0
        last = cached + (end if causal else length)
        queries, places = torch.arange(cached + start, cached + end), torch.arange(first, last)
        mask = queries[:, None] >= places if causal else None
        if window:
            mask &= queries[:, None] - window < places
        operands = q[:, start:end], k[:, first:last], v[:, first:last]
        operands = (each[None].float().contiguous() for each in operands)
        parts.append(functional.scaled_dot_product_attention(*operands, mask, scale=scale)[0])
    return torch.cat(parts, 1).to(q.dtype)


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    out: Tensor,
    kernel_name: str,
    use_dma_transpose: bool = True,
) -> None:
    out.copy_(_attend(q.mT, k.mT, v, scale, causal="Causal" in kernel_name).mT)


def _prefix(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_prior: Tensor,
    v_prior: Tensor,
    mask: Tensor,
    scale: float,
    out: Tensor,
    kernel_name: str,
) -> None:
    out.copy_(_attend(q.mT, k, v, scale, prior=(k_prior, v_prior, mask)).mT)


def _window(q: Tensor, k: Tensor, v: Tensor, window_size: tuple[int, int], config: Any) -> Tensor:
    size, length = q.shape[2:]
    assert length % config.seq_tile_size == 0, f"{config.seq_tile_size} does not divide {length}"
    operands = (each.flatten(0, 1) for each in (q.mT, k.mT, v))
    return _attend(*operands, size**-0.5, window=window_size[0] + 1).unflatten(0, q.shape[:2])


def _context(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    *,
    causal_mask: bool,
    tp_q: bool,
    tp_k: bool,
    tp_out: bool,
    k_prior: Tensor | None = None,
    v_prior: Tensor | None = None,
    prior_used_len: Tensor | None = None,
    sliding_window: int | None = None,
) -> Tensor:
    """The one kernel of SDK 2.29. Each ``tp_`` argument asks it to transpose that tensor."""
    q, k, prior = q if tp_q else q.mT, k if tp_k else k.mT, None
    if k_prior is not None:
        used = torch.arange(v_prior.shape[1]) < prior_used_len
        prior = k_prior if tp_k else k_prior.mT, v_prior, used
    out = _attend(q, k, v, scale, causal=causal_mask, window=sliding_window, prior=prior)
    return out.mT if tp_out else out


def _experts(
    hidden_states: Tensor,
    expert_affinities_masked: Tensor,
    gate_up_proj_weight: Tensor,
    down_proj_weight: Tensor,
    block_size: int,
    token_position_to_id: Tensor,
    block_to_expert: Tensor,
    output: Tensor,
    gate_up_proj_scale: Tensor | None = None,
    down_proj_scale: Tensor | None = None,
    **_: Any,
) -> None:
    """Each block of tokens goes through one expert. The activation is always SiLU."""
    if gate_up_proj_scale is not None or down_proj_scale is not None:
        raise NotImplementedError("8-bit experts need the Neuron SDK")
    experts, hidden, _two, inner = gate_up_proj_weight.shape
    assert down_proj_weight.shape == (experts, inner, hidden)
    _check_experts(hidden, block_size, inner)
    assert token_position_to_id.numel() == block_to_expert.numel() * block_size
    affinities = expert_affinities_masked.view(len(hidden_states), experts)
    if hidden_states.is_meta:
        return
    blocks = token_position_to_id.view(-1, block_size).long()
    for block, expert in zip(blocks, block_to_expert.flatten().tolist(), strict=True):
        tokens = block[block >= 0]
        gate, up = torch.einsum("th,hgi->gti", hidden_states[tokens], gate_up_proj_weight[expert])
        made = (functional.silu(gate) * up) @ down_proj_weight[expert]
        output.index_add_(0, tokens, made * affinities[tokens, expert, None])


def _check_experts(hidden_size: int, block_size: int, intermediate_size_tp: int) -> None:
    """NxD asks first, and uses plain PyTorch if this raises. SDK 2.29 has these rules in source."""
    assert block_size in (128, 256, 512, 1024)
    assert hidden_size in range(512, 8192 + 1, 512)
    assert intermediate_size_tp % 16 == 0


def _cumsum(x: Tensor, out: Tensor | None = None, axis: int = -1) -> Tensor:
    return x.cumsum(axis) if out is None else out.copy_(x.cumsum(axis))


_PRIVATE, _EARLY = "neuronxcc.nki._private_kernels", "neuronxcc.nki._pre_prod_kernels"
_EXPERTS = {
    "blockwise_mm": Kernel("experts", _experts),
    "check_blockwise_mm_kernel_compatibility": _check_experts,
}
# What each module of the SDK holds.
MEMBERS: dict[str, dict[str, Any]] = {
    f"{_PRIVATE}.attention": {"attention_isa_kernel": Kernel("attention", _flash)},
    f"{_PRIVATE}.prefix_caching_attention": {
        "prefix_caching_attention_fwd_isa_kernel": Kernel("attention", _prefix)
    },
    "nkilib.core.attention.attention_cte": {"attention_cte": Kernel("attention", _context)},
    f"{_PRIVATE}.blockwise_mm": _EXPERTS,
    f"{_EARLY}.blockwise_mm": _EXPERTS,
    f"{_PRIVATE}.cumsum": {"cumsum": Kernel("cumsum", _cumsum)},
    "nkilib.core.cumsum.cumsum": {"cumsum": Kernel("cumsum", _cumsum)},
}


def install() -> None:
    """The rest, which needs the libraries imported."""
    from neuronx_distributed.modules.moe import expert_mlps_v2
    from neuronx_distributed_inference.modules.attention import attention_base

    if hasattr(attention_base, "flash_fwd"):  # NxDI's own, which is written in NKI.
        attention_base.flash_fwd = Kernel("attention", _window)
    can_use = expert_mlps_v2.can_use_blockwise_matmul_nki

    def can_use_on_a_device(**arguments: Any) -> bool:
        return can_use(**arguments | {"device": torch.device("xla")})

    expert_mlps_v2.can_use_blockwise_matmul_nki = can_use_on_a_device
