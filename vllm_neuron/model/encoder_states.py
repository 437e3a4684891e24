"""Made-up vectors of an encoder's, with which a decoder that attends to one is checked alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vllm_neuron.model.checkpoint import Checkpoint


def made_up(checkpoint: Checkpoint, seed: int) -> NDArray[np.float32] | None:
    """Returns [positions, width], or None for a decoder that stands alone."""
    if not (positions := checkpoint.encoder_positions):
        return None
    chance = np.random.default_rng(seed)
    # Attention would average independent vectors to nearly the same for every seed.
    shared = chance.standard_normal(checkpoint.config["d_model"], np.float32)
    vectors: NDArray[np.float32] = chance.standard_normal((positions, len(shared)), np.float32)
    vectors += shared
    return vectors


def as_inputs(checkpoint: Checkpoint, seeds: Sequence[int], model: Any) -> dict[str, Any]:
    """Returns the arguments that give Hugging Face's decoder those vectors, a seed for each row."""
    if not checkpoint.encoder_positions:
        return {}
    rows = [torch.tensor(made_up(checkpoint, seed), dtype=model.dtype) for seed in seeds]
    return {"encoder_outputs": (torch.stack(rows),)}
