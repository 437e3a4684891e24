"""The time of a step in which some rows have masks, over the time of the model's call.

It runs on the simulated clock, where the call that applies the masks costs the barrier of one chip.
The arguments choose the columns. `static` and `nxdi` run the graphs. With `-warm` after the name,
each graph repeats its first outputs. Those suit no schema, so the grammar then allows any text.
With `designs` it compares three ways to apply masks on the cost model, which needs VLLM=0.35.0.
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

BATCH, _ROUNDS = 32, 3
_CALL = {"id": {"type": "integer"}, "tool": {"enum": ["read", "write"]}, "text": {"type": "string"}}
SCHEMA = {"type": "object", "properties": _CALL, "required": list(_CALL)}
_LAYOUTS = [("meta-llama/Llama-3.1-8B", each) for each in (2, 8, 24)]
_LAYOUTS += [("Qwen/Qwen3.5-27B", each) for each in (8, 24)]
# Assumptions for the other designs. The host copies and samples a row, and then plans the next
# step. Or the device samples without the mask, and the step is repeated if a mask forbids a token.
_HOST_ROW_MS, _PLANNING_MS, _WRONG_GUESSES = 1.0, 2.0, 0.1
_FRAMEWORKS = {"static": STATIC, "nxdi": NXDI}


def batches(is_warm: bool) -> dict[str, list[dict[str, Any]]]:
    from vllm.sampling_params import StructuredOutputsParams

    def with_schema(count: int, name: str) -> list[dict[str, Any]]:
        grammar: dict[str, Any] = {"regex": r"[\s\S]*"} if is_warm else {"json": SCHEMA}
        own = [{"structured_outputs": StructuredOutputsParams(**grammar)} for _ in range(count)]
        return [SETTINGS[name] | each for each in own + [{}] * (BATCH - count)]

    lists = {"allowed_token_ids": list(range(2, 999)), "bad_words": ["w5 w6"], "min_tokens": 15}
    masked = {
        "No masks": [SETTINGS["Llama"]] * BATCH,
        "A schema in 1 row, greedy": with_schema(1, "Greedy"),
        "A schema in 1 row, sampled": with_schema(1, "Llama"),
        "A schema in 32 rows, greedy": with_schema(BATCH, "Greedy"),
        "A schema in 32 rows, sampled": with_schema(BATCH, "Llama"),
        "Lists of tokens in 1 row": [SETTINGS["Llama"] | lists, *[SETTINGS["Llama"]] * (BATCH - 1)],
    }
    # In a long run the client falls behind with logprobs, and no longer sees each step end.
    logprobs = {"5 logprobs in 32 rows": [SETTINGS["Greedy with 5 logprobs"]] * BATCH}
    return masked if is_warm else masked | logprobs


def ratios(model: str, is_warm: bool) -> dict[str, float]:
    steps = 60 if is_warm else 8
    with harness.opened(model, max_num_seqs=BATCH, max_model_len=128) as llm:
        rounds = [
            {name: harness.step_ms(llm, each, steps) for name, each in batches(is_warm).items()}
            for _ in range(_ROUNDS)
        ]
    return {name: min(each[name] for each in rounds) / DEVICE_MS for name in rounds[0]}


def column(model: str, name: str) -> dict[str, float]:
    framework, _, warm = name.partition("-")
    variables = {"VLLM_NEURON_FRAMEWORK": _FRAMEWORKS[framework], "SDK_ON_CPU_REPEATS": warm}
    return harness.timed(variables, ratios, model, bool(warm))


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
        names = names or tuple(each + mode for each in _FRAMEWORKS for mode in ("", "-warm"))
        columns = {name: column(model, name) for name in names}
    loads = max(columns.values(), key=len)
    rows = [[name, *(each.get(name, "") for each in columns.values())] for name in loads]
    harness.print_table(["Requests", *columns], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
