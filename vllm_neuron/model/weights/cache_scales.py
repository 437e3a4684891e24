"""The scales that a checkpoint stores for an 8-bit key/value cache.

A key or a value is divided by its layer's scale before it is rounded to 8 bits.
"""

from __future__ import annotations

import json
import math
import re
from pathlib import Path

import torch

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.weights.decoder_weights import stored_tensors
from vllm_neuron.model.weights.files import has_weights

# The two formats, by vLLM's names for them.
DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# Each scale by the number of its layer, and by "k" for the keys or "v" for the values.
CacheScales = dict[tuple[int, str], float]

# Quantizers write k_scale on the attention module or on one of its projections, one kv_scale for
# both, or a scale for the output of the projection.
_NAME = re.compile(
    r"(\w+\.)?(layers|blocks)\.(?P<layer>\d+)\.(.+\.)?"
    r"(?P<sides>k|v|kv)(_|_proj\.output_)(?P<role>scale|zero_point)"
)
_REMEDY = "Remove --kv-cache-dtype, or the override that asks for an 8-bit cache."


def read(checkpoint: Checkpoint) -> CacheScales:
    """Returns the stored scales, or raises UnsupportedError if they do not suit 8-bit floats."""
    if checkpoint.is_random or not has_weights(checkpoint.path):
        return {}
    scales: CacheScales = {}
    for name, tensor in stored_tensors(checkpoint).items():
        if not (match := _NAME.fullmatch(name)) or name.startswith("mtp"):
            continue
        values = tensor.apart().float()
        if match["role"] == "zero_point":
            if values.any():
                raise _unsuited(checkpoint, f"{name} is not zero")
            continue
        if not 0 < values.min() <= values.max() < math.inf:
            raise _unsuited(checkpoint, f"{name} is not a positive number")
        for side in match["sides"]:
            # Floats keep their precision at any size, so the largest head's scale serves all heads.
            scales[int(match["layer"]), side] = float(values.max())
    if scales and (other := _other_format(checkpoint)):
        raise _unsuited(checkpoint, f"they are for a cache in {other}")
    return scales


def for_the_chip(checkpoint: Checkpoint) -> CacheScales:
    """Returns the stored scales, doubled.

    A stored scale takes a layer's largest value to 448. Twice that scale keeps it below the chip's
    limit, and rounds to the same digits.
    """
    return {place: 2 * each for place, each in read(checkpoint).items()}


def require_none(checkpoint: Checkpoint, library: str) -> None:
    """Refuses an 8-bit cache on a library that has no scales, if the checkpoint needs them."""
    if any(scale != 1 for scale in read(checkpoint).values()):
        raise UnsupportedError(
            f"{checkpoint.path} stores scales for its 8-bit cache, which {library} cannot apply. "
            f"{_REMEDY} Static graphs apply them, and NxDI does from release 0.8 on."
        )


def _other_format(checkpoint: Checkpoint) -> str | None:
    """Names the format that the scales were measured for, unless it has 8 bits."""
    for file, section in ("config", "quantization_config"), ("hf_quant_config", "quantization"):
        if not (path := Path(checkpoint.path, f"{file}.json")).is_file():
            continue
        described = json.loads(path.read_bytes()).get(section) or {}
        scheme = described.get("kv_cache_scheme") or described.get("kv_cache_quant_algo")
        if isinstance(scheme, dict) and scheme.get("num_bits", 8) != 8:
            return f"{scheme['num_bits']} bits"
        if isinstance(scheme, str) and scheme.upper() not in ("FP8", "INT8"):
            return scheme
    return None


def _unsuited(checkpoint: Checkpoint, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"The cache scales in {checkpoint.path} do not suit 8-bit floats: {cause}. {_REMEDY}"
    )
