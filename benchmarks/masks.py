"""The time of a step in which some rows have masks, over the time of the model's call.

It runs on the simulated clock, where the call that applies the masks costs its barrier. The
arguments choose the columns, `static` and `nxdi`. `cores` prints what that barrier costs on more
cores, by the cost model, and needs transformers 5: VLLM=0.35.0.
"""

from __future__ import annotations

import sys
from typing import Any

from benchmarks import harness
from benchmarks.harness import DEVICE_MS, SETTINGS
from vllm_neuron.frameworks.registry import NXDI, STATIC

BATCH, _ROUNDS, _STEPS = 32, 3, 8
_CALL = {"id": {"type": "integer"}, "tool": {"enum": ["read", "write"]}, "text": {"type": "string"}}
SCHEMA = {"type": "object", "properties": _CALL, "required": list(_CALL)}
_FRAMEWORKS = {"static": STATIC, "nxdi": NXDI}


def batches() -> dict[str, list[dict[str, Any]]]:
    from vllm.sampling_params import StructuredOutputsParams

    def with_schema(count: int, name: str) -> list[dict[str, Any]]:
        own = [{"structured_outputs": StructuredOutputsParams(json=SCHEMA)} for _ in range(count)]
        return [SETTINGS[name] | each for each in own + [{}] * (BATCH - count)]

    lists = {"allowed_token_ids": list(range(2, 999)), "bad_words": ["w5 w6"], "min_tokens": 15}
    return {
        "No masks": [SETTINGS["Llama"]] * BATCH,
        "A schema in 1 row, greedy": with_schema(1, "Greedy"),
        "A schema in 1 row, sampled": with_schema(1, "Llama"),
        "A schema in 32 rows, greedy": with_schema(BATCH, "Greedy"),
        "A schema in 32 rows, sampled": with_schema(BATCH, "Llama"),
        "Lists of tokens in 1 row": [SETTINGS["Llama"] | lists, *[SETTINGS["Llama"]] * (BATCH - 1)],
        "5 logprobs in 32 rows": [SETTINGS["Greedy with 5 logprobs"]] * BATCH,
    }


def ratios(model: str) -> dict[str, float]:
    with harness.opened(model, max_num_seqs=BATCH, max_model_len=128) as llm:
        rounds = [
            {name: harness.step_ms(llm, each, _STEPS) for name, each in batches().items()}
            for _ in range(_ROUNDS)
        ]
    return {name: min(each[name] for each in rounds) / DEVICE_MS for name in rounds[0]}


def main(*names: str) -> None:
    with harness.wide_llama() as model:
        columns = {
            name: harness.timed({"VLLM_NEURON_FRAMEWORK": _FRAMEWORKS[name]}, ratios, model)
            for name in names or _FRAMEWORKS
        }
    loads = next(iter(columns.values()))
    rows = [[name, *(each[name] for each in columns.values())] for name in loads]
    harness.print_table(["Requests", *columns], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
