"""What the stand-in writes in place of compiled graphs."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Shapes = tuple[tuple[int, ...], ...]

MAGIC = b"nxdi_on_cpu program\n"


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(t.shape) for t in tensors)


@dataclass
class Program:
    """What ``compile`` saves: graph recipes and their input shapes, but no weights."""

    layout: dict[str, int]  # Arguments for NxD's initialize_model_parallel.
    world_size: int
    extra_groups: Callable[[], None] | None
    recipes: dict[str, Any]  # NxD model instances by tag, modules not built.
    routes: dict[Shapes, tuple[str, int, list[torch.dtype]]]  # -> tag, bucket, dtypes
    target: str = "trn1"
    relaid: frozenset[str] = frozenset()  # Weights whose layout on the device is unknown.

    def save(self, path: str, **_: Any) -> None:  # Called by torch.jit.save.
        with open(path, "wb") as file:
            file.write(MAGIC + pickle.dumps(self))
