"""What an MTP head gains if 80% of its drafts are accepted. It needs transformers 5: VLLM=0.35.0.

The first table is the cost model's. For the second, a real engine serves a tiny model on the
simulated clock, whose calls take as long as the cost model says for the first table's first model.
In its last row a call with drafts takes 2.8 decodes, as foxl-ai/kiln measured on Trn1 for 8 rows,
and the engine is not told.
"""

from __future__ import annotations

import json
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from benchmarks import harness
from benchmarks.device_cost import sized
from tests.sdk_on_cpu import simulated_clock
from tests.support import heads
from tests.support.models import Models, prompt
from vllm_neuron.core.draft_policy import DraftPolicy, StepTimes, tokens_per_step
from vllm_neuron.device.spec import Speculation
from vllm_neuron.engine.draft_times import UNQUEUED, step_times
from vllm_neuron.frameworks.cost.model import CostModel
from vllm_neuron.frameworks.registry import STATIC

ACCEPTANCE, DRAFTS, LENGTH, BATCHES = 0.8, 3, 2000, (1, 8, 32)
LAYOUTS = (
    ("Qwen/Qwen3.5-27B", 8),
    ("Qwen/Qwen3.5-27B", 24),
    ("Qwen/Qwen3.5-35B-A3B", 8),
    ("Qwen/Qwen3-Next-80B-A3B-Thinking", 24),
)


def cost_models(name: str, cores: int) -> tuple[CostModel, CostModel]:
    """Returns that of the model without its head, and that with it."""
    plain, with_head = (
        CostModel(sized(name, 8192, BATCHES[-1], tp=cores, speculation=each))
        for each in (None, Speculation("mtp", DRAFTS))
    )
    return plain, with_head


def counted_gain(plain: CostModel, with_head: CostModel, rows: int) -> str:
    times, alone = step_times(with_head, rows, LENGTH), plain.decode_ms([LENGTH] * rows)
    gain = alone * tokens_per_step(ACCEPTANCE, DRAFTS) / times.with_drafts
    if DraftPolicy([times], DRAFTS, is_timed=False).pays([LENGTH] * rows):
        return f"{gain:.2f}"
    return f"{alone / times.plain:.2f}, without drafts ({gain:.2f} with)"


def tokens_a_second(model: str, rows: int, times: StepTimes | None, answers: Any) -> Any:
    """With ``times`` the head runs, and then gets each of the known ``answers`` right or wrong."""
    from vllm import SamplingParams

    time.perf_counter = simulated_clock.now  # The engine times its steps with this.
    config = times and {"method": "mtp", "num_speculative_tokens": DRAFTS}
    sizes = {"max_num_seqs": rows, "max_model_len": 512, "speculative_config": config}
    prompts = [prompt(8, each) for each in range(rows)]
    count = 400 if rows == 1 else 120
    with harness.opened(model, **sizes) as llm:
        if times:
            (worker,) = llm.collective_rpc(lambda worker: worker)
            drafter, chance = worker.model_runner.stepper.drafter, random.Random(0)
            drafter.policy, ask = DraftPolicy([times], DRAFTS), drafter._ask

            def right_by_chance(sequence: Any) -> list[int]:
                done = len(sequence.tokens) - sequence.prompt_len
                answer = answers[prompts.index(sequence.tokens[: sequence.prompt_len])]
                return [each ^ (chance.random() >= ACCEPTANCE) for each in answer[done:][:DRAFTS]]

            drafter._ask = lambda asked: {each: right_by_chance(each) for each in ask(asked)}
        engine, tokens, marks = llm.llm_engine, {}, []
        for index, each in enumerate(prompts):
            params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
            engine.add_request(str(index), {"prompt_token_ids": each}, params)
        while engine.has_unfinished_requests():
            outputs = engine.step()
            tokens |= {int(each.request_id): list(each.outputs[0].token_ids) for each in outputs}
            lengths = list(map(len, tokens.values()))
            if len(outputs) == rows and min(lengths) > 4 and max(lengths) < count:
                marks.append((sum(lengths), simulated_clock.now()))
    return (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1]), tokens


def simulated(model: str, plain: CostModel, with_head: CostModel, rows: int) -> Iterator[Any]:
    lengths, times = [LENGTH] * rows, step_times(with_head, rows, LENGTH)

    def run(kinds: dict[str, float], *arguments: Any) -> Any:
        variables = {"VLLM_NEURON_FRAMEWORK": STATIC, "SDK_ON_CPU_KIND_MS": json.dumps(kinds)}
        variables |= harness.IN_PROCESS
        return harness.timed(variables, tokens_a_second, model, rows, *arguments)

    before, answers = run({"decode": plain.decode_ms(lengths)}, None, None)
    kinds = {
        "decode": with_head.decode_ms(lengths),
        "verify": sum(map(UNQUEUED.ms, with_head.verify(lengths))),
        "draft": sum(map(UNQUEUED.ms, with_head.draft(lengths))),
    }
    for each in [kinds, kinds | {"verify": 2.8 * kinds["decode"]}][: 1 + (rows > 1)]:
        after, same = run(each, times, answers)
        assert same == answers
        yield [rows, *each.values(), before, after, after / before]


def main() -> None:
    transformers.logging.set_verbosity_error()
    models = {layout: cost_models(*layout) for layout in LAYOUTS}
    rows = [
        [name.partition("/")[2], cores, *(counted_gain(*pair, rows) for rows in BATCHES)]
        for (name, cores), pair in models.items()
    ]
    harness.print_table(["Model", "Cores", *(f"{each} rows" for each in BATCHES)], rows)
    with tempfile.TemporaryDirectory() as folder:
        tiny = heads.mtp(Models(Path(folder)), "qwen3_5_text").path
        pair = models[LAYOUTS[0]]
        rows = [row for count in (1, BATCHES[-1]) for row in simulated(tiny, *pair, count)]
    header = ["Rows", "Decode ms", "Verify ms", "Draft ms", "Tokens/s", "With the head", "Gain"]
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
