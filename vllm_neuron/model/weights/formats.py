"""Recognizes how a checkpoint's weights are quantized, from its small files alone."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.checkpoint import Checkpoint

# The keys of config.json that may describe the format. The second is compressed-tensors' old one.
CONFIG_KEYS = "quantization_config", "compression_config"
# Each of vLLM's names for a format that we read, with the methods that it may stand for.
FLAG_VALUES = {
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), ("gptq",)),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ("modelopt",)),
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), ("compressed-tensors",)),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), ("mxfp4",)),
    **dict.fromkeys(("inc", "auto-round", "auto_round"), ("awq", "gptq", "auto-round")),
    "moe_wna16": ("awq", "gptq"),
    "fp8": ("fp8", "fbgemm_fp8", "modelopt", "compressed-tensors"),
    "fbgemm_fp8": ("fbgemm_fp8",),
}
_MODELOPT_ALGORITHMS = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"
# Each layout of compressed-tensors that we read, with the widths that its codes may have.
_COMPRESSED_BITS = {
    "float-quantized": (8,),
    "int-quantized": range(2, 9),
    "naive-quantized": range(2, 9),
    "pack-quantized": (4, 8),
    "nvfp4-pack-quantized": (4,),
    "mxfp4-pack-quantized": (4,),
}
# Each packing of AutoRound that we read, with the method whose tensors it has, and a pattern for
# the data types and widths that a layer may have.
_INTEGERS = r"int(_a?sym|\d)?"
_AUTO_ROUND = {
    "auto_round": ("gptq", rf"[248]-bit {_INTEGERS}"),
    "auto_round:gptqmodel": ("gptq", rf"[248]-bit {_INTEGERS}"),
    "auto_round:auto_gptq": ("gptq", rf"[248]-bit {_INTEGERS}"),
    "auto_round:auto_awq": ("awq", rf"4-bit {_INTEGERS}"),
    "auto_round:fp8": ("auto-round", r"8-bit fp8?"),
    "auto_round:fp8_static": ("auto-round", r"8-bit fp8?"),
    "auto_round:llm_compressor": ("auto-round", r"[48]-bit mx_fp\w*|4-bit nv_fp\w*"),
}


class StoredFormat(NamedTuple):
    """What unpacking must know beyond the tensors themselves, which decide the rest by layer."""

    method: str  # The quant_method of config.json, or the one whose tensors AutoRound has written.
    name: str  # What messages call the format.
    # The rows and columns that may share a scale. Shapes cannot tell them if the last tile is cut.
    tiles: list[list[int]]
    zero_offset: int = 0  # What must be added to a stored zero point.


class _UnknownError(Exception):
    """Its argument names a format that we do not read."""


def described_in(config: Mapping[str, Any]) -> Any:
    """Returns the part of a config.json that describes the format, if it has one."""
    return next((config[key] for key in CONFIG_KEYS if config.get(key)), None)


def identify(described: Any, path: str) -> StoredFormat | None:
    """Returns the format that a quantization_config describes, or None for float weights."""
    if not described:
        return None
    try:
        method = str(described.get("quant_method") or "").lower()
        if method.startswith("modelopt") or (not method and "quant_algo" in described):
            return _modelopt(described)
        if method not in _READERS:
            raise _UnknownError(f"the {method} format" if method else "a format with no name")
        return _READERS[method](described)
    except _UnknownError as error:
        name = str(error)
    except (AttributeError, KeyError, TypeError, ValueError):
        name = "a format whose quantization_config is malformed"
    raise UnsupportedError(
        f"{path} is quantized in {name}, which this backend cannot read, so use its float "
        "checkpoint or one in a format of docs/checkpoints.md (FP8, compressed-tensors, AWQ, GPTQ, "
        "AutoRound, MXFP4 or NVFP4)."
    )


def require_named(checkpoint: Checkpoint, flag: str | None) -> None:
    """Refuses a ``--quantization`` that names another format than the checkpoint's own."""
    stored = checkpoint.stored_format
    if flag and not (stored and stored["method"] in FLAG_VALUES.get(flag, ())):
        raise UnsupportedError(
            f"--quantization ({flag}) is not supported on Neuron for {checkpoint.path}, which is "
            f"stored {'as ' + stored['name'] if stored else 'in floats'}. Remove the flag, or use "
            "--quantization neuron_quant for 8-bit weights."
        )


def _fp8(described: Mapping[str, Any]) -> StoredFormat:
    block = described.get("weight_block_size")
    tiles = [[int(block[0]), int(block[1])]] if block else []
    return StoredFormat(described["quant_method"].lower(), "FP8", tiles)


def _awq(described: Mapping[str, Any]) -> StoredFormat:
    layout = str(described.get("version") or described.get("format") or "gemm").lower()
    bits = described.get("bits", described.get("w_bit", 4))
    if layout != "gemm" or described.get("backend") == "llm-awq":
        raise _UnknownError(f"AWQ's {'llm-awq' if layout == 'gemm' else layout} format")
    if bits != 4 or not described.get("zero_point", True):
        raise _UnknownError(f"AWQ's {bits}-bit format" + " without zero points" * (bits == 4))
    return StoredFormat("awq", "AWQ", _groups(described))


def _gptq(described: Mapping[str, Any]) -> StoredFormat:
    layout = str(described.get("checkpoint_format") or described.get("format") or "gptq").lower()
    if described.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise _UnknownError(f"GPTQ's {layout} format")
    if described["bits"] not in (2, 4, 8):
        raise _UnknownError(f"GPTQ's {described['bits']}-bit format")
    return StoredFormat("gptq", "GPTQ", _groups(described), zero_offset=int(layout == "gptq"))


def _modelopt(described: Mapping[str, Any]) -> StoredFormat | None:
    described = described.get("quantization", described)
    algorithms = {described["quant_algo"]}
    if algorithms == {None}:  # Only the KV cache was quantized.
        return None
    if algorithms == {"MIXED_PRECISION"}:
        algorithms = {layer["quant_algo"] for layer in described["quantized_layers"].values()}
    if unknown := sorted(algorithms.difference(_MODELOPT_ALGORITHMS)):
        raise _UnknownError(f"ModelOpt's {unknown[0]} format")
    return StoredFormat("modelopt", f"ModelOpt's {' and '.join(sorted(algorithms))}", [[1, 16]])


def _compressed_tensors(described: Mapping[str, Any]) -> StoredFormat:
    sparsity = (described.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise _UnknownError(f"compressed-tensors' {sparsity} format")
    if described.get("transform_config"):  # The model would have to rotate its activations.
        raise _UnknownError("compressed-tensors' format with a transform_config")
    layouts, tiles = set(), []
    for group in (described.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        layout = group.get("format") or described["format"]
        if layout not in _COMPRESSED_BITS:
            raise _UnknownError(f"compressed-tensors' {layout} format")
        if (bits := weights.get("num_bits", 8)) not in _COMPRESSED_BITS[layout]:
            raise _UnknownError(f"compressed-tensors' {bits}-bit {layout} format")
        layouts.add(layout)
        block = weights.get("block_structure")
        sizes = block.split("x") if isinstance(block, str) else block
        tiles += [[int(sizes[0]), int(sizes[1])]] if sizes else _groups(weights)
    name = f"compressed-tensors' {' and '.join(sorted(layouts)) or 'dense'}"
    return StoredFormat("compressed-tensors", name, tiles)


def _auto_round(described: Mapping[str, Any]) -> StoredFormat:
    """The tensors show which layers are quantized, so ``block_name_to_quantize`` is not needed."""
    for key in "rotation_config", "spinquant_config", "hadamard_config":
        if described.get(key):  # The model would have to rotate its activations.
            raise _UnknownError(f"AutoRound's format with a {key}")
    packing = described.get("packing_format") or _implied_packing(described)
    if packing not in _AUTO_ROUND:
        raise _UnknownError(f"AutoRound's {packing} format")
    (method, kinds), tiles = _AUTO_ROUND[packing], set()
    for own in described, *(described.get("extra_config") or {}).values():
        layer = {**described, **{key: value for key, value in own.items() if value is not None}}
        if layer["bits"] >= 16:
            continue
        if not re.fullmatch(kinds, kind := f"{layer['bits']}-bit {layer.get('data_type', 'int')}"):
            raise _UnknownError(f"AutoRound's {packing} format with {kind} layers")
        if method != "auto-round" and (layer.get("act_bits") or 16) <= 8:  # It is packed otherwise.
            raise _UnknownError(f"AutoRound's {packing} format with quantized activations")
        size = layer["group_size"]
        tiles |= {tuple(each) for each in ([size] if isinstance(size, list) else _groups(layer))}
    # A layer's count of scales tells its size of group, unless another size is nearly the same.
    for small, large in pairwise(sorted({width for _, width in tiles})):
        if large < 2 * small:
            raise _UnknownError(f"AutoRound's format with groups of both {small} and {large}")
    offset = int(packing == "auto_round:auto_gptq")
    return StoredFormat(method, f"AutoRound's {packing}", sorted(map(list, tiles)), offset)


def _implied_packing(described: Mapping[str, Any]) -> str:
    """Early releases of AutoRound named a kernel instead, and those for FP8 name nothing."""
    backend, data_type = described.get("backend", "auto"), described.get("data_type", "int")
    if backend not in ("auto", "gptq", "gptq:marlin", "marlin"):
        raise _UnknownError(f"AutoRound's early format for the backend {backend}")
    if data_type.startswith(("mx_fp", "nv_fp")):
        return "auto_round:llm_compressor"
    return "auto_round:fp8" if data_type.startswith("fp") else "auto_round:auto_gptq"


def _groups(described: Mapping[str, Any]) -> list[list[int]]:
    size = int(described.get("group_size") or 0)
    return [[1, size]] if size > 0 else []


_READERS: dict[str, Callable[[Mapping[str, Any]], StoredFormat]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": lambda _: StoredFormat("mxfp4", "MXFP4", []),
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "compressed_tensors": _compressed_tensors,
}
