"""Finds the quantized layers among a checkpoint's tensors, and stands a float weight in for each.

The tensors that are present decide how a layer is packed, because one checkpoint may mix several
ways and leave some layers in floats. A tensor that nothing here claims keeps its name and its type,
so the audit refuses it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.weights import dequantize
from vllm_neuron.model.weights.formats import StoredFormat
from vllm_neuron.model.weights.lazy import Lazy, Stacked, Stored, Transposed

# Unpacking takes some 20 bytes for each weight, so it goes through a matrix in pieces of this size.
_WEIGHTS_AT_ONCE = 1 << 18
# Activations stay in floats, so their scales are not needed. cache_scales.py reads the cache's.
_OF_ACTIVATIONS = re.compile(
    r".*(\.|_proj_)(input|output|activation|[qkv]|kv|prob)_(global_)?(scale|scale_ub|zero_point)"
)
_INTEGER_EXTRAS = "weight_zero_point", "weight_g_idx"
# Each packing, with the tensors that it needs and those that it may have. The first match counts.
_PACKINGS: list[tuple[type[dequantize.Packing], tuple[str, ...], tuple[str, ...]]] = [
    (dequantize.Nvfp4, ("weight", "weight_scale", "weight_scale_2"), ()),
    (dequantize.Nvfp4, ("weight_packed", "weight_scale", "weight_global_scale"), ()),
    (dequantize.PackedIntegers, ("weight_packed", "weight_scale", "weight_shape"), _INTEGER_EXTRAS),
    (dequantize.Mxfp4, ("weight_packed", "weight_scale"), ()),
    (dequantize.Bytes, ("weight", "weight_scale"), _INTEGER_EXTRAS),
    (dequantize.Bytes, ("weight", "weight_scale_inv"), ()),
]
_BY_METHOD: dict[str, type[dequantize.Packing]] = {"awq": dequantize.Awq, "gptq": dequantize.Gptq}


class Unpacked(Lazy):
    """The float matrix that one layer's quantized tensors stand for."""

    def __init__(
        self, kind: type[dequantize.Packing], parts: Mapping[str, Stored], stored: StoredFormat
    ) -> None:
        self._kind, self._parts, self._format = kind, parts, stored
        headers = {role: part.header() for role, part in parts.items()}
        if "weight_shape" in parts:  # Its two numbers are a header in all but name.
            headers["weight_shape"] = parts["weight_shape"].apart()
        self.shape = kind(headers, stored).shape

    def fill(self, out: Tensor) -> None:
        parts = {role: part.apart() for role, part in self._parts.items()}
        packed = self._kind(parts, self._format)
        height, width = self.shape
        step = 32 * max(1, _WEIGHTS_AT_ONCE // (32 * width))
        for start in range(0, height, step):
            stop = min(start + step, height)
            out[start:stop] = packed.rows(start, stop)


def unpacked(tensors: Mapping[str, Stored], stored: StoredFormat, path: str) -> dict[str, Lazy]:
    """Returns the tensors under the names that they would have in the float checkpoint."""
    layers: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if not _OF_ACTIVATIONS.fullmatch(name):
            layer, dot, role = name.rpartition(".")
            layers[layer + dot][role] = tensor
    result: dict[str, Lazy] = {}
    for layer, parts in layers.items():
        try:
            floats = _take_matrix(parts, stored) | _take_experts(parts, stored, layer)
        except dequantize.MisfitError as error:
            raise UnsupportedError(
                f"{layer.rstrip('.')} in {path} is not stored as {stored.name} is known to be "
                f"({error}), so use the float checkpoint or another quantization of it."
            ) from error
        result |= {layer + role: tensor for role, tensor in {**parts, **floats}.items()}
    return result


def _take_matrix(parts: dict[str, Stored], stored: StoredFormat) -> dict[str, Lazy]:
    """Removes a linear layer's quantized tensors from ``parts``, and returns its weight."""
    packings = _PACKINGS
    if stored.method in _BY_METHOD:
        packings = [(_BY_METHOD[stored.method], ("qweight", "qzeros", "scales"), ("g_idx",))]
    for kind, needed, optional in packings:
        if all(role in parts for role in needed):
            taken = {role: parts.pop(role) for role in (*needed, *optional) if role in parts}
            matrix = Unpacked(kind, taken, stored)
            return {"weight": Transposed(matrix) if kind.is_transposed else matrix}
    return {}


def _take_experts(parts: dict[str, Stored], stored: StoredFormat, layer: str) -> dict[str, Lazy]:
    """Does the same for tensors that hold all the experts of a layer, one after another."""
    floats: dict[str, Lazy] = {}
    for role in list(parts):
        if role.endswith("_blocks") and (name := role.removesuffix("_blocks")) + "_scales" in parts:
            codes, scales = parts.pop(role), parts.pop(f"{name}_scales")
            _require_by_expert(codes, scales, dimensions=4)
            experts = (
                {"weight_packed": codes.at(each), "weight_scale": scales.at(each)}
                for each in range(codes.shape[0])
            )
            matrices = [Unpacked(dequantize.Mxfp4, each, stored) for each in experts]
            # gpt-oss is stored by output, and its model multiplies by [input, output].
            floats[name] = Transposed(Stacked(matrices, layer + name))
        for ending in "_scale_inv", "_weight_scale":
            if role in parts and role + ending in parts and len(parts[role].shape) == 3:
                codes, scales = parts.pop(role), parts.pop(role + ending)
                is_shared = torch.Size(scales.shape).numel() == 1
                if not is_shared:
                    _require_by_expert(codes, scales, dimensions=3)
                experts = (
                    {"weight": codes.at(at), "weight_scale": scales if is_shared else scales.at(at)}
                    for at in range(codes.shape[0])
                )
                matrices = [Unpacked(dequantize.Bytes, each, stored) for each in experts]
                floats[role] = Stacked(matrices, layer + role)
    return floats


def _require_by_expert(codes: Stored, scales: Stored, dimensions: int) -> None:
    # A row of scales for each expert would not say whether it runs along the inputs or the outputs.
    is_clear = len(scales.shape) == 3 or scales.shape[1:] in ((), (1,))
    if len(codes.shape) != dimensions or scales.shape[:1] != codes.shape[:1] or not is_clear:
        cause = f"{list(scales.shape)} scales go with {list(codes.shape)} codes"
        raise dequantize.MisfitError(cause)
