"""Divides a decoder's layers among the stages of a pipeline."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.architecture import name_of


@dataclass(frozen=True)
class StageLayout:
    """The names of a decoder's modules, by where they run."""

    before: list[str]  # The embeddings, which the first stage holds.
    layers: str
    count: int
    after: list[str]  # The last norm and the output head, which the last stage holds.

    @classmethod
    def of(cls, model: Any) -> StageLayout:
        """Follows the model's ``pp_plan``. Without one, the kinds of its modules decide."""
        prefix = name_of(model.get_input_embeddings(), model).rpartition(".")[0]
        base = model.get_submodule(prefix)
        planned = list(getattr(model.config, "base_model_pp_plan", None) or ())
        weighty = {name: each for name, each in base.named_children() if any(_sizes(each))}
        lists = [name for name, each in weighty.items() if isinstance(each, torch.nn.ModuleList)]
        if base is model or len(lists) != 1:
            raise _refusal(model, "it does not keep its layers in one list")
        if getattr(model.config, "num_kv_shared_layers", 0):
            raise _refusal(model, "its later layers read the cache of earlier ones")
        layers, before, after = lists[0], list[str](), list[str]()
        for name, module in weighty.items():
            if name == layers:
                continue
            if name in planned and layers in planned:
                is_before = planned.index(name) < planned.index(layers)
            elif isinstance(module, torch.nn.Embedding) or _is_norm(module):
                is_before = isinstance(module, torch.nn.Embedding)
            else:
                raise _refusal(model, f"its pp_plan has no place for {name}")
            (before if is_before else after).append(f"{prefix}.{name}")
        heads = [name for name, _ in model.named_children() if name != prefix.split(".")[0]]
        return cls(before, f"{prefix}.{layers}", len(weighty[layers]), after + heads)

    def absent(self, layers: range) -> list[str]:
        """Returns the modules that a stage with these layers does not hold."""
        others = [f"{self.layers}.{index}" for index in range(self.count) if index not in layers]
        return others + self.before * (layers.start > 0) + self.after * (layers.stop < self.count)


def balanced(model: Any, stages: int) -> list[int]:
    """Returns each stage's number of layers, so that the fullest has as few weights as it can."""
    stage_layout = StageLayout.of(model)
    if stages > stage_layout.count:
        raise UnsupportedError(
            f"The model has {stage_layout.count} layers, too few for {stages} stages. "
            "Lower --pipeline-parallel-size."
        )

    def size(*names: str) -> int:
        return sum(sum(_sizes(model.get_submodule(name))) for name in names)

    sizes = [size(f"{stage_layout.layers}.{index}") for index in range(stage_layout.count)]
    sizes[0] += size(*stage_layout.before)
    sizes[-1] += size(*stage_layout.after)
    counts: list[int] = []
    for left in range(stages, 0, -1):
        limit = bisect_left(range(sum(sizes)), True, key=lambda most: _runs(sizes, most) <= left)
        taken = [sizes.pop()]
        while len(sizes) >= left and sum(taken) + sizes[-1] <= limit:
            taken.append(sizes.pop())
        counts.insert(0, len(taken))
    return counts


def _runs(sizes: Sequence[int], most: int) -> float:
    """Returns how many stages these layers need, if a stage holds ``most`` weights."""
    if max(sizes) > most:
        return float("inf")
    count, filled = 1, 0
    for size in sizes:
        count, filled = (count + 1, size) if filled + size > most else (count, filled + size)
    return count


def _sizes(module: Any) -> list[int]:
    return [each.numel() for each in module.parameters()]


def _is_norm(module: Any) -> bool:
    return all(each.dim() == 1 for each in module.parameters())


def _refusal(model: Any, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{type(model).__name__} cannot be split into stages: {cause}. "
        "Remove --pipeline-parallel-size, and raise --tensor-parallel-size."
    )
