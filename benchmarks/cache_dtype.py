"""What an 8-bit cache does to a real model's perplexity, on static graphs in CPU mode.

The text is the Python language reference that comes with the interpreter.
"""

from __future__ import annotations

import math
import statistics
from pydoc_data.topics import topics

from benchmarks import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES, LENGTH = 8, 1024


def logprobs(cache_dtype: str) -> list[float]:
    from vllm import SamplingParams

    settings = {"max_model_len": LENGTH + 1, "max_num_seqs": 1, "kv_cache_dtype": cache_dtype}
    with harness.opened(MODEL, **settings) as llm:
        texts = (llm.get_tokenizer().encode(text[: 8 * LENGTH]) for text in topics.values())
        passages = [each[:LENGTH] for each in texts if len(each) >= LENGTH][:PASSAGES]
        prompts = [{"prompt_token_ids": each} for each in passages]
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        return [
            reported[token].logprob
            for output in llm.generate(prompts, params, use_tqdm=False)
            for token, reported in zip(output.prompt_token_ids, output.prompt_logprobs, strict=True)
            if reported
        ]


def main() -> None:
    variables = harness.IN_PROCESS | {"VLLM_NEURON_CPU_MODE": "1"}
    found = {name: harness.apart(variables, logprobs, name) for name in ("auto", "fp8", "fp8_e5m2")}
    wide, rows = statistics.fmean(found["auto"]), []
    for name, values in found.items():
        mean = statistics.fmean(values)
        moved = statistics.fmean(abs(a - b) for a, b in zip(values, found["auto"], strict=True))
        rows.append([name, math.exp(-mean), 100 * math.expm1(wide - mean), moved])
    header = "--kv-cache-dtype", "Perplexity", "Higher by, %", "Mean change of a logprob"
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
