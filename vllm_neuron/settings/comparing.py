"""Compares two sized Specs of one model, by the conversations that they hold and by their speed."""

from __future__ import annotations

import functools
import json

from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.cost.model import CostModel
from vllm_neuron.frameworks.static.graph.attention.choice import DENSE_ATTENTION
from vllm_neuron.settings import paging

# Speeds are compared on requests of these lengths, which run beside one sequence of full length.
_PROMPT, _ANSWER = 2048, 256
# AWS's libraries have run on hardware, so static graphs replace them only for a clear gain. The
# cost model can miss a step's time by a factor of 1.5.
_CLEARLY_MORE, _CLEARLY_FASTER = 1.5, 2


def divides_better(divided: Spec, copied: Spec) -> bool:
    """Whether a divided cache is worth the collectives that it adds to every layer."""
    held, otherwise = ((each.max_len, paging.running_tokens(each)) for each in (divided, copied))
    if held != otherwise:
        return held > otherwise
    # A pipeline cannot shrink its cache once it has started, as falling back to copies may need.
    # Equal times say only that the cores' wait for each other hides the work of both.
    is_faster = not divided.stages and _speed_up(divided, copied) > 1
    return is_faster and not _slows_short_rows(divided, copied.after(DENSE_ATTENTION))


def _slows_short_rows(spec: Spec, plainest: Spec) -> bool:
    """A gain for long sequences must not leave a short one slower than on the plainest graphs."""
    ours, theirs, length = CostModel(spec), CostModel(plainest), _prompt(spec) // 2
    batches = [length], [length] * spec.slots
    return any(ours.decode_ms(each) > theirs.decode_ms(each) for each in batches)


def may_lose(library: Spec, wanted: Spec) -> bool:
    """Whether static graphs could be clearly better. It takes no time, unlike sizing them."""
    is_whole = paging.running_tokens(library) >= wanted.slots * wanted.max_len
    return not is_whole or library.max_len > _CLEARLY_FASTER * _PROMPT


def why_better(static: Spec, library: Spec) -> str | None:
    """Says in what static graphs clearly beat one of AWS's libraries, or returns None."""
    ours, theirs = map(paging.running_tokens, (static, library))
    if ours >= _CLEARLY_MORE * theirs:
        return (
            f"its cache holds {ours} of the running sequences' tokens, and that of "
            f"{library.framework} only {theirs}"
        )
    # The cost model counts no drafts, and each framework rounds 8-bit weights in its own way.
    is_comparable = not (static.speculation or static.quantization)
    holds_as_much = _CLEARLY_MORE * ours > theirs and static.max_len == library.max_len
    if is_comparable and holds_as_much and (gain := _speed_up(static, library)) >= _CLEARLY_FASTER:
        return (
            f"it is estimated to be {gain:.1f} times as fast as {library.framework} while one "
            "sequence is long"
        )
    return None


def _speed_up(spec: Spec, other: Spec) -> float:
    """Returns how many times as fast the first is at the measured rates, or 0 if not known."""
    # Only the same requests can be compared, so both get the batch that the smaller cache holds.
    tokens, prompt = min(map(paging.running_tokens, (spec, other))), _prompt(spec)
    rows = min(spec.slots, other.slots, 1 + (tokens - spec.max_len) // prompt)
    # The number of blocks changes no time, so each build is counted once.
    alike = (paging.with_blocks(each, 1) if each.paging else each for each in (spec, other))
    try:
        ours, theirs = (_request_ms(json.dumps(each.to_dict()), max(rows, 1)) for each in alike)
    except UnsupportedError:
        return 0
    return theirs / ours


def _prompt(spec: Spec) -> int:
    return min(_PROMPT, -(-spec.max_len // 2))


@functools.lru_cache(maxsize=32)
def _request_ms(fields: str, rows: int) -> float:
    """Returns the device's time for one request, which shares each decode with other rows."""
    spec = Spec.from_dict(json.loads(fields))
    cost, prompt = CostModel(spec), _prompt(spec)
    decode = cost.decode_ms([spec.max_len, *[prompt] * (rows - 1)])
    return cost.prefill_ms(0, prompt) + _ANSWER * decode / rows
