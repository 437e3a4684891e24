"""Runs in Lighteval's environment: times the evaluation alone, and counts the device's calls."""

import json
import sys
import time

from prometheus_client import REGISTRY

from vllm_neuron.integrations.lighteval import launcher
from vllm_neuron.patches.wrapping import around


def main(words: list[str]) -> None:
    launcher.patch()
    import vllm
    from lighteval.pipeline import Pipeline

    found = {"seconds": 0.0, "tokens": 0}

    @around(vllm.LLM, "__init__")
    def _with_metrics(original, *args, **kwargs):
        original(*args, **kwargs, disable_log_stats=False)

    @around(vllm.LLM, "generate")
    def _count(original, llm, prompts, *args, **kwargs):
        found["tokens"] += sum(len(each["prompt_token_ids"]) - 1 for each in prompts)
        return original(llm, prompts, *args, **kwargs)

    @around(Pipeline, "_run_model")
    def _time(original, pipeline):
        started = time.perf_counter()
        pipeline.model.cleanup = lambda: None
        outputs = original(pipeline)
        found["seconds"] = time.perf_counter() - started
        return outputs

    from lighteval.__main__ import app

    app(words, standalone_mode=False)
    samples = (each for family in REGISTRY.collect() for each in family.samples)
    found["calls"] = sum(each.value for each in samples if each.name == "neuron:graph_calls_total")
    print("\nFOUND", json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1:])
