"""Runs the conformance cases on a loaded device, with Hugging Face's model as the reference."""

from __future__ import annotations

import time
from typing import Any

import torch

from vllm_neuron.checks.conformance import adapters as adapter_cases
from vllm_neuron.checks.conformance import embeddings, generation
from vllm_neuron.checks.conformance import sampler as sampler_cases
from vllm_neuron.checks.conformance.checker import Checker, MismatchError
from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.machine import hardware
from vllm_neuron.model import fixed_rope
from vllm_neuron.model.architecture import ModelDims, from_pretrained
from vllm_neuron.model.weights import loader

_GENERATION_CASES = [*generation.CASES, *sampler_cases.CASES, *adapter_cases.CASES]


def conform(device: Device, spec: Spec) -> list[dict[str, Any]]:
    """Runs every case for the Spec's task, and returns each one's status and measurements."""
    reference, results = _reference(spec), []
    for case in _GENERATION_CASES if spec.task.generates else embeddings.CASES:
        checker, error = Checker(device, spec, reference), None
        started = time.monotonic()
        try:
            case(checker)
        except MismatchError as mismatch:
            error = str(mismatch)
        # A library may raise anything, and the remaining cases are still worth running.
        except Exception as failure:
            error = f"{type(failure).__name__}: {failure}"
        status = "failed" if error else "passed" if checker.compared else "does not apply"
        numbers = {
            "positions": checker.compared,
            "worst": checker.worst,
            "tolerance": checker.tolerance,
            "seconds": time.monotonic() - started,
        }
        results.append({"name": case.__name__, "status": status, "error": error, **numbers})
    return results


def _reference(spec: Spec) -> Any:
    model = _loaded(spec)
    if spec.framework == STATIC:  # A static graph takes LongRoPE's factors from max_model_len.
        fixed_rope.fix(model, spec.model.config, spec.max_len)
    return model


def _loaded(spec: Spec) -> Any:
    """Loads Hugging Face's model on the CPU, in float32 if that takes under half of the memory."""
    fits = ModelDims.of(spec.model).parameters * 4 < hardware.host_bytes() / 2
    dtype = torch.float32 if fits else getattr(torch, spec.dtype)
    if not spec.model.is_plain:  # transformers would leave a decoder's weights random or packed.
        return loader.fill(loader.empty_model(spec.model, dtype), spec.model)
    return from_pretrained(spec.model, dtype).eval()
