"""The arithmetic of each way to store a quantized matrix.

A Packing checks the shapes of one layer's tensors when it is made, and computes a few rows at a
time in float32. In every format the lowest bits of a word hold the first code.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from vllm_neuron.model.weights.formats import StoredFormat

Parts = Mapping[str, Tensor]  # One layer's tensors, by the last part of their names.

# A 4-bit float is a sign bit and an index into these magnitudes.
_FP4 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
# For each of eight neighbouring outputs, the nibble of AWQ's word that holds it.
_AWQ_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7


class MisfitError(Exception):
    """A layer's tensors do not fit together. The argument says how."""


class Packing(ABC):
    shape: tuple[int, int]
    is_transposed = False  # Whether the rows are the layer's inputs.

    @abstractmethod
    def __init__(self, parts: Parts, stored: StoredFormat) -> None: ...

    @abstractmethod
    def rows(self, start: int, stop: int) -> Tensor:
        """Returns those rows in float32. ``start`` is a multiple of 32."""


class _Tiles:
    """Values such as scales, of which each serves a whole tile of a matrix.

    ``groups`` gives each column's tile, if the columns of a tile are not neighbours.
    """

    def __init__(
        self,
        values: Tensor,
        shape: tuple[int, int],
        declared: list[list[int]],
        groups: Tensor | None = None,
    ) -> None:
        if values.numel() == 1 or values.shape == shape[:1]:
            values = values.reshape(-1, 1)
        _require(values.dim() == 2, f"its scales have the shape {list(values.shape)}")
        _require(groups is None or groups.shape == shape[1:], "its g_idx has another length")
        counts = values.shape
        even = [size // max(count, 1) for size, count in zip(shape, counts, strict=True)]
        is_even = all(count and not size % count for size, count in zip(shape, counts, strict=True))
        fitting = [
            tile
            for tile in (*declared, *[even] * is_even)
            if counts == tuple(-(-size // side) for size, side in zip(shape, tile, strict=True))
        ]
        _require(bool(fitting), f"{list(counts)} scales do not cover {list(shape)} weights")
        self.tile = fitting[0]
        self._values, self._width, self._groups = values, shape[1], groups

    def rows(self, start: int, stop: int) -> Tensor:
        """Returns the value for each weight of those rows, in a shape that broadcasts to theirs."""
        height, width = self.tile
        first = start // height
        values = self._values[first : -(-stop // height)].float()
        values = values[torch.arange(start, stop) // height - first]
        if self._groups is not None and self._groups.min() >= 0:  # It is all -1 if unused.
            return values[:, self._groups.long()]
        if values.shape[1] == 1:
            return values
        return values[..., None].expand(-1, -1, width).flatten(1)[:, : self._width]


class Bytes(Packing):
    """One FP8 or int8 code for each weight, with scales by tensor, channel, group or block."""

    def __init__(self, parts: Parts, stored: StoredFormat) -> None:
        self._codes = _matrix(parts, "weight")
        self.shape = self._codes.shape[0], self._codes.shape[1]
        is_int8 = self._codes.dtype == torch.int8 and stored.method == "compressed-tensors"
        is_fp8 = self._codes.is_floating_point() and self._codes.dtype.itemsize == 1
        _require(is_int8 or is_fp8, f"its codes are {self._codes.dtype}")
        # DeepSeek's weight_scale_inv multiplies too, despite its name.
        scales = parts["weight_scale" if "weight_scale" in parts else "weight_scale_inv"]
        if scales.dtype == torch.uint8 and stored.method == "auto-round":  # This is MXFP8.
            scales = _powers_of_two(scales)
        _require(scales.is_floating_point(), f"its scales are {scales.dtype}")
        layout = self.shape, stored.tiles, parts.get("weight_g_idx")
        self._scales, zeros = _Tiles(scales, *layout), parts.get("weight_zero_point")
        self._zeros = None if zeros is None else _Tiles(zeros, *layout)

    def rows(self, start: int, stop: int) -> Tensor:
        values = self._codes[start:stop].float()
        if self._zeros:
            values -= self._zeros.rows(start, stop)
        return values.mul_(self._scales.rows(start, stop))


class PackedIntegers(Packing):
    """compressed-tensors' words of signed codes, each raised by half of its range."""

    def __init__(self, parts: Parts, stored: StoredFormat) -> None:
        self._words = _matrix(parts, "weight_packed", torch.int32)
        _require(parts["weight_shape"].shape == (2,), "its weight_shape is not a matrix's")
        height, width = self.shape = tuple(parts["weight_shape"].tolist())
        bits = [each for each in (4, 8) if self._words.shape == (height, -(-width * each // 32))]
        _require(bool(bits), "its codes have neither 4 nor 8 bits")
        self._bits, self._scales = bits[0], parts["weight_scale"]
        self._layout = self.shape, stored.tiles, parts.get("weight_g_idx")
        self._scale_tiles = _Tiles(self._scales, *self._layout)
        self._zeros = parts.get("weight_zero_point")
        self._zero_tiles: _Tiles | None = None
        if self._zeros is not None and self._zeros.dtype == torch.int32:
            packed = -(-len(self._scales) * self._bits // 32), *self._scales.shape[1:]
            _require(self._zeros.shape == packed, "its zero points do not match its scales")
        elif self._zeros is not None:
            self._zero_tiles = _Tiles(self._zeros, *self._layout)

    def rows(self, start: int, stop: int) -> Tensor:
        middle = 1 << self._bits - 1
        if self._zeros is not None and not self._zero_tiles:  # They are packed along the outputs.
            zeros = _fields(self._zeros.T, self._bits).T[: len(self._scales)] - middle
            self._zero_tiles = _Tiles(zeros, *self._layout)
        values = _fields(self._words[start:stop], self._bits)[:, : self.shape[1]].float() - middle
        if self._zero_tiles:
            values -= self._zero_tiles.rows(start, stop)
        return values.mul_(self._scale_tiles.rows(start, stop))


class Nvfp4(Packing):
    """4-bit floats, with an FP8 scale for each 16 and one more scale for the whole matrix."""

    def __init__(self, parts: Parts, stored: StoredFormat) -> None:
        name = "weight" if "weight" in parts else "weight_packed"
        self._codes = _matrix(parts, name, torch.uint8)
        self.shape = len(self._codes), 2 * self._codes.shape[1]
        self._scales = _Tiles(_matrix(parts, "weight_scale", torch.float8_e4m3fn), self.shape, [])
        _require(self._scales.tile == [1, 16], "it does not have a scale for each 16 weights")
        # ModelOpt's overall scale multiplies, and that of compressed-tensors divides.
        self._divides = "weight_global_scale" in parts
        self._overall = parts["weight_global_scale" if self._divides else "weight_scale_2"]
        _require(self._overall.numel() == 1, "it has several overall scales")

    def rows(self, start: int, stop: int) -> Tensor:
        scales, overall = self._scales.rows(start, stop), self._overall.float().reshape(())
        scales = scales / overall if self._divides else scales * overall
        return _fp4(self._codes[start:stop]).mul_(scales)


class Mxfp4(Packing):
    """4-bit floats, with a power of two for each 32."""

    def __init__(self, parts: Parts, stored: StoredFormat) -> None:
        self._codes = _matrix({"codes": parts["weight_packed"].flatten(1)}, "codes", torch.uint8)
        self.shape = len(self._codes), 2 * self._codes.shape[1]
        self._exponents = _matrix(parts, "weight_scale", torch.uint8)
        tile = _Tiles(self._exponents, self.shape, []).tile
        _require(tile == [1, 32], "it does not have a scale for each 32 weights")

    def rows(self, start: int, stop: int) -> Tensor:
        values = _fp4(self._codes[start:stop])
        scales = _powers_of_two(self._exponents[start:stop])
        values.view(stop - start, -1, 32).mul_(scales[..., None])
        return values


class _ByInput(Packing):
    """What AWQ and GPTQ share: a row for each input, and a scale and a zero for each group."""

    is_transposed = True

    def _take_groups(self, parts: Parts, stored: StoredFormat, bits: int) -> None:
        self._scales, self._zeros = _matrix(parts, "scales"), _matrix(parts, "qzeros", torch.int32)
        groups, outputs = self._scales.shape
        is_fitting = outputs == self.shape[1] and self._zeros.shape == (groups, outputs * bits / 32)
        _require(is_fitting, "its qweight, qzeros and scales do not match")
        self._groups = parts.get("g_idx")
        by_output = outputs, self.shape[0]
        self._group_size = _Tiles(self._scales.T, by_output, stored.tiles, self._groups).tile[1]

    def _groups_of(self, start: int, stop: int) -> Tensor:
        if self._groups is None:
            return torch.arange(start, stop) // self._group_size
        return self._groups[start:stop].long()


class Awq(_ByInput):
    """AWQ's gemm layout, whose words run along the outputs in an order of their own."""

    def __init__(self, parts: Parts, stored: StoredFormat) -> None:
        self._words = _matrix(parts, "qweight", torch.int32)
        self.shape = len(self._words), 8 * self._words.shape[1]
        self._take_groups(parts, stored, bits=4)

    def rows(self, start: int, stop: int) -> Tensor:
        groups = self._groups_of(start, stop)
        codes = _fields(self._words[start:stop], 4, _AWQ_NIBBLES)
        codes -= _fields(self._zeros[groups], 4, _AWQ_NIBBLES)
        return codes.float().mul_(self._scales[groups])


class Gptq(_ByInput):
    """GPTQ's layout, whose codes are packed along the inputs and zero points along the outputs."""

    def __init__(self, parts: Parts, stored: StoredFormat) -> None:
        self._words = _matrix(parts, "qweight", torch.int32)
        outputs = self._words.shape[1]
        # The shapes tell the width of a code, which may differ from layer to layer.
        self._bits = 32 * _matrix(parts, "qzeros").shape[1] // outputs
        _require(self._bits in (2, 4, 8), f"its codes have {self._bits} bits")
        self.shape = len(self._words) * 32 // self._bits, outputs
        self._zero_offset = stored.zero_offset
        self._take_groups(parts, stored, self._bits)

    def rows(self, start: int, stop: int) -> Tensor:
        groups, in_word = self._groups_of(start, stop), 32 // self._bits
        zeros = _fields(self._zeros[groups], self._bits).add_(self._zero_offset)
        zeros &= (1 << self._bits) - 1  # Under an offset of 1, a zero point of 0 has wrapped.
        codes = _fields(self._words[start // in_word : stop // in_word].T, self._bits).T
        return zeros.neg_().add_(codes).float().mul_(self._scales[groups])


def _fields(words: Tensor, bits: int, order: tuple[int, ...] | None = None) -> Tensor:
    """Returns the unsigned codes in each row of int32 words."""
    shifts = bits * torch.tensor(order or range(32 // bits), dtype=torch.int32)
    return (words[..., None] >> shifts).bitwise_and_((1 << bits) - 1).flatten(-2)


def _fp4(codes: Tensor) -> Tensor:
    """Returns the two 4-bit floats in each byte."""
    values = torch.tensor([*_FP4, *(-each for each in _FP4)])
    of_byte = torch.cartesian_prod(values, values).flip(1)
    return torch.nn.functional.embedding(codes.int(), of_byte).flatten(1)


def _powers_of_two(exponents: Tensor) -> Tensor:
    """The MX formats store each scale as its exponent plus 127."""
    return torch.exp2(exponents.float() - 127)


def _matrix(parts: Parts, name: str, dtype: torch.dtype | None = None) -> Tensor:
    tensor = parts[name]
    _require(tensor.dim() == 2 and tensor.numel() > 0, f"its {name} is not a matrix")
    _require(dtype in (None, tensor.dtype), f"its {name} is {tensor.dtype}")
    return tensor


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise MisfitError(otherwise)
