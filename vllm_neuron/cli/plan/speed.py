"""Gives `plan` the cost model's time for a decode step, and says how far that can be trusted."""

from __future__ import annotations

from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.cost.model import CostModel
from vllm_neuron.frameworks.cost.rates import NOMINAL
from vllm_neuron.model.architecture import experts_per_token, shared_meta_model
from vllm_neuron.settings import paging

_BASIS = (
    "Speeds are estimates, not measurements. They count what a core reads, multiplies and sends in "
    "a decode of all sequences, each as long as the cache allows, at rates that others measured on "
    "Trn1. Published steps of dense models mostly lie within a factor of 1.5. Prefills and the "
    "network between hosts are not counted."
)
_WITH_EXPERTS = (
    " This model has experts, for which the estimate is poor: three published steps took 0.7 to "
    "1.6 times as long, and gathers of 8-bit experts have taken many times as long."
)


def basis(spec: Spec) -> str:
    has_experts = experts_per_token(shared_meta_model(spec.model).config)
    return _BASIS + (_WITH_EXPERTS if has_experts else "")


def floor_ms(size: float) -> float:
    """Returns the time that a core needs to read this many bytes."""
    return size / NOMINAL.streaming * 1e3


def token_ms(spec: Spec) -> float | None:
    """Returns the time between two tokens while all slots decode, at the most that they can hold.

    A token passes through all stages in turn, in a step with a share of the sequences. The time is
    None if the model's code cannot be counted.
    """
    batch = -(-spec.slots // (len(spec.stages) or 1))
    length = max(paging.running_tokens(spec) // spec.slots, 1)
    try:
        return CostModel(spec).decode_ms([length] * batch)
    except UnsupportedError:
        return None
