"""Host time by batch and by context, time to the first token, and memory over many requests."""

from __future__ import annotations

import statistics
import time
from typing import Any

import psutil

from benchmarks import harness
from tests.support.models import prompt

# A device that takes no time leaves the host's time alone.
INSTANT = harness.PACED | harness.IN_PROCESS | {"SDK_ON_CPU_STEP_MS": "0"}
CONTEXTS = 16, 1024, 3584


def host_ms(model: str, batch: int, contexts: tuple[int, ...]) -> list[list[Any]]:
    length = 512 if len(contexts) == 1 else 3840
    # One step takes every prompt, so that all rows decode together.
    arguments = {"max_num_batched_tokens": batch * length, "enable_prefix_caching": False}
    with harness.opened(model, max_num_seqs=batch, max_model_len=length, **arguments) as llm:
        return [
            [
                batch,
                context,
                *(
                    harness.step_ms(llm, [each] * batch, 20, context)
                    for each in (harness.GREEDY, harness.PENALISED)
                ),
            ]
            for context in contexts
        ]


def first_token_ms(model: str) -> list[list[Any]]:
    from vllm import SamplingParams

    def timed(llm: Any, tokens: list[int]) -> float:
        started = time.perf_counter()
        llm.generate(
            {"prompt_token_ids": tokens},
            SamplingParams(max_tokens=1, temperature=0),
            use_tqdm=False,
        )
        return (time.perf_counter() - started) * 1e3

    with harness.opened(model, max_model_len=3840, enable_prefix_caching=True) as llm:
        pairs = [
            [timed(llm, prompt(3072, turn) + prompt(32, repeat)) for repeat in range(2)]
            for turn in range(9)
        ]
    return [[statistics.median(column) for column in zip(*pairs, strict=True)]]


def resident_mib(model: str) -> list[list[Any]]:
    from vllm import SamplingParams

    kinds = (
        harness.GREEDY,
        harness.PENALISED,
        {"temperature": 1.0, "seed": 1},
        {"logprobs": 2, "top_k": 5},
    )
    params = [SamplingParams(max_tokens=3, **kinds[index % 4]) for index in range(500)]
    rows = []
    with harness.opened(model, max_num_seqs=32) as llm:
        for done in range(500, 10_001, 500):
            prompts = [{"prompt_token_ids": prompt(40, done + index)} for index in range(500)]
            llm.generate(prompts, params, use_tqdm=False)
            if done % 2000 == 0:
                rows.append([done, psutil.Process().memory_info().rss / 2**20])
    return rows


def main() -> None:
    with harness.wide_llama() as model:
        rows = [
            row
            for batch, contexts in ((8, CONTEXTS), (32, (16,)), (128, (16,)))
            for row in harness.apart(INSTANT, host_ms, model, batch, contexts)
        ]
        harness.print_table(["Batch", "Context", "Host ms, greedy", "Host ms, penalised"], rows)
        rows = harness.apart(harness.PACED, first_token_ms, model)
        harness.print_table(["First token, ms: 3,104 new tokens", "3,072 of them cached"], rows)
        harness.print_table(
            ["Requests", "Resident MiB"], harness.apart(INSTANT, resident_mib, model)
        )


if __name__ == "__main__":
    main()
