"""A checkpoint's tensors, read one at a time."""

from __future__ import annotations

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
    """Tensors are views of the files, whose pages the kernel may drop when memory is short."""

    def __init__(self, folder: str) -> None:
        self._readers: dict[str, Callable[[str], torch.Tensor]] = {}
        self._files: dict[str, Path] = {}
        for file in weight_files(folder):
            try:
                if file.suffix == ".bin":
                    tensors = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
                    self._readers |= dict.fromkeys(tensors, tensors.__getitem__)
                else:
                    opened = safetensors.safe_open(file, "pt")
                    self._readers |= dict.fromkeys(opened.keys(), opened.get_tensor)
                    self._files |= dict.fromkeys(opened.keys(), file)
            except (OSError, RuntimeError, safetensors.SafetensorError) as error:
                raise UnsupportedError(
                    f"{file} cannot be read ({error}). Download it again."
                ) from error

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._readers[name](name)

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def apart(self, name: str) -> torch.Tensor:
        """For making a copy: it has a mapping of its own, which leaves memory with it."""
        if name not in self._files:
            return self[name]
        with safetensors.safe_open(self._files[name], "pt") as opened:
            tensor: torch.Tensor = opened.get_tensor(name)
        return tensor
