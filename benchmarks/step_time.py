"""The time that ordinary traffic takes, over the device's time, on the simulated clock.

The arguments choose the columns: a batch size, `static`, `plain` for the fallback without the exact
sampler, and on vLLM 0.9.2 `in-tree` and `in-tree-async`. The default is all that apply.
"""

from __future__ import annotations

import math
import random
import sys
from typing import Any

from benchmarks import harness
from benchmarks.harness import DEVICE_MS, SETTINGS
from tests.sdk_on_cpu import simulated_clock
from tests.support import sdk
from tests.support.models import prompt
from vllm_neuron.frameworks.registry import STATIC

BATCH, REQUESTS, MAX_LEN = 32, 96, 2048
POSITION_MS = 0.02
_ROUNDS = 3
ONE_ON_HOST = {"temperature": 0.6, "top_p": 0.9, "logit_bias": {5: 1.0}}
TARGETS = dict(zip(SETTINGS, (1.05, 1.1, 1.1, 1.1, 1.1, 1.15), strict=True)) | {
    "Llama, and one row with a logit_bias": "",
    "Mixed serving": 1.45,
    "Of that, the device is busy for": "",
}


def least_ms(lengths: list[tuple[int, int]]) -> float:
    """The device's time with full decodes and one unpadded prefill for each prompt and output."""
    prefills = sum(DEVICE_MS + POSITION_MS * length for length, _ in lengths)
    return prefills + sum(count - 1 for _, count in lengths) / BATCH * DEVICE_MS


def mixed_serving(llm: Any) -> list[float]:
    from vllm import SamplingParams

    chance = random.Random(0)
    lengths = [
        (min(round(chance.lognormvariate(math.log(245), 0.8)), 1500), chance.randint(40, 120))
        for _ in range(REQUESTS)
    ]
    kinds = list(SETTINGS.values())[:4]
    prompts = [{"prompt_token_ids": prompt(each, index)} for index, (each, _) in enumerate(lengths)]
    params = [
        SamplingParams(max_tokens=count, ignore_eos=True, **kinds[index % 4])
        for index, (_, count) in enumerate(lengths)
    ]
    started, busy = simulated_clock.now(), harness.device_seconds()
    llm.generate(prompts, params, use_tqdm=False)
    seconds = simulated_clock.now() - started, harness.device_seconds() - busy
    return [each * 1e3 / least_ms(lengths) for each in seconds]


def ratios(model: str, batch: int, is_ours: bool = True, **arguments: Any) -> list[Any]:
    steps = 10 if batch <= BATCH else 5
    with harness.opened(model, max_num_seqs=batch, max_model_len=MAX_LEN, **arguments) as llm:
        harness.step_ms(llm, [SETTINGS["Qwen"]] * batch, 5)  # This warms the engine up.
        batches = [[each] * batch for each in SETTINGS.values()]
        batches += [[ONE_ON_HOST, *[SETTINGS["Llama"]] * (batch - 1)]] * is_ours
        # A virtual machine slows down for seconds at a time, so the rows take turns, and each gets
        # its best round.
        rounds = [[harness.step_ms(llm, each, steps) for each in batches] for _ in range(_ROUNDS)]
        found: list[Any] = [min(each) / DEVICE_MS for each in zip(*rounds, strict=True)]
        return [
            *found,
            *[""] * (not is_ours),
            *(mixed_serving(llm) if batch == BATCH else ("", "")),
        ]


def column(model: str, name: str) -> list[Any]:
    if name.isdigit():
        return harness.timed({}, ratios, model, int(name))
    if name.startswith("in-tree"):
        variables = {"VLLM_PLUGINS": "", "VLLM_USE_V1": "0"}
        overrides = {"async_mode": name == "in-tree-async"}
        return harness.timed(
            variables, ratios, model, BATCH, False, override_neuron_config=overrides
        )
    variables = {
        "static": {"VLLM_NEURON_FRAMEWORK": STATIC},
        "plain": {"SDK_ON_CPU_COMPILE_FAILS": "exact"},
    }
    return harness.timed(variables[name], ratios, model, BATCH)


def main(*names: str) -> None:
    others = ("in-tree", "in-tree-async") if sdk.IS_V0 else ("1", "128", "static", "plain")
    with harness.wide_llama() as model:
        columns = {name: column(model, name) for name in names or (str(BATCH), *others)}
    rows = list(zip(TARGETS, TARGETS.values(), *columns.values(), strict=True))
    harness.print_table(["Requests", f"Target at batch {BATCH}", *columns], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
