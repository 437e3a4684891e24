"""What the benchmarks share: a process for each engine, and timing on the paced stand-in."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import tokenizers
import transformers
from prometheus_client import REGISTRY

from tests.support import sdk
from tests.support.models import Models, prompt

T = TypeVar("T")

DEVICE_MS = 6
VOCABULARY = 128_256
PACED = {
    "SDK_ON_CPU_STEP_MS": str(DEVICE_MS),
    "VLLM_NEURON_FRAMEWORK": sdk.FRAMEWORK,
    "VLLM_NEURON_START_CHECK": "0",  # The paced device replays outputs, which the check would see.
}
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
PENALISED = {"temperature": 1.0, "repetition_penalty": 1.1, "top_k": 50, "top_p": 0.9}
GREEDY = {"temperature": 0.0}
_SETTLING_STEPS = 10
_WINDOWS = 5


def apart(variables: dict[str, str], function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call ``function`` in a new process: vLLM reads its variables once."""
    sdk.activate()
    if sdk.IN_CHILD and "VLLM_NEURON_FRAMEWORK" in variables:
        variables = variables | {"VLLM_NEURON_PYTHON": sdk.child_python()}
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, VLLM_LOGGING_LEVEL="ERROR", VLLM_CACHE_ROOT=cache, **variables),
        ProcessPoolExecutor(1, context) as pool,
    ):
        return pool.submit(function, *args, **kwargs).result()


@contextmanager
def wide_llama() -> Iterator[str]:
    """Llama 3's vocabulary on a tiny body, whose size the paced device ignores."""
    with tempfile.TemporaryDirectory() as folder:
        path = (
            Models(Path(folder))
            .get("llama", vocab_size=VOCABULARY, max_position_embeddings=4096)
            .path
        )
        words = {f"w{index}": index for index in range(VOCABULARY)}
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w1")
        tokenizer.save_pretrained(path)
        yield path


@contextmanager
def opened(model: str, **arguments: Any) -> Iterator[Any]:
    from vllm import LLM

    llm = LLM(model, **{"dtype": "float32", "max_model_len": 512} | arguments)
    try:
        yield llm
    finally:
        if core := getattr(llm.llm_engine, "engine_core", None):
            core.shutdown()


def step_ms(llm: Any, batch: Sequence[dict[str, Any]], steps: int = 40, context: int = 16) -> float:
    """A decode step of the whole batch: the median of five windows of ``steps`` steps each."""
    from vllm import SamplingParams

    engine, ids = llm.llm_engine, [uuid.uuid4().hex for _ in batch]
    marks = [_SETTLING_STEPS + window * steps for window in range(_WINDOWS + 1)]
    for each, options in zip(ids, batch, strict=True):
        # Early arrivals decode while later ones are prefilled, and must outlast them.
        params = SamplingParams(max_tokens=marks[-1] + len(batch) + 8, ignore_eos=True, **options)
        engine.add_request(each, {"prompt_token_ids": prompt(context, each)}, params)
    arrivals: dict[int, float] = {}
    while engine.has_unfinished_requests():
        for output in engine.step():
            if output.request_id == ids[-1]:
                arrivals[len(output.outputs[0].token_ids)] = time.perf_counter()
    times = [arrivals[mark] for mark in marks]
    return statistics.median(b - a for a, b in pairwise(times)) / steps * 1e3


def metric(name: str) -> float:
    samples = (each for family in REGISTRY.collect() for each in family.samples)
    return sum(each.value for each in samples if each.name == name)


def peak_bytes() -> int:
    """Of this process's resident memory. getrusage would count its parent's too."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) << 10


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    for row in header, ["---"] * len(header), *rows:
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print("|", " | ".join(cells), "|")
    print(flush=True)
