"""The functions that a checkpoint names for its scores, or for a layer after its pooling."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.errors import UnsupportedError

Activation = Callable[[Tensor], Tensor]

# These classes of torch.nn need no arguments and have no weights.
_KNOWN = "Identity Sigmoid Softmax Tanh ReLU GELU SiLU ELU LeakyReLU Mish Softplus".split()
OLD_KEY = "sbert_ce_default_activation_function"  # Before sentence-transformers 4.
_softmax = partial(torch.softmax, dim=-1)


def named(name: str) -> Activation:
    """Returns the activation with this full class name. Nothing is imported by that name."""
    leaf = name.rpartition(".")[2]
    if not name.startswith("torch.nn.") or leaf not in _KNOWN:
        raise UnsupportedError(
            f"The checkpoint names the activation {name}, which this backend lacks, so name one "
            f"of torch.nn's {', '.join(_KNOWN)} in its place."
        )
    return _softmax if leaf == "Softmax" else getattr(torch.nn, leaf)()


def of_classifier(config: dict[str, Any]) -> Activation:
    """Returns what turns a classifier's logits into its scores, given its config.json."""
    name = (config.get("sentence_transformers") or {}).get("activation_fn")
    if name := name or config.get(OLD_KEY):
        return named(name)
    if config.get("problem_type") == "regression":
        return torch.nn.Identity()
    if config.get("problem_type") == "multi_label_classification":
        return torch.sigmoid
    return lambda logits: logits.sigmoid() if logits.shape[-1] == 1 else _softmax(logits)
