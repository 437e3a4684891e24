"""How busy two stages keep their devices under load, on the simulated clock.

The arguments are the milliseconds that a call of one stage takes. The default is 6, 12 and 20.
"""

from __future__ import annotations

import math
import random
import sys
from contextlib import ExitStack
from typing import Any

import psutil

from benchmarks import harness
from benchmarks.harness import DEVICE_MS, SETTINGS
from tests.sdk_on_cpu import simulated_clock
from tests.support.models import prompt
from vllm_neuron.frameworks.registry import STATIC

BATCH, REQUESTS, MAX_LEN = 32, 96, 2048
VOCABULARY = 8192  # The device samples, so a larger one would only slow the stand-in down.
# The median length of the prompts. With short ones, nearly every step only decodes.
LOADS = {"Mixed serving": 245, "Short prompts": 16}


def under_load(llm: Any, median: int) -> list[Any]:
    """Measures from the first answer until no request is left waiting, when the load ends."""
    from vllm import SamplingParams

    engine, chance, kinds = llm.llm_engine, random.Random(median), list(SETTINGS.values())[:4]
    for index in range(REQUESTS):
        length = min(round(chance.lognormvariate(math.log(median), 0.8)), 1500)
        params = SamplingParams(
            max_tokens=chance.randint(40, 120), ignore_eos=True, **kinds[index % 4]
        )
        tokens = prompt(length, f"{median} {index}")
        engine.add_request(f"{median}-{index}", {"prompt_token_ids": tokens}, params)
    while not engine.step():
        pass
    started, before, tokens_out = simulated_clock.now(), harness.seconds_by_device(), 0
    while engine.get_num_unfinished_requests() >= BATCH:
        tokens_out += len(engine.step())
    seconds, after = simulated_clock.now() - started, harness.seconds_by_device()
    while engine.has_unfinished_requests():
        engine.step()
    busy = sorted((after[each] - before[each]) / seconds for each in after)
    return [*busy, round(tokens_out / seconds)]


def measure(model: str) -> list[list[Any]]:
    sizes = {"max_num_seqs": BATCH, "max_model_len": MAX_LEN, "pipeline_parallel_size": 2}
    with harness.opened(model, **sizes) as llm, ExitStack() as clock:
        for process in psutil.Process().children(recursive=True):
            clock.enter_context(simulated_clock.joined(process.pid))
        return [under_load(llm, median) for median in LOADS.values()]


def main(*call_times: str) -> None:
    rows = []
    with harness.wide_llama(VOCABULARY) as model:
        for call_ms in call_times or (str(DEVICE_MS), "12", "20"):
            variables = {"VLLM_NEURON_FRAMEWORK": STATIC, "SDK_ON_CPU_CALL_MS": call_ms}
            found = harness.timed(variables | harness.IN_PROCESS, measure, model)
            rows += [[load, call_ms, *each] for load, each in zip(LOADS, found, strict=True)]
    header = "Load", "Call, ms", "The idler device is busy", "The other", "Output tokens/s"
    harness.print_table(header, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
