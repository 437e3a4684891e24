"""CPU mode against transformers' generate: decode speed, and peak memory."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import harness
from tests.support.models import Models, prompt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIABLES = harness.IN_PROCESS | {"VLLM_NEURON_CPU_MODE": "1"}
BATCH, STEPS, LENGTH = 8, 32, 256


def _generate(llm: Any, length: int, count: int, turn: int = 0) -> None:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": prompt(length, (turn, count, row))} for row in range(BATCH)]
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    llm.generate(prompts, params, use_tqdm=False)


def _decode_rate(generate: Callable[[int], Any]) -> float:
    """Tokens a second, less the time of a run that only prefills."""
    times = []
    for count in 1, 1 + STEPS:
        started = time.perf_counter()
        generate(count)
        times.append(time.perf_counter() - started)
    return BATCH * STEPS / (times[1] - times[0])


def rates() -> list[float]:
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, torch_dtype=torch.float32)
    ids = torch.tensor([prompt(16, row) for row in range(BATCH)])

    def theirs(count: int) -> None:
        limits = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        reference.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)

    with harness.opened(MODEL, max_num_seqs=BATCH, max_model_len=LENGTH) as llm:
        turns = [
            (
                _decode_rate(lambda count, turn=turn: _generate(llm, 16, count, turn)),
                _decode_rate(theirs),
            )
            for turn in range(5)
        ]
    return [statistics.median(column) for column in zip(*turns, strict=True)]


def peak_and_need(model: str) -> tuple[int, int]:
    """Peak resident bytes with every slot full, and the bytes of weights and cache."""
    from vllm_neuron.frameworks.memory import footprint
    from vllm_neuron.settings.resolve import spec_of

    with harness.opened(model, max_num_seqs=BATCH, max_model_len=LENGTH) as llm:
        _generate(llm, LENGTH - 8, 8)
        spec = spec_of(llm.llm_engine.vllm_config)
    return harness.peak_bytes(), footprint.Footprint.of(spec).total


def main() -> None:
    ours, theirs = harness.apart(VARIABLES, rates)
    harness.print_table(
        ["Decode tokens/s", "transformers", "Ratio"], [[ours, theirs, ours / theirs]]
    )
    with tempfile.TemporaryDirectory() as folder:
        idle, _ = harness.apart(VARIABLES, peak_and_need, Models(Path(folder)).get("llama").path)
    peak, needed = harness.apart(VARIABLES, peak_and_need, MODEL)
    row = [(peak - idle) / 2**20, needed / 2**20, (peak - idle) / needed]
    harness.print_table(["Peak MiB over an idle engine", "Weights and cache", "Ratio"], [row])


if __name__ == "__main__":
    main()
