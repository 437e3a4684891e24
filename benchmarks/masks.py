"""The time of a step in which some rows have masks, over the time of the model's call.

It runs on the simulated clock, where the call that applies the masks costs the barrier of one chip.
The arguments choose the columns, `static` and `nxdi`. With `designs` it instead compares three ways
to apply masks on the cost model, which needs transformers 5: VLLM=0.35.0.
"""

from __future__ import annotations

import sys
from typing import Any

from benchmarks import harness
from benchmarks.device_cost import sized
from benchmarks.harness import DEVICE_MS, SETTINGS
from vllm_neuron.engine.draft_times import UNQUEUED
from vllm_neuron.frameworks.cost.model import CostModel
from vllm_neuron.frameworks.cost.rates import MEASURED, Work
from vllm_neuron.frameworks.registry import NXDI, STATIC

BATCH, _ROUNDS, _STEPS = 32, 3, 8
_CALL = {"id": {"type": "integer"}, "tool": {"enum": ["read", "write"]}, "text": {"type": "string"}}
SCHEMA = {"type": "object", "properties": _CALL, "required": list(_CALL)}
_LAYOUTS = [("meta-llama/Llama-3.1-8B", each) for each in (2, 8, 24)]
_LAYOUTS += [("Qwen/Qwen3.5-27B", each) for each in (8, 24)]
# Assumptions for the other designs. The host copies and samples a row, and then plans the next
# step. Or the device samples without the mask, and the step is repeated if a mask forbids a token.
_HOST_ROW_MS, _PLANNING_MS, _WRONG_GUESSES = 1.0, 2.0, 0.1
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


def designs(name: str, cores: int) -> list[Any]:
    """Returns a step's time over a plain one's, for each design with 1 masked row and with all."""
    (decode,) = CostModel(sized(name, 8192, BATCH, tp=cores)).decode([2000] * BATCH)
    plain = MEASURED.ms(decode)
    further_call = plain + MEASURED.ms(Work(collectives=4, cores=cores))
    row = [name.partition("/")[2], cores, plain, further_call / plain]
    row += [
        (UNQUEUED.ms(decode) + _PLANNING_MS + rows * _HOST_ROW_MS) / plain for rows in (1, BATCH)
    ]
    return row + [2 - (1 - _WRONG_GUESSES) ** rows for rows in (1, BATCH)]


def main(*names: str) -> None:
    if names == ("designs",):
        header = ["Model", "Cores", "Decode ms", "A further call", "The host, 1 row", "32 rows"]
        rows = [designs(*each) for each in _LAYOUTS]
        harness.print_table([*header, "A guess, 1 row", "32 rows"], rows)
        return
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
