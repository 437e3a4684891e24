"""Tests a device's LoRA tables with random adapters, which it writes in PEFT's format."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from vllm_neuron.checks import merging
from vllm_neuron.checks.conformance.checker import Checker
from vllm_neuron.model.peft import EMBEDDING, Factors, Layers, adaptable

# The sizes to try for an adapter's change to each weight, as a fraction of that weight's norm.
_STRENGTHS = [0.02 * 1.5**step for step in range(12)]
_PROBE = [2, 3, 5, 7, 11, 13]
_ALPHA = 2  # PEFT scales a change by alpha over the rank.


def adapters_in_one_batch(checker: Checker) -> None:
    """Two adapters and the base model share batches, and then one adapter is replaced in place."""
    if not (lora := checker.spec.lora):
        return
    first, last = 0, lora.table_size - 1
    adapter_rows, slots = [first, last, None], range(checker.spec.slots)
    with tempfile.TemporaryDirectory() as folder:
        _load(checker, first, Path(folder, "first"), lora.max_rank, seed=0)
        _load(checker, last, Path(folder, "last"), max(lora.max_rank // 2, 1), seed=1)
        for turn in range(len(adapter_rows)):
            chosen = {slot: adapter_rows[(slot + turn) % len(adapter_rows)] for slot in slots}
            _prefill(checker, chosen)
            _decode(checker, chosen)
        # The replacement has rank 1, so that any remains of the old adapter show up as an error.
        _load(checker, first, Path(folder, "replacement"), 1, seed=2)
        # The other sequences go on from where they were.
        restarted = {slot: first for slot in slots if slot == 0 or chosen[slot] == first}
        _prefill(checker, restarted)
        _decode(checker, chosen | restarted)
        for index in first, last:
            checker.device.set_adapter(index, None)


def _prefill(checker: Checker, adapters: Mapping[int, int | None]) -> None:
    longest = max(checker.spec.max_len - 4, 1)
    rows = [checker.row(slot, min(4 + slot % 8, longest), start=0) for slot in adapters]
    checker.run(*(replace(row, adapter=adapters[row.slot]) for row in rows))


def _decode(checker: Checker, adapters: Mapping[int, int | None]) -> None:
    for slots in list(adapters), list(reversed(list(adapters))):
        checker.run(*(replace(checker.row(slot, 1), adapter=adapters[slot]) for slot in slots))


def _load(checker: Checker, index: int, folder: Path, rank: int, seed: int) -> None:
    """Writes a random adapter to ``folder``, and loads it into row ``index`` of the table."""
    layers = adaptable(checker.spec.model, checker.spec.lora_modules)
    checker.adapters[index] = adapter = _random_adapter(checker, layers, rank, seed)
    tensors = {}
    for name, (down, up) in adapter.items():
        up, pattern = up * (up.shape[-1] / _ALPHA), "lora_{}.weight"
        if layers.kinds[name] == EMBEDDING:
            pattern = "lora_embedding_{}"
        elif name in layers.stacks:
            owner, _, leaf = name.rpartition(".")
            name = owner if leaf == "down_proj" else f"{owner}.base_layer"
            down, up = down.flatten(0, 1), up.permute(1, 2, 0).flatten(1).contiguous()
        for side, factor in ("A", down), ("B", up):
            tensors[f"base_model.model.{name}.{pattern.format(side)}"] = factor
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "peft_version": "0.20.0", "lora_alpha": _ALPHA}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    checker.device.set_adapter(index, str(folder))


def _random_adapter(checker: Checker, layers: Layers, rank: int, seed: int) -> dict[str, Factors]:
    """Makes an adapter just strong enough that a device which ignored it would clearly fail."""
    assert checker.spec.lora
    generator, unit = torch.Generator().manual_seed(seed), {}
    for name in layers:
        shapes = layers.shapes(name, rank, min(rank, checker.spec.lora.max_ranks[1]))
        down, up = (torch.randn(shape, generator=generator) for shape in shapes)
        changed = merging.changes(checker.reference, {name: Factors(down, up)})
        norms = [getattr(module, leaf).detach().float().norm() for module, leaf, _ in changed]
        scale = torch.stack(norms).norm() / up.norm()
        unit[name] = Factors(down / down.shape[-1] ** 0.5, up * scale)
    base = checker.expected(_PROBE)
    for strength in _STRENGTHS:
        adapter = {name: Factors(down, up * strength) for name, (down, up) in unit.items()}
        change = np.abs(checker.expected(_PROBE, adapter=adapter) - base).max() / base.std()
        if change > max(3 * checker.tolerance, 0.5):
            break
    return adapter


CASES = [adapters_in_one_batch]
