"""verify: the conformance cases and a step's time, on the user's own machine."""

from __future__ import annotations

import json
import os
import platform
from pathlib import Path
from typing import Any

import vllm_neuron
from vllm_neuron.cli import serving
from vllm_neuron.cli.output import Report, table
from vllm_neuron.device import hardware
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks import installed

_DEFAULT_LENGTH = 512  # The reference runs on the CPU, once for each position that is compared.
_SETTLING_STEPS, _TIMED_STEPS = 6, 32
_KINDS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "penalised": {"temperature": 1, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
}


def verify(words: list[str], file: Path) -> Report:
    file.open("a").close()  # Fail now, not after the compile.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    arguments = serving.engine_arguments(words)
    arguments.disable_log_stats = False
    from vllm import LLMEngine

    from vllm_neuron.engine.runner import downloaded

    model = arguments.create_engine_config().model_config
    if model.runner_type != "generate":
        raise ValueError("verify compares logits. Give it a model that generates text.")
    if arguments.max_model_len is None and not os.environ.get("NEURON_COMPILED_ARTIFACTS"):
        arguments.max_model_len = min(model.max_model_len, _DEFAULT_LENGTH)
    engine = LLMEngine.from_engine_args(arguments)
    (runner,) = engine.collective_rpc(lambda worker: worker.model_runner)
    spec = downloaded(engine.vllm_config)
    try:
        kinds = list(_KINDS)[: 2 if spec.parts()[0].returns_logits else 1]
        steps = {kind: _time(engine, spec, kind) for kind in kinds}
        runner.stepper.drain()
        cases = _conform(runner.stepper.device, spec)
    finally:
        runner.close()
    ok = all(each["status"] != "failed" for each in cases)
    data = {"machine": _machine(), "settings": spec.to_dict(), "cases": cases, "steps": steps}
    file.write_text(json.dumps({"ok": ok, **data}, indent=1) + "\n")
    rows = [
        (
            each["name"],
            each["status"],
            each.get("error") or f"{each['worst']:.2g} of {each['tolerance']:g}",
        )
        for each in cases
    ]
    timings = [
        (kind, f"{each['step_ms']:.2f}", f"{each['host_share']:.0%}")
        for kind, each in steps.items()
        if each
    ]
    return Report(
        data,
        [
            table(("Case", "Result", "Worst error, in standard deviations"), rows),
            table((f"Batch of {spec.slots}", "Step, ms", "Host's share"), timings),
            f"{'Passed' if ok else 'FAILED'}. The report is in {file}.",
        ],
        ok,
    )


def _time(engine: Any, spec: Spec, kind: str) -> dict[str, float] | None:
    """Over decodes of a full batch, through the whole engine."""
    from prometheus_client import REGISTRY
    from vllm import SamplingParams

    def totals() -> list[float]:
        values = {each.name: each.value for family in REGISTRY.collect() for each in family.samples}
        names = "device_step_seconds_sum", "host_step_seconds_sum", "host_step_seconds_count"
        return [values.get(f"neuron:{name}", 0.0) for name in names]

    count = min(_SETTLING_STEPS + _TIMED_STEPS, spec.max_len - 3)
    for slot in range(spec.slots):
        params = SamplingParams(max_tokens=count, ignore_eos=True, **_KINDS[kind])
        engine.add_request(f"{kind}-{slot}", {"prompt_token_ids": [1, 2 + slot % 50]}, params)
    for _ in range(_SETTLING_STEPS):
        if engine.has_unfinished_requests():
            engine.step()
    before = totals()
    while engine.has_unfinished_requests():
        engine.step()
    device, host, steps = (after - first for after, first in zip(totals(), before, strict=True))
    return (
        {"step_ms": (device + host) / steps * 1e3, "host_share": host / (device + host)}
        if steps
        else None
    )


def _conform(device: Any, spec: Spec) -> list[dict[str, Any]]:
    import torch
    import transformers

    from vllm_neuron.device import conformance
    from vllm_neuron.device.model import Shape, load_config

    fits = Shape.of(spec.model).parameters * 4 < hardware.host_bytes() / 2
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        spec.model.path,
        config=load_config(spec.model),
        torch_dtype=torch.float32 if fits else getattr(torch, spec.dtype),
        trust_remote_code=spec.model.trust_remote_code,
        attn_implementation="eager",
    ).eval()
    results = []
    for case in conformance.CASES:
        checker, error = conformance.Checker(device, spec, reference), None
        try:
            case(checker)
        except conformance.MismatchError as mismatch:
            error = str(mismatch)
        status = "failed" if error else "passed" if checker.compared else "does not apply"
        numbers = {
            "positions": checker.compared,
            "worst": checker.worst,
            "tolerance": checker.tolerance,
        }
        results.append({"name": case.__name__, "status": status, "error": error, **numbers})
    return results


def _machine() -> dict[str, Any]:
    return {
        "chips": hardware.chips(),
        "chip": hardware.chip_name(),
        "cpu": platform.machine(),
        "host_cores": len(os.sched_getaffinity(0)),
        "vllm": installed.version("vllm"),
        "vllm-neuron": vllm_neuron.__version__,
        **installed.current().versions,
    }
