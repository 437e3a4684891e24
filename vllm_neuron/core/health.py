"""Runs a request of one token, to find out whether the device still works."""

from __future__ import annotations

from vllm_neuron.core.options import Options
from vllm_neuron.core.pooling import Prompt
from vllm_neuron.core.sequence import Work
from vllm_neuron.core.stepper import Stepper

_TOKEN = 3
_NULL_BLOCK = 0  # vLLM gives this block to no request.


def probe(stepper: Stepper, generates: bool) -> str | None:
    """Returns what went wrong, or None. A lost device is restarted, as for any other request."""
    try:
        if not generates:
            (result,) = stepper.embed([Prompt([_TOKEN])])
            return str(result) if isinstance(result, Exception) else None
        sequence = stepper.admit([_TOKEN], 1, Options(seed=0))
        for table in sequence.block_tables:
            table.append(_NULL_BLOCK)
        try:
            (outcome,) = stepper.finish(stepper.launch([Work(sequence, 0, 1)]))
        finally:
            stepper.release(sequence)
    except RuntimeError as error:
        return str(error)
    return str(outcome.error) if outcome.error else None
