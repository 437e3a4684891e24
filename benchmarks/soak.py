"""Thousands of mixed requests through one engine, while adapters change and the device is killed.

Exits with 1 if an answer is wrong, a request ends with no cause, or memory grows.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from benchmarks import harness
from tests.support import sdk
from tests.support.models import Models

if TYPE_CHECKING:
    from benchmarks.soak_traffic import Request, Traffic

CLIENTS = 16
REQUESTS_PER_ADAPTER_CHANGE = 40
# As shares of the run. The kills come early, so that one life of the child spans the measurement.
KILLS_AT = 0.05, 0.15
MEASURED_AT = 0.4, 0.6, 0.8, 1.0
MOST_GROWTH_MIB = 8
_STALLED_SECONDS = 300


class Soak:
    def __init__(self, engine: Any, traffic: Traffic, total: int) -> None:
        self.events: Counter[str] = Counter()
        self.endings: Counter[tuple[str, str]] = Counter()  # By kind of request, and ending.
        self.faults: list[str] = []
        self.memory: list[list[float]] = []  # Requests sent, the engine's MiB, the child's MiB.
        self._engine, self._traffic, self._total = engine, traffic, total
        self._open: dict[str, Request] = {}
        self._sent = 0
        self._last_ending = time.monotonic()

    def run(self) -> None:
        while self._sent < self._total or self._open:
            while self._sent < self._total and len(self._open) < CLIENTS:
                self._send()
                self._disturb()
            self._abort_the_impatient()
            is_idle = not self._engine.has_unfinished_requests()
            is_stalled = time.monotonic() - self._last_ending > _STALLED_SECONDS
            if self._open and (is_idle or is_stalled):
                self.faults += [f"Request {each} never ended." for each in self._open]
                return
            if not is_idle:
                self._step()

    def _send(self) -> None:
        self._sent += 1
        name, request = str(self._sent), self._traffic.next()
        self._open[name] = request
        tokens = {"prompt_token_ids": request.prompt}
        try:
            self._engine.add_request(name, tokens, request.params, lora_request=request.lora)
        except Exception as error:  # Its class differs by release. The request checks the cause.
            request.cause = str(error)
            self._end(name)

    def _step(self) -> None:
        try:
            outputs = self._engine.step()
        except Exception as error:
            # vLLM 0.9.2 reports a failed request in this way. Any other error ends the soak.
            if getattr(error, "request_id", None) is None:
                raise
            if request := self._open.get(error.request_id):
                request.cause = str(error)
                self._end(error.request_id)
            return
        for output in outputs:
            if request := self._open.get(output.request_id):
                request.take(output)
                if output.finished:
                    self.events["Prefix hits"] += bool(output.num_cached_tokens)
                    self._end(output.request_id)

    def _abort_the_impatient(self) -> None:
        for name, request in list(self._open.items()):
            if request.patience == 0:
                self._engine.abort_request([name])
                request.is_aborted = True
                self._end(name)
            elif request.patience:
                request.patience -= 1

    def _end(self, name: str) -> None:
        request = self._open.pop(name)
        self._last_ending = time.monotonic()
        ending = "aborted" if request.is_aborted else "failed" if request.cause else "finished"
        if fault := request.fault():
            ending = "wrong"
            self.faults.append(f"Request {name} ({request.kind}): {fault}")
            print(self.faults[-1], file=sys.stderr)
        self.endings[request.kind, ending] += 1

    def _disturb(self) -> None:
        if self._sent % 500 == 0:
            print(f"{time.strftime('%X')} {self._sent} requests sent.", file=sys.stderr)
        if self._sent % REQUESTS_PER_ADAPTER_CHANGE == 0:
            self._change_an_adapter()
        if self._is_at(KILLS_AT):
            _child().kill()
        if self._is_at(MEASURED_AT):
            sizes = (each.memory_info().rss / 2**20 for each in (psutil.Process(), _child()))
            self.memory.append([self._sent, *sizes])

    def _is_at(self, shares: tuple[float, ...]) -> bool:
        return any(self._sent == round(share * self._total) for share in shares)

    def _change_an_adapter(self) -> None:
        """Replaces and deletes by turns, and puts back what was deleted the last time."""
        traffic, loras = self._traffic, [each.lora for each in self._open.values()]
        in_use = [each for each in traffic.folders if each.adapter and each.lora in loras]
        for folder in traffic.folders:
            if not folder.adapter:
                folder.write(traffic.other_adapter(folder))
        if not in_use:
            return
        turn = self._sent // REQUESTS_PER_ADAPTER_CHANGE
        folder = in_use[turn % len(in_use)]
        if turn % 2:
            folder.write(traffic.other_adapter(folder))
            self.events["Adapters replaced in use"] += 1
        else:
            self._engine.remove_lora(folder.lora.lora_int_id)
            folder.delete()
            self.events["Adapters deleted in use"] += 1


def _child() -> psutil.Process:
    (found,) = (
        each
        for each in psutil.Process().children()
        if each.status() != psutil.STATUS_ZOMBIE and "ipc.child" in " ".join(each.cmdline())
    )
    return found


def _variables(uses_library: bool, scratch: Path) -> dict[str, str]:
    if uses_library:
        device = {"VLLM_NEURON_FRAMEWORK": sdk.FRAMEWORK, "VLLM_NEURON_PYTHON": sdk.child_python()}
    else:
        device = {"VLLM_NEURON_CPU_MODE": "1", "VLLM_NEURON_PYTHON": sys.executable}
    quiet = {"VLLM_LOGGING_LEVEL": os.environ.get("VLLM_LOGGING_LEVEL", "CRITICAL")}
    return device | quiet | harness.IN_PROCESS | {"VLLM_CACHE_ROOT": sdk.fresh_cache(scratch)}


def _report(soak: Soak, expected_events: list[str], seconds: float) -> None:
    kinds, endings = sorted({kind for kind, _ in soak.endings}), ["finished", "aborted", "failed"]
    rows = [[kind, *(soak.endings[kind, each] for each in (*endings, "wrong"))] for kind in kinds]
    harness.print_table(
        ["Requests", "Finished", "Aborted", "Failed with their cause", "Wrong"], rows
    )
    harness.print_table([*soak.events, "Seconds"], [[*soak.events.values(), round(seconds)]])
    harness.print_table(["Requests sent", "Engine MiB", "Child MiB"], soak.memory)
    # A run in which one of these never happened would prove less than it claims.
    soak.faults += [
        f"{each}: there were none." for each in expected_events if not soak.events[each]
    ]
    for column, name in enumerate(["engine", "child"], start=1):
        sizes = [row[column] for row in soak.memory]
        if sizes and (growth := max(sizes) - sizes[0]) > MOST_GROWTH_MIB:
            soak.faults.append(f"The {name}'s memory grew by {growth:.1f} MiB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--library", action="store_true", help="Use NxDI instead of CPU mode.")
    arguments = parser.parse_args()
    if arguments.library and (sdk.NAME == "tnx" or not sdk.is_present()):
        parser.error("--library needs NxDI, for its adapters. See docs/testing.md.")
    # NxDI 0.5 has no paged cache with adapters, and so neither prefix hits nor preemption.
    is_paged = not (arguments.library and sdk.NAME == "nxdi-0.5")
    sdk.activate()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ.update(_variables(arguments.library, scratch))
        from benchmarks.soak_traffic import MAX_LEN, Traffic  # vLLM reads the variables at import.

        model = Models(scratch).get("llama")
        traffic = Traffic(model, scratch, arguments.seed)
        settings = {"max_model_len": MAX_LEN, "max_num_seqs": 8, "disable_log_stats": False}
        settings |= {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
        settings |= {"enable_prefix_caching": is_paged, "enable_chunked_prefill": is_paged}
        if is_paged:  # Too few blocks for eight requests, and too few tokens for a long prompt.
            settings |= {"block_size": 16, "num_gpu_blocks_override": 16}
            settings |= {"max_num_batched_tokens": 64}
        with harness.opened(model.path, **settings) as llm:
            soak, started = Soak(llm.llm_engine, traffic, arguments.requests), time.monotonic()
            soak.run()
            seconds = time.monotonic() - started
    soak.events["Preemptions"] = int(harness.metric("vllm:num_preemptions_total"))
    soak.events["Restarts"] = int(harness.metric("neuron:device_restarts_total"))
    expected = ["Adapters replaced in use", "Adapters deleted in use", "Restarts"]
    _report(soak, expected + ["Prefix hits", "Preemptions"] * is_paged, seconds)
    print(*soak.faults[:20], f"vLLM {sdk.VLLM}: {len(soak.faults)} faults.", sep="\n")
    sys.exit(bool(soak.faults))


if __name__ == "__main__":
    main()
