"""Lowers a part's graphs, judges them by the rules, and compares their results with PyTorch's."""

from __future__ import annotations

import json
import os
import sys
from collections import defaultdict
from dataclasses import replace
from typing import Any

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.static import support
from vllm_neuron.frameworks.static.checks import equivalence
from vllm_neuron.frameworks.static.checks.lowering import rules
from vllm_neuron.frameworks.static.checks.lowering.hlo import Lowered
from vllm_neuron.frameworks.static.runtime import core_weights
from vllm_neuron.model.config import load_config
from vllm_neuron.model.shortening import with_few_layers

_VARIABLES = {
    "XLA_DISABLE_FUNCTIONALIZATION": "1",  # torch-neuronx sets this, and it changes some results.
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    # Each graph runs only twice, so optimizing its code would take longer than it saves.
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes",
}


def main() -> None:
    """Reads a list of GraphSpecs, and prints a line of JSON for each."""
    os.environ.update(_VARIABLES)
    for each in json.load(sys.stdin):
        try:
            report = check(GraphSpec.from_dict(each))
        except UnsupportedError as error:
            report = {"problems": [str(error)]}
        print("\n" + json.dumps({"lowered": report}), flush=True)


def check(spec: GraphSpec) -> dict[str, Any]:
    """Returns a report on the graphs of a shortened model with random weights."""
    # torch-xla reads the variables when it is imported.
    from vllm_neuron.frameworks.static.checks.lowering import running, tracing

    spec = replace(spec, model=replace(spec.model, is_random=True))
    if not spec.is_tower:
        if objection := support.why_unsupported(spec):
            raise UnsupportedError(f"It cannot run as static graphs: {objection}.")
        equivalence.require(spec)
        if not (spec.stages or spec.draft_head):  # A head names the target's layers by number.
            spec = replace(spec, model=with_few_layers(spec.model))
    graphs = tracing.lower(spec)
    problems = _unloaded_weights(spec, graphs)
    report = {
        "layers": load_config(spec.model).num_hidden_layers,
        "graphs": [graph.tag for graph in graphs],
        "operators": sorted({each.operator for graph in graphs for each in graph.instructions}),
    }
    if not problems:  # In 16 bits, rounding would hide a small fault.
        outcome = running.compare(replace(spec, dtype="float32"))
        report |= {"compilations": outcome.compilations, "difference": outcome.difference}
        problems = outcome.problems
    return report | {"problems": problems + _broken_rules(graphs)}


def _unloaded_weights(spec: GraphSpec, graphs: list[Lowered]) -> list[str]:
    """Compares the weights that the graphs read with those that the cores are given."""
    read = {name: form for graph in graphs for name, form in graph.weights.items()}
    problems = set()
    for tensors in core_weights.read(spec)[1]:
        for name, form in read.items():
            if name not in tensors:
                problems.add(f"The graphs read {name}, which is not loaded.")
            elif (given := (tuple(tensors[name].shape), tensors[name].dtype)) != form:
                problems.add(f"The graphs read {name} as {form}, and it is loaded as {given}.")
    return sorted(problems)


def _broken_rules(graphs: list[Lowered]) -> list[str]:
    findings = defaultdict(list)
    for graph in graphs:
        for rule in rules.RULES:
            if rule.find and (found := rule.find(graph)):
                findings[rule].append(f"{graph.tag} has {found}")
    return [
        f'The rule "{rule.name}" is broken in {len(found)} of {len(graphs)} graphs: {found[0]}. '
        f"{rule.reason}"
        for rule, found in findings.items()
    ]
