"""Cuts a Hugging Face model down to one stage of a pipeline.

The model's own forward method still runs, and makes the rotary positions. Its earlier layers do
nothing, the stage's first layer is handed the hidden states, and its last layer ends the call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.model.architecture import shared_meta_model
from vllm_neuron.model.stages import StageLayout


def owns(spec: GraphSpec) -> Callable[[str], bool]:
    """Returns a test of whether the part's stage holds the module or the tensor of some name."""
    if spec.stage is None:
        return lambda name: True
    absent = _stage_layout(shared_meta_model(spec.model)).absent(spec.stage_layers)
    prefixes = tuple(f"{name}." for name in absent)
    return lambda name: not f"{name}.".startswith(prefixes)


@functools.lru_cache(maxsize=2)
def _stage_layout(shared: Any) -> StageLayout:
    """A shared meta model never changes, and sizing a pipeline asks about it for every stage."""
    return StageLayout.of(shared)


def keep_own_layers(model: Any, spec: GraphSpec) -> Any:
    """Changes the model in place, and returns it. A whole model is left as it is."""
    if spec.stage is None:
        return model
    stage_layout, own = StageLayout.of(model), spec.stage_layers
    model.stage_input = given = _Input()
    for name in stage_layout.absent(own):
        owner, _, leaf = name.rpartition(".")
        module, replacement = model.get_submodule(name), torch.nn.Module()
        if name.startswith(f"{stage_layout.layers}."):
            replacement = _Skipped(module)
        elif isinstance(module, torch.nn.Embedding):
            replacement = _NoEmbedding(module.weight, given)
        elif name in stage_layout.before:
            replacement = torch.nn.Identity()
        setattr(model.get_submodule(owner), leaf, replacement)
    layers = model.get_submodule(stage_layout.layers)
    if not spec.is_first_stage:
        layers[own[0]].register_forward_pre_hook(given.enter, with_kwargs=True)
    if not spec.is_last_stage:
        layers[own[-1]].register_forward_hook(_leave)
    return model


def run(model: Any, hidden: Tensor | None = None, **inputs: Any) -> Tensor:
    """Returns the model's logits, or the hidden states if it is a stage before the last."""
    given = getattr(model, "stage_input", None) or _Input()
    given.hidden = hidden
    try:
        logits: Tensor = model(**inputs).logits
    except _Finished as finished:
        return finished.hidden
    finally:
        given.hidden = None
    return logits


class _Input:
    """Holds the hidden states for a stage's first layer during a call."""

    hidden: Tensor | None = None

    def enter(self, _: Any, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
        if "hidden_states" in options:
            return args, options | {"hidden_states": self.hidden}
        return (self.hidden, *args[1:]), options


class _Finished(Exception):
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


def _leave(_: Any, inputs: Any, output: Any) -> None:
    raise _Finished(output if isinstance(output, Tensor) else output[0])


class _NoEmbedding(torch.nn.Module):
    """Gives the model's code a tensor of the embeddings' shape, and has no weights."""

    def __init__(self, like: Tensor, given: _Input) -> None:
        super().__init__()
        self.weight = torch.empty(0, like.shape[1], dtype=like.dtype)  # A model may ask its device.
        self._given = given

    def forward(self, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        if self._given.hidden is None:  # The checks before a compile have only tokens to give.
            waves = (ids[..., None] * torch.arange(1, self.weight.shape[1] + 1)).sin()
            self._given.hidden = waves.to(self.weight.dtype)
        return self._given.hidden.clone()  # A model may scale its embeddings in place.


class _Skipped(torch.nn.Module):
    """Takes the place of another stage's layer."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        # The model's loop may read what kind of layer this is.
        vars(self).update({k: v for k, v in vars(layer).items() if isinstance(v, str | int)})

    def forward(self, *_: Any, **__: Any) -> _Nothing:
        return _Nothing()


class _Nothing:
    """A skipped layer's output. A model that computes with it fails, and so is refused."""

    def __getitem__(self, index: int) -> _Nothing:
        if index:  # Only the first of a layer's outputs is handed to the next stage.
            raise IndexError("its layers pass on more than their hidden states")
        return self

    def __iter__(self) -> Iterator[_Nothing]:
        """Some models unpack the hidden states and the attention weights."""
        return iter((self, self))
