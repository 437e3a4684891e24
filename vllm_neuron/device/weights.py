"""A checkpoint's tensors, read one at a time."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import safetensors
import torch

from vllm_neuron.device.interface import UnsupportedError


def weight_files(folder: str) -> list[Path]:
    """The files that transformers would read."""
    for name in "model.safetensors", "pytorch_model.bin":
        if (single := Path(folder, name)).is_file():
            return [single]
        if (index := Path(folder, f"{name}.index.json")).is_file():
            shards = json.loads(index.read_bytes())["weight_map"].values()
            return [Path(folder, shard) for shard in sorted(set(shards))]
    raise UnsupportedError(f"{folder} has no model.safetensors or pytorch_model.bin.")


class Weights(Mapping[str, torch.Tensor]):
    def __init__(self, folder: str) -> None:
        self._readers: dict[str, Callable[[str], torch.Tensor]] = {}
        for file in weight_files(folder):
            if file.suffix == ".bin":
                tensors = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
                self._readers |= dict.fromkeys(tensors, tensors.__getitem__)
            else:
                with safetensors.safe_open(file, "pt") as opened:
                    self._readers |= dict.fromkeys(opened.keys(), functools.partial(_read, file))

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._readers[name](name)

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _read(file: Path, name: str) -> torch.Tensor:
    """The file is mapped anew each time, so that what was read leaves memory with its tensor."""
    with safetensors.safe_open(file, "pt") as opened:
        tensor: torch.Tensor = opened.get_tensor(name)
    return tensor
