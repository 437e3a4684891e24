"""Runs each graph through XLA, and compares every row with the whole model in CPU mode."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch_xla.debug import metrics

from vllm_neuron.checks import sampler
from vllm_neuron.device.interface import Result
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.runtime import exact_sampler
from vllm_neuron.frameworks.static.checks.lowering.calls import ADAPTERS, Call, calls, masked_calls
from vllm_neuron.frameworks.static.checks.lowering.xla_cores import XlaCores
from vllm_neuron.frameworks.static.graph import builder, encoder, weights
from vllm_neuron.frameworks.static.graph.inputs import InputBuilder
from vllm_neuron.frameworks.static.graph.layers.lora import AdapterTable, random_adapter
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.frameworks.static.runtime.eager import Eager
from vllm_neuron.frameworks.static.runtime.outputs import Output
from vllm_neuron.sampling.types import ExactSampling

_TOLERANCE = 1e-2


class Outcome(NamedTuple):
    compilations: int
    difference: float | None  # The largest relative difference of a row, or None if it is NaN.
    problems: list[str]


@torch.no_grad()
def compare(spec: GraphSpec) -> Outcome:
    planned = calls(spec)
    expected = _on_host(spec, planned)
    cores = XlaCores(spec)
    for index, name, by_rank in _adapter_rows(spec, cores.plan):
        for tensors, row in zip(cores.weights, by_rank, strict=True):
            tensors[name][index] = row
    cores.load()
    metrics.clear_all()
    outputs = [cores.run(call.inputs) for call in planned]
    compilations, problems = _compilations(planned)

    differences = torch.stack(list(map(_difference, outputs, expected)))
    worst = differences.max()  # PyTorch's maximum is NaN if any value is.
    tag = planned[differences.argmax()].tag
    if worst.isnan():
        problems.append(f"{tag} returns values that are not finite.")
    elif worst >= _TOLERANCE:
        problems.append(f"A row of {tag} differs from PyTorch's by {worst:.2g}.")
    else:
        counts = cores.shapes_of_states.get(exact_sampler.COUNTS)
        for call, by_core in masked_calls(spec, counts[1]) if counts else ():
            planned.append(call)
            outputs.append(cores.run(*by_core))
        problems += islice(_sampler_faults(spec, planned, outputs), 1)
    return Outcome(compilations, None if worst.isnan() else float(worst), problems)


def _on_host(spec: GraphSpec, planned: list[Call]) -> list[Tensor]:
    """Returns each call's first output. CPU mode splits nothing, and runs the model's own code."""
    spec = replace(spec, cpu=True, tp=1)
    if spec.is_tower:
        module = encoder.filled(spec)
    else:
        module = builder.for_cpu(weights.fill(weights.empty_model(spec), spec), spec)
    runtime = Eager(module)
    for index, name, by_rank in _adapter_rows(spec, Plan(1)):
        runtime.write(name, index, by_rank)
    return [runtime.run(call.inputs)[0][0] for call in planned]


def _adapter_rows(spec: GraphSpec, plan: Plan) -> Iterator[tuple[int, str, list[Tensor]]]:
    """Yields the index, the table's name and each core's row for some random adapters."""
    for index in range(1, ADAPTERS + 1) if spec.lora else ():
        rows = AdapterTable(spec, plan).rows_of(random_adapter(spec, index))
        yield from ((index, *each) for each in rows)


def _compilations(planned: list[Call]) -> tuple[int, list[str]]:
    """Returns how often XLA has compiled, and says if a call was not one run of one graph."""
    names = sorted(name for name in metrics.counter_names() if name.startswith("aten::"))
    problems = [f"{name} falls back to the host." for name in names]
    compilations = metrics.counter_value("UncachedCompile") or 0
    # We do not count runs with the ExecuteTime metric, which another thread records only some time
    # after a run.
    runs = compilations + (metrics.counter_value("CachedCompile") or 0)
    graphs = len({call.tag for call in planned})
    if compilations > graphs or runs != len(planned):
        problems.append(
            f"{len(planned)} calls of {graphs} graphs "
            f"took {compilations} compilations and {runs} runs."
        )
    return compilations, problems


def _difference(outputs: Sequence[Sequence[Tensor]], reference: Tensor) -> Tensor:
    """Returns the worst row's relative difference. It is NaN if any output is not finite."""
    if not all(each.isfinite().all() for by_core in outputs for each in by_core):
        return torch.tensor(torch.nan)
    by_core, width = outputs[0], reference.shape[-1]
    if by_core[0].shape[-1] < width:  # Each core has a share of the logits.
        by_core = [torch.cat(list(by_core), -1)[..., :width]]
    norms = reference.norm(dim=-1).clamp(min=1e-6)
    return torch.stack([(each - reference).norm(dim=-1) / norms for each in by_core]).max()


def _sampler_faults(
    spec: GraphSpec, planned: list[Call], outputs: Sequence[Sequence[Sequence[Tensor]]]
) -> Iterator[str]:
    """Judges each sampled position by the logits of its own call."""
    sizes = InputBuilder(spec).sizes if any(call.rows for call in planned) else None
    settled: dict[int, list[int]] = defaultdict(list)
    for call, tensors in zip(planned, outputs, strict=True):
        for index, row in enumerate(call.rows):
            if not isinstance(sampling := row.sampling, ExactSampling):
                continue
            where = f"The sampler of {call.tag} is wrong in row {index}"
            settled[row.slot] += sampling.penalties.settled if sampling.penalties else ()
            result = Output(tensors, sizes).take(index, row)
            assert result.logits is not None
            if result.undecided_from is not None or not result.is_finite:
                yield f"{where}: it decided on no token."
            for at, token in enumerate(result.tokens):
                fault = sampler.fault_in(
                    Result([token], result.logits[at:], result.logprobs[at:]),
                    sampling.from_position(at),
                    output=settled[row.slot] + row.tokens[1 : at + 1],
                )
                if fault:
                    yield f"{where}: {fault}."
