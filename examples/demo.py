"""Prints a model's answers to a few prompts."""

import sys

from vllm import LLM, SamplingParams

PROMPTS = [
    "The capital of France is",
    "Water boils at a temperature of",
    "def fibonacci(n):",
]


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    llm = LLM(model, max_model_len=256, max_num_seqs=4)
    for output in llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=16)):
        print(f"{output.prompt!r} -> {output.outputs[0].text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
