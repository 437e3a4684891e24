"""The Prometheus metrics that this backend adds to vLLM's /metrics."""

from __future__ import annotations

import functools
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from vllm_neuron.device.spec import Spec
from vllm_neuron.engine.startup import StartReport
from vllm_neuron.frameworks.nxdi.support import HOST_MASKS
from vllm_neuron.settings.fallbacks import in_force

_SECONDS = 0.0005, 0.001, 0.002, 0.004, 0.006, 0.008, 0.012, 0.02, 0.03, 0.05, 0.1, 0.3, 1, 3, 10
# vLLM unregisters the metrics that have "vllm" in their names, so ours avoid that word.
HISTOGRAMS = {
    "neuron:device_step_seconds": "Time of a step spent launching, waiting and copying.",
    "neuron:host_step_seconds": "The rest of a step, vLLM's own work included.",
}
COUNTERS = {
    "neuron:graph_calls": (("graph", "bucket"), "Calls of each compiled graph."),
    "neuron:positions": (("graph", "bucket", "kind"), "Positions computed: real, or padding."),
    "neuron:sampled_rows": (("where",), "Rows sampled on the device, and on the host."),
    "neuron:builds": (("source",), "Builds that were local or shared cache hits, or compiled."),
    "neuron:device_restarts": ((), "Times that the device was lost and its requests replayed."),
    "neuron:fallbacks": (("step",), "Fallbacks that the server took at its start, and runs under."),
}
GAUGES = {"neuron:max_sequences": "Sequences that can run at once."}
_COMMON = "model_name", "engine"


@functools.cache
def _families() -> dict[str, Any]:
    """Creates the metrics on first use.

    They cannot be made at import, because vLLM sets up prometheus_client's multi-process mode at
    run time.
    """
    families: dict[str, Any] = {
        name: Histogram(name, meaning, _COMMON, buckets=_SECONDS)
        for name, meaning in HISTOGRAMS.items()
    }
    for name, (labels, meaning) in COUNTERS.items():
        families[name] = Counter(name, meaning, (*_COMMON, *labels))
    for name, meaning in GAUGES.items():
        families[name] = Gauge(name, meaning, _COMMON, multiprocess_mode="max")
    return families


@functools.cache
def _series(name: str, *labels: object) -> Any:
    return _families()[f"neuron:{name}"].labels(*labels)


def fallbacks_of(start: StartReport, spec: Spec) -> list[str]:
    """Names the steps that led to ``spec``, and what the check at start has switched off."""
    names = [each.step for each in in_force(start.fallbacks, spec)]
    if start.check and start.check.mask_fault:
        names.append(HOST_MASKS)
    if start.check and start.check.clearing_fault:
        names.append("whole cache cleared")
    return names


def record(model: str, engine: int, stats: dict[str, Any]) -> None:
    """Adds to the metrics the statistics that the Stepper's TimedDevice has collected."""
    for device, host in stats["steps"]:
        _series("device_step_seconds", model, engine).observe(device)
        _series("host_step_seconds", model, engine).observe(host)
    for name, (calls, real, padding) in stats["graphs"].items():
        labels = model, engine, *name.split()
        _series("graph_calls", *labels).inc(calls)
        _series("positions", *labels, "real").inc(real)
        _series("positions", *labels, "padding").inc(padding)
    for where in "device", "host":
        _series("sampled_rows", model, engine, where).inc(stats[f"{where}_rows"])
    for source, count in stats["builds"].items():
        _series("builds", model, engine, source).inc(count)
    for step in stats["fallbacks"]:
        _series("fallbacks", model, engine, step).inc()
    if count := stats["max_sequences"]:
        _series("max_sequences", model, engine).set(count)
    _series("device_restarts", model, engine).inc(stats["restarts"])
