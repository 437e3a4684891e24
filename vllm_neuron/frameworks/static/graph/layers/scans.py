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

from vllm_neuron.sampling.graph_ops import constant

_CHUNK = 64


def scan(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the outputs [N, T, V], and the ``state`` [N, K, V] after the last token.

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
    outputs = []
    by_chunk = (each.unflatten(0, (heads, -1)).unbind(1) for each in parts)
    for reads, written, within, writing, kept in zip(*by_chunk, strict=True):
        read = reads @ state
        if beta is not None:
            written = written - read[:, size:]
        outputs.append(read[:, :size] + within @ written)
        state = state * kept + writing @ written
    return torch.cat(outputs, 1)[:, :count], state


def _step(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Takes one token. Each product with the state costs a transpose of it, so there is one."""
    read = (query if beta is None else torch.cat([query, key], 1)) @ state * decay
    written = value if beta is None else beta * (value - read[:, 1:])
    output = read[:, :1] + (query * key).sum(2, keepdim=True) * written
    return output, state * decay + key.mT * written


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
