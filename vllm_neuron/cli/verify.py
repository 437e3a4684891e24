"""The `verify` command, which runs the conformance cases and times a step on this machine."""

from __future__ import annotations

import json
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from vllm_neuron import frameworks
from vllm_neuron.cli import comparing, compile, sampler_timing, system_info
from vllm_neuron.cli.output import Report, table
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.memory.footprint import Footprint, gib
from vllm_neuron.machine import hardware

_DEFAULT_LENGTH = 512  # The reference runs on the CPU, once for each position that is compared.
_SETTLING_STEPS, _TIMED_STEPS = 6, 32
# The sampling parameters with which steps are timed.
_KINDS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "penalised": {"temperature": 1, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
}


def verify(words: list[str], file: Path, compares_samplers: bool = True) -> Report:
    """Runs the checks and writes their report to ``file``, even if the engine fails to start."""
    file.open("a").close()  # An unwritable path should fail now, not after the compile.
    data: dict[str, Any] = {
        "command": system_info.command_line(words),
        # These are read before the libraries add variables of their own.
        "variables": system_info.variables(),
        "machine": system_info.machine(),
        "settings": None,
        "cases": [],
        "steps": {},
        "samplers": {},
        "seconds": {},
        "error": None,
        "log": [],
    }
    try:
        with system_info.recording(data["log"]):
            _examine(words, data, compares_samplers)
    except BaseException as error:  # A start that fails, or is interrupted, needs a report most.
        data |= {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        print(f"The report of this failure is in {file}.")
        raise
    finally:
        ok = not data["error"] and all(each["status"] != "failed" for each in data["cases"])
        data = system_info.without_logins(data)
        file.write_text(json.dumps({"ok": ok, **data}, indent=1) + "\n")
    verdict = f"{'Passed' if ok else 'FAILED'}. The report is in {file}."
    return Report(data, [*_for_people(data), verdict], ok)


def _examine(words: list[str], data: dict[str, Any], compares_samplers: bool) -> None:
    """Starts an engine, times it and runs the conformance cases.

    Results are added to ``data`` as they come, so that an error does not lose the earlier ones.
    """
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    arguments = compile.engine_arguments(words)
    arguments.disable_log_stats = False
    if arguments.pipeline_parallel_size > 1:
        raise ValueError(
            "verify runs beside one stage, so remove --pipeline-parallel-size and take a smaller "
            "model of the same architecture. A pipeline checks itself whenever it starts."
        )
    from vllm import LLMEngine

    from vllm_neuron.settings.resolve import spec_of

    if arguments.max_model_len is None and not os.environ.get("NEURON_COMPILED_ARTIFACTS"):
        limit = arguments.create_engine_config().model_config.max_model_len
        arguments.max_model_len = min(limit, _DEFAULT_LENGTH)
    data["settings"] = spec_of(arguments.create_engine_config()).to_dict()
    memory_before = hardware.memory_in_use()
    with _timed(data, "start"):
        engine = LLMEngine.from_engine_args(arguments)
    (runner,) = engine.collective_rpc(lambda worker: worker.model_runner)
    try:
        spec, start, device = runner.spec, runner.start, runner.stepper.device
        data |= {"settings": spec.to_dict(), **asdict(start)}
        data["builds"] = [system_info.build(folder) for folder in start.builds]
        data["build_sources"] = dict(runner.stepper.timed_device.stats.builds)
        data["memory"] = _memory(spec, memory_before)
        if spec.task.generates:
            with _timed(data, "steps"):
                kinds = list(_KINDS)[: 2 if frameworks.returns_logits(spec) else 1]
                data["steps"] = {kind: _time(engine, spec, kind) for kind in kinds}
                runner.stepper.drain()
        # The engine can do without a wrong sampler, but the cases must show what is wrong with it.
        device.capabilities = start.built_capabilities or device.capabilities
        with _timed(data, "cases"):
            data["cases"] = comparing.conform(device, spec)
        if start.check and start.check.sampler_fault:
            data["cases"].append(_failed_at_start(start.check))
        # Memory is measured again, now that every kind of graph has run.
        data["memory"] = _memory(spec, memory_before)
        if device.capabilities.keeps_last_tokens:
            data["samplers"] = {"exact": sampler_timing.decode_ms(device, spec)}
    finally:
        runner.close()
    if data["samplers"] and compares_samplers:
        with _timed(data, "plain sampler"):
            data["samplers"] |= sampler_timing.of_plain_graphs(spec)


@contextmanager
def _timed(data: dict[str, Any], stage: str) -> Iterator[None]:
    started = time.monotonic()
    try:
        yield
    finally:
        data["seconds"][stage] = time.monotonic() - started


def _failed_at_start(check: Any) -> dict[str, Any]:
    return {
        "name": "sampler_at_start",
        "status": "failed",
        "error": f"The check at start found the device's sampler wrong: {check.sampler_fault}",
        "positions": 0,
        "worst": 0.0,
        "tolerance": check.tolerance,
        "seconds": check.seconds,
    }


def _memory(spec: Spec, before: dict[str, dict[str, int]]) -> dict[str, Any]:
    """Returns the estimated and the measured memory of each core.

    The driver counts the memory of all processes, so we take as ours what has been added since
    ``before``.
    """

    footprint = Footprint.of(spec)
    added = {
        core: {kind: size - before.get(core, {}).get(kind, 0) for kind, size in counts.items()}
        for core, counts in ({} if spec.cpu else hardware.memory_in_use()).items()
    }
    measured = {core: counts for core, counts in added.items() if counts["total"] > 0}
    estimated = {"total": footprint.with_graphs, **asdict(footprint)}
    return {"estimated_per_core": estimated, "measured": measured or None}


def _for_people(data: dict[str, Any]) -> list[Any]:
    """Returns the report as tables and lines of text."""
    worst = "{worst:.2g} of {tolerance:g}".format_map
    cases = [(each["name"], each["status"], each["error"] or worst(each)) for each in data["cases"]]
    parts: list[Any] = [table(("Case", "Result", "Worst error, in standard deviations"), cases)]
    timings = [
        (kind, f"{each['step_ms']:.2f}", f"{each['host_share']:.0%}")
        for kind, each in data["steps"].items()
        if each
    ]
    if timings:
        header = f"Batch of {data['settings']['slots']}", "Step, ms", "Host's share"
        parts.append(table(header, timings))
    samplers = [
        (name, each if isinstance(each, str) else f"{each:.2f}")
        for name, each in data["samplers"].items()
    ]
    if samplers:
        parts.append(table(("Sampler in the graph", "Decode call, ms"), samplers))
    estimate = gib(data["memory"]["estimated_per_core"]["total"])
    measured = data["memory"]["measured"] or {}
    cores = [(core, estimate, gib(counts["total"])) for core, counts in measured.items()]
    cores = cores or [("each core", estimate, "not measured")]
    parts.append(table(("Memory", "Estimated", "Measured"), cores))
    steps = [f"Fallback: {each['cause']} {each['gave_up']}" for each in data["fallbacks"]]
    return [*parts, *(steps or ["The start needed no fallback."])]


def _prompt(spec: Spec, slot: int) -> dict[str, Any]:
    text = {"prompt_token_ids": [1, 2 + slot % 50]}
    if not spec.model.encoder_positions:
        return text
    silence = {"prompt": "", "multi_modal_data": {"audio": np.zeros(1000, np.float32)}}
    return {"encoder_prompt": silence, "decoder_prompt": text}


def _time(engine: Any, spec: Spec, kind: str) -> dict[str, float] | None:
    """Times the decode steps of a full batch through the whole engine.

    Returns the mean step time and the host's share of it, or None if no step was measured.
    """
    from prometheus_client import REGISTRY
    from vllm import SamplingParams

    def totals() -> list[float]:
        values = {each.name: each.value for family in REGISTRY.collect() for each in family.samples}
        names = "device_step_seconds_sum", "host_step_seconds_sum", "host_step_seconds_count"
        return [values.get(f"neuron:{name}", 0.0) for name in names]

    count = min(_SETTLING_STEPS + _TIMED_STEPS, spec.max_len - 4)
    for slot in range(spec.slots):
        params = SamplingParams(max_tokens=count, ignore_eos=True, **_KINDS[kind])
        engine.add_request(f"{kind}-{slot}", _prompt(spec, slot), params)
    for _ in range(_SETTLING_STEPS):
        if engine.has_unfinished_requests():
            engine.step()
    before = totals()
    while engine.has_unfinished_requests():
        engine.step()
    device, host, steps = (after - first for after, first in zip(totals(), before, strict=True))
    seconds = device + host
    return {"step_ms": seconds / steps * 1e3, "host_share": host / seconds} if steps else None
