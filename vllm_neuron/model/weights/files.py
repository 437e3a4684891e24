"""A checkpoint's tensors, read one at a time."""

from __future__ import annotations

import json
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from vllm_neuron.errors import UnsupportedError

Tensors = Mapping[str, torch.Tensor]

_FILE_NAMES = "model.safetensors", "pytorch_model.bin"
# Tensors that checkpoints often hold, and that do not affect a model's output.
_HARMLESS = (
    # Tables that the model computes from its configuration.
    r"inv_freq|rotary_emb\.(cos|sin)_cached|embed_positions|position_ids|token_type_ids",
    # Causal masks, which older releases of transformers saved.
    r"(attn|attention)\.(bias|masked_bias|causal_mask)|transformer\.bias",
    # Layers for multi-token prediction, and the value head of reinforcement learning.
    r"(mtp|mtp_\w+|v_head)\..+",
    # Scales for an 8-bit KV cache, which a float cache does not need. cache_scales.py reads them.
    r"(k|v|kv)_(scale|zero_point)|[kv]_proj\.output_(scale|zero_point)",
    # What Transformer Engine keeps for training.
    r"_extra_state",
)
_HARMLESS_NAME = re.compile(rf"(.*\.)?({'|'.join(_HARMLESS)})")
# The types that weights commonly have. safetensors itself reads a tensor of any other.
_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class _Place(NamedTuple):
    """Where a tensor's bytes lie in a safetensors file, and what they hold."""

    file: Path
    start: int
    end: int
    dtype: torch.dtype
    shape: list[int]


def is_harmless(name: str) -> bool:
    """Whether a stored tensor that the model has no place for may be left unread."""
    return _HARMLESS_NAME.fullmatch(name) is not None


def has_weights(folder: str) -> bool:
    endings = "", ".index.json"
    return any(Path(folder, name + ending).exists() for name in _FILE_NAMES for ending in endings)


def weight_files(folder: str) -> list[Path]:
    """Returns the weight files that transformers would read from the folder."""
    for name in _FILE_NAMES:
        if (single := Path(folder, name)).is_file():
            return [single]
        if (index := Path(folder, f"{name}.index.json")).is_file():
            shards = json.loads(index.read_bytes())["weight_map"].values()
            return [Path(folder, shard) for shard in sorted(set(shards))]
    raise UnsupportedError(
        f"{folder} has no model.safetensors or pytorch_model.bin. Download its weights, or pass "
        "--load-format dummy to serve random ones."
    )


def read_pickled(file: Path) -> Any:
    """Reads a file that ``torch.save`` wrote. Only the current zip format can be memory-mapped."""
    try:
        is_zip = zipfile.is_zipfile(file)
        return torch.load(file, map_location="cpu", mmap=is_zip, weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise _unreadable(file, error) from error


def _unreadable(file: Path, error: Exception) -> UnsupportedError:
    return UnsupportedError(f"{file} cannot be read ({error}). Download it again.")


class Weights(Mapping[str, torch.Tensor]):
    """A checkpoint's tensors by name.

    The tensors are memory-mapped views of the files, so the kernel may drop their pages when memory
    is short.
    """

    def __init__(self, folder: str) -> None:
        self._readers: dict[str, Callable[[str], torch.Tensor]] = {}
        self._places: dict[str, _Place] = {}
        for file in weight_files(folder):
            try:
                if file.suffix == ".bin":
                    tensors = read_pickled(file)
                    self._readers |= dict.fromkeys(tensors, tensors.__getitem__)
                else:
                    opened = safetensors.safe_open(file, "pt")
                    self._readers |= dict.fromkeys(opened.keys(), opened.get_tensor)
                    self._places |= _places_in(file)
            except (OSError, RuntimeError, safetensors.SafetensorError) as error:
                raise _unreadable(file, error) from error

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._readers[name](name)

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def header(self, name: str) -> torch.Tensor:
        """Returns a tensor of that shape and type on the meta device.

        Taking a view of the file would bring the pages around the tensor's start into memory.
        """
        if place := self._places.get(name):
            return torch.empty(place.shape, dtype=place.dtype, device="meta")
        return self[name].to("meta")

    def apart(self, name: str) -> torch.Tensor:
        """Returns a tensor that the caller means to copy and then drop.

        A tensor from a safetensors file gets a memory mapping of its own, so that its pages leave
        this process's memory as soon as the tensor is freed.
        """
        if not (place := self._places.get(name)):
            return self[name]
        # Opening the file with safetensors again would parse its header for every tensor, which
        # takes minutes for a model with tens of thousands of them.
        mapped = torch.from_file(str(place.file), shared=False, size=place.end, dtype=torch.uint8)
        data = mapped[place.start :]
        aligned = data.clone() if place.start % place.dtype.itemsize else data
        return aligned.view(place.dtype).view(place.shape)


def _places_in(file: Path) -> dict[str, _Place]:
    """Reads the header of a safetensors file, which is JSON after eight bytes of its length."""
    with file.open("rb") as opened:
        header = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        base = opened.tell()
    header.pop("__metadata__", None)
    places = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        if start < end and (dtype := _DTYPES.get(entry["dtype"])):
            places[name] = _Place(file, base + start, base + end, dtype, entry["shape"])
    return places
