"""Reads the arrays that vLLM's processor made of an item, and identifies the item by them."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from vllm_neuron.towers.registry import fields_of


def arrays_of(feature: Any) -> dict[str, Any]:
    data = feature.data.get_data()
    tensors = {name: data[name] for name in fields_of(feature.modality) if name in data}
    return {
        name: (each.float() if each.is_floating_point() else each).numpy()
        for name, each in tensors.items()
    }


def digest_of(arrays: dict[str, Any]) -> str:
    """vLLM's own identifier may be one that the client chose, or differ for each request."""
    digest = hashlib.sha256(str([each.shape for each in arrays.values()]).encode())
    for each in arrays.values():
        digest.update(np.ascontiguousarray(each).data)
    return digest.hexdigest()
