"""The recurrences of gated delta nets and of Mamba-2, as matrix products in float32.

Each head has a state matrix. For every token the state decays, gains the outer product of a key and
a value, and is read with a query. The delta rule first takes from the value what the state already
returns for that key.

Below, N counts the heads of all rows, T is the number of tokens, and K and V are the sizes of a key
and of a value. Every product has three dimensions, because the compiler has crashed on a delta rule
with more (NCC_INLA001, in NxDI's port of Qwen3.5).
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from vllm_neuron.sampling.graph_ops import constant, in_groups, split

_CHUNK = 64


def scan(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the outputs [N, T, V], and the value that each token writes to the state [N, K, V].

    ``log_decay`` and the delta rule's ``beta`` are [N, T, 1]. Mamba-2 has no ``beta``. A token
    whose key and ``log_decay`` are zero leaves the state as it is.
    """
    heads, count = query.shape[:2]
    if count == 1:
        return _step(query, key, value, log_decay.exp(), beta, state)
    size = min(_CHUNK, 1 << (count - 1).bit_length())

    def in_chunks(tensor: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(tensor, (0, 0, 0, -count % size))
        return padded.reshape(-1, size, tensor.shape[2])

    query, key, value, log_decay = map(in_chunks, (query, key, value, log_decay))
    is_past = constant(np.tri(size, dtype=bool), query)
    total = is_past.float() @ log_decay  # From the chunk's start to each token.
    between = torch.where(is_past, total - total.mT, -torch.inf).exp()
    reading = query * total.exp()
    if beta is not None:
        # Each token's correction depends on the earlier ones', which is a triangular system.
        beta = in_chunks(beta)
        solve = _inverse(beta * (key @ key.mT) * between) * beta.mT
        value, reading = solve @ value, torch.cat([reading, solve @ (key * total.exp())], 1)
    last = total[:, -1:]
    parts = reading, value, query @ key.mT * between, (key * (last - total).exp()).mT, last.exp()
    outputs: list[Tensor] = []
    values: list[Tensor] = []
    by_chunk = (each.unflatten(0, (heads, -1)).unbind(1) for each in parts)
    for reads, written, within, writing, kept in zip(*by_chunk, strict=True):
        read = reads @ state
        if beta is not None:
            written = written - read[:, size:]
        outputs.append(read[:, :size] + within @ written)
        values.append(written)
        if len(values) * size < count:
            state = state * kept + writing @ written
    return torch.cat(outputs, 1)[:, :count], torch.cat(values, 1)[:, :count]


def advanced(state: Tensor, tokens: Tensor) -> Tensor:
    """Returns the ``state`` [B, heads, K, V] after some ``tokens`` [B, heads, T, K + V + 1].

    Each token is its key, the value that it writes, and the logarithm of its decay.
    """
    key, written, log_decay = split(tokens.flatten(0, 1), [*state.shape[2:], 1])
    gained = key.mT * written if key.shape[1] == 1 else (key * _later(log_decay).exp()).mT @ written
    return state * log_decay.sum(1).exp().reshape(*state.shape[:2], 1, 1) + gained.view(state.shape)


def _later(values: Tensor) -> Tensor:
    """Sums, for each of the tokens in [N, T, 1], the values of those after it."""
    heads, count = values.shape[:2]
    chunks = in_groups(values[..., 0], min(count, _CHUNK), 0.0)
    within, between = (
        each @ constant(np.tri(each.shape[-1], k=-1, dtype=np.float32), each)
        for each in (chunks, chunks.sum(2))
    )
    return (within + between[..., None]).reshape(heads, -1, 1)[:, :count]


def _step(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Takes one token. Each product with the state costs a transpose of it, so there is one."""
    read = (query if beta is None else torch.cat([query, key], 1)) @ state * decay
    written = value if beta is None else beta * (value - read[:, 1:])
    return read[:, :1] + (query * key).sum(2, keepdim=True) * written, written


def _inverse(matrix: Tensor) -> Tensor:
    """Returns the inverse of the identity plus the part of ``matrix`` below its diagonal.

    The compiler has no triangular solve. Each round joins pairs of inverted diagonal blocks, which
    stays accurate when keys are alike, as a power series would not.
    """
    places = np.arange(matrix.shape[-1])
    inverse, size = constant(np.eye(len(places), dtype=np.float32), matrix), 1
    while size < len(places):
        blocks = places // size
        joins = (blocks[:, None] % 2 == 1) & (blocks[None] == blocks[:, None] - 1)
        inverse = inverse - inverse @ torch.where(constant(joins, matrix), matrix, 0.0) @ inverse
        size *= 2
    return inverse
