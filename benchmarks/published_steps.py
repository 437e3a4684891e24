"""Holds the cost model, at the measured rates, against times that others published for hardware.

It needs transformers 5: VLLM=0.35.0.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import transformers

from benchmarks import harness
from tests.support.published import CHECKPOINTS, text_config
from vllm_neuron.device.spec import Paging, Spec
from vllm_neuron.frameworks.cost.model import CostModel
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.frameworks.static.graph.attention.choice import DENSE_ATTENTION
from vllm_neuron.model.checkpoint import Checkpoint

CONFIGS = {
    "Llama-2-7B": text_config("llama", 4096, 11008, 32, 32, 32),
    "Llama-2-13B": text_config("llama", 5120, 13824, 40, 40, 40),
    "Llama-2-70B": text_config("llama", 8192, 28672, 80, 64, 8),
    "Llama-3-8B": CHECKPOINTS["meta-llama/Llama-3.1-8B"],
    "Llama-3-70B": CHECKPOINTS["meta-llama/Llama-3.1-70B-Instruct"],
    "Llama-4-Scout": CHECKPOINTS["meta-llama/Llama-4-Scout-17B-16E"]["text_config"],
    "Mistral-7B": text_config("mistral", 4096, 14336, 32, 32, 8, sliding_window=None),
    "Qwen3-0.6B": text_config("qwen3", 1024, 3072, 28, 16, 8, tie_word_embeddings=True),
    "Qwen3-30B-A3B": CHECKPOINTS["Qwen/Qwen3-30B-A3B"],
    "Qwen3.5-0.8B": text_config("qwen3_5_text", 1024, 3584, 24, 8, 2, linear_num_value_heads=16),
}


class Published(NamedTuple):
    model: str
    cores: int
    batch: int
    length: int  # What the graphs were built for.
    step_ms: float
    prompt: int = 0
    first_token_ms: float = 0  # For a whole batch of such prompts.
    quantization: str | None = None


# foxl-ai/kiln, bench/results/ at a04d1fa. Its graphs are traced from PyTorch, as ours are.
FITTED = [
    Published("Qwen3-0.6B", 1, 8, 128, 10.1),
    Published("Qwen3-0.6B", 1, 6, 128, 9.0),
    Published("Qwen3-0.6B", 1, 6, 512, 14.6),
    Published("Qwen3-0.6B", 1, 6, 2048, 22.3),
]
KILN = [
    Published("Qwen3-0.6B", 2, 8, 128, 9.8),
    Published("Qwen3-0.6B", 2, 32, 128, 14.8),  # The context of these two is our guess.
    Published("Qwen3-0.6B", 2, 64, 128, 23.6),
    Published("Qwen3.5-0.8B", 1, 8, 128, 17.3),
    Published("Qwen3.5-0.8B", 2, 8, 128, 9.6),
]
KILN_EXPERTS = [Published("Qwen3-30B-A3B", 8, 8, 128, 67.3)]
# aws-neuron/aws-neuron-sdk, about-neuron/benchmarks/, with transformers-neuronx on SDK 2.18. We
# knew the first eight when we chose the model's formula, and looked up the others afterwards.
AWS_KNOWN = [
    Published("Llama-3-8B", 24, 1, 4096, 6.42, quantization="s8"),
    Published("Llama-3-8B", 24, 8, 4096, 10.45, quantization="s8"),
    Published("Llama-3-8B", 32, 1, 4096, 5.86, quantization="s8"),
    Published("Mistral-7B", 24, 1, 4096, 6.86),
    Published("Llama-2-7B", 24, 8, 4096, 12.11),
    Published("Llama-3-70B", 24, 1, 1152, 32.47),
    Published("Llama-3-70B", 32, 1, 1152, 24.48),
    Published("Llama-3-70B", 32, 4, 1152, 28.38),
]
AWS_LATER = [
    Published("Llama-3-8B", 24, 8, 8192, 15.31, 4096, 1993, "s8"),
    Published("Llama-3-8B", 32, 8, 8192, 10.04, 4096, 1266, "s8"),
    Published("Llama-3-8B", 32, 8, 4096, 7.65, 128, 49, "s8"),
    Published("Llama-3-70B", 24, 1, 4096, 34.67, 2048, 745),
    Published("Llama-3-70B", 24, 1, 256, 32.2, 128, 78),
    Published("Llama-3-70B", 32, 4, 4096, 32.33, 2048, 1661),
    Published("Llama-2-7B", 24, 8, 8192, 16.39, 128, 80),
    Published("Llama-2-7B", 32, 8, 8192, 10.10, 128, 66),
    Published("Llama-2-13B", 24, 8, 4096, 14.90, 128, 109),
    Published("Llama-2-13B", 24, 8, 8192, 20.99, 4096, 7084),
    Published("Llama-2-13B", 24, 4, 16384, 21.71, 8192, 5141),
    Published("Llama-2-13B", 32, 8, 8192, 19.86, 4096, 6669),
    Published("Llama-2-13B", 32, 4, 16384, 21.09, 8192, 4628),
    Published("Llama-2-70B", 24, 1, 2048, 33.73, 1024, 277),
    Published("Llama-2-70B", 32, 4, 512, 26.91, 256, 270),
    Published("Llama-2-70B", 32, 4, 4096, 31.79, 2048, 2722),
    Published("Mistral-7B", 24, 8, 4096, 11.64, 128, 78),
    Published("Mistral-7B", 24, 8, 8192, 16.55, 4096, 4740),
    Published("Mistral-7B", 24, 8, 16384, 18.01, 8192, 11085),
    Published("Mistral-7B", 32, 8, 16384, 15.44, 8192, 8615),
]
# huggingface/optimum-neuron, benchmark/vllm/. Its models derive from NxDI's, and have one bucket.
OPTIMUM = [Published("Llama-3-8B", 8, 32, 4096, 24.5)]
OPTIMUM_EXPERTS = [
    Published("Qwen3-30B-A3B", 32, 8, 4096, 23.9),
    Published("Llama-4-Scout", 32, 8, 4096, 28.4),
]
SETS = {
    "Kiln, fitted": (STATIC, FITTED),
    "Kiln, other dense steps": (STATIC, KILN),
    "AWS, known beforehand": (TNX, AWS_KNOWN),
    "AWS, looked up afterwards": (TNX, AWS_LATER),
    "optimum-neuron, dense": (NXDI, OPTIMUM),
    "Kiln, experts": (STATIC, KILN_EXPERTS),
    "optimum-neuron, experts": (NXDI, OPTIMUM_EXPERTS),
}


def cost_model(framework: str, step: Published) -> CostModel:
    model = Checkpoint(step.model, CONFIGS[step.model])
    sizes = framework, model, "bfloat16", step.length, step.batch, step.cores
    if framework != STATIC:
        return CostModel(Spec(*sizes, quantization=step.quantization))
    return CostModel(Spec(*sizes, paging=Paging(32, 1, 512)).after(DENSE_ATTENTION))


def estimates(framework: str, steps: list[Published]) -> Iterator[tuple[Published, float, float]]:
    for step in steps:
        cost = cost_model(framework, step)
        prefills = step.batch * cost.prefill_ms(0, step.prompt) if step.prompt else 0
        yield step, cost.decode_ms([step.length] * step.batch), prefills


def main() -> None:
    transformers.logging.set_verbosity_error()
    rows: list[list[Any]] = []
    ratios: dict[str, list[float]] = {}
    for name, (framework, steps) in SETS.items():
        for step, step_ms, first_token_ms in estimates(framework, steps):
            rows.append([name, *step[:5], step_ms, step_ms / step.step_ms])
            ratios.setdefault(name, []).append(step_ms / step.step_ms)
            if step.prompt:
                ratios.setdefault("AWS, prefills", []).append(first_token_ms / step.first_token_ms)
    header = "Source", "Model", "Cores", "Batch", "Length", "Published ms", "Estimate", "Ratio"
    harness.print_table(header, rows)
    harness.print_table(
        ("Source", "Times", "Within 1.5", "Least", "Median", "Most"),
        [
            [name, len(of), sum(1 / 1.5 <= each <= 1.5 for each in of)]
            + [summary(of) for summary in (min, statistics.median, max)]
            for name, of in ratios.items()
        ],
    )


if __name__ == "__main__":
    main()
