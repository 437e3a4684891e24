"""The share of the positions in a classifier's compiled graphs that hold real tokens.

Texts of log-normal length go through ``LLM.classify`` on the stand-in, with every size at its
default. The positions come from the engine's own metrics, so nothing is timed.
"""

from __future__ import annotations

import math
import random
import tempfile
from typing import Any

from prometheus_client import REGISTRY

from benchmarks import harness
from tests.support.classifiers import classifier
from tests.support.models import prompt
from vllm_neuron.frameworks.registry import STATIC

MEDIAN, LONGEST, TEXTS = 80, 512, 512
SIGMAS = 0.5, 0.8, 1.0
AT_ONCE = TEXTS, 32, 8, 1


def lengths(count: int, sigma: float) -> list[int]:
    chance = random.Random(0)
    drawn = (chance.lognormvariate(math.log(MEDIAN), sigma) for _ in range(count))
    return [min(max(round(each), 1), LONGEST) for each in drawn]


def _positions() -> tuple[float, float]:
    samples = [each for family in REGISTRY.collect() for each in family.samples]
    counts = [each for each in samples if each.name == "neuron:positions_total"]
    real = sum(each.value for each in counts if each.labels["kind"] == "real")
    return real, sum(each.value for each in counts)


def _share(llm: Any, sigma: float, at_once: int) -> str:
    prompts = [
        {"prompt_token_ids": prompt(length, seed)}
        for seed, length in enumerate(lengths(TEXTS, sigma))
    ]
    real_before, all_before = _positions()
    for first in range(0, TEXTS, at_once):
        llm.classify(prompts[first : first + at_once], use_tqdm=False)
    real, computed = _positions()
    return f"{(real - real_before) / (computed - all_before):.0%}"


def measure(model: str) -> list[list[Any]]:
    with harness.opened(model, max_model_len=None, disable_log_stats=False) as llm:
        return [[count, *(_share(llm, sigma, count) for sigma in SIGMAS)] for count in AT_ONCE]


def main() -> None:
    variables = harness.IN_PROCESS | {"VLLM_NEURON_FRAMEWORK": STATIC}
    with tempfile.TemporaryDirectory() as folder:
        model = classifier(folder, "bert", max_position_embeddings=LONGEST, num_hidden_layers=1)
        rows = harness.apart(variables, measure, model.path)
    harness.print_table(["Texts sent at once", *(f"Sigma {each}" for each in SIGMAS)], rows)


if __name__ == "__main__":
    main()
