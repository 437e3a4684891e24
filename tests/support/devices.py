"""Devices for tests below vLLM."""

import os
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest import mock

from tests.support import memory, sdk
from vllm_neuron import frameworks
from vllm_neuron.builds.loader import BuildLoader, LoadOptions
from vllm_neuron.checks.conformance import generation
from vllm_neuron.checks.conformance.checker import Checker
from vllm_neuron.device.spec import Paging, Spec, Speculation
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.model.architecture import is_recurrent

NGRAM = Speculation("ngram", 3, lookup_min=1, lookup_max=3)


def make_spec(framework, model, paged=False, **changes):
    if framework != STATIC:
        sdk.require(framework, in_process=True)
    spec = Spec(framework, model.checkpoint, "float32", 256, 4, cpu=framework == STATIC)
    spec = replace(spec, **changes)
    if paged:
        blocks = spec.slots * -(-(spec.max_len + spec.lookahead) // 16) + 1
        snapshots = 3 * is_recurrent(spec.model)
        spec = replace(spec, paging=Paging(16, blocks, chunk=128, snapshots=snapshots))
    return spec


@contextmanager
def opened(spec, **places):
    assert frameworks.get(spec.framework).why_unsupported(spec.target) is None
    variables = {"VLLM_NEURON_PYTHON": places["python"]} if places.get("python") else {}
    with mock.patch.dict(os.environ, variables), memory.counting(spec, variables) as estimates:
        loader = BuildLoader(LoadOptions(**places))
        device = loader.open(spec)
    with closing(loader), closing(device):
        if estimates:
            memory.assert_estimate_covers(spec, estimates.by_rank())
        yield device
        if spec.cpu and not variables:  # Its cache is sized by the first call.
            memory.assert_estimate_covers(spec, [memory.held_on_host(device)])


def conforms(spec, model, cases=generation.CASES, **places):
    with opened(spec, **places) as device:
        checker = Checker(device, spec, model.hf)
        for case in cases:
            case(checker)
    assert checker.compared > 10
    return device.capabilities
