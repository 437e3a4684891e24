"""What the benchmarks share: a process for each engine, and timing on the simulated clock."""

from __future__ import annotations

import multiprocessing
import os
import string
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import tokenizers
import transformers
from prometheus_client import REGISTRY

from tests.sdk_on_cpu import simulated_clock
from tests.support import sdk
from tests.support.models import Models, prompt

T = TypeVar("T")

DEVICE_MS = 6
VOCABULARY = 128_256
# The standard deviation of the test model's logits. The likeliest token then gets about as much
# probability as a chat model gives it, which benchmarks/fallbacks.py compares.
LOGIT_SPREAD = 8.0
ON_STAND_IN = {"VLLM_NEURON_FRAMEWORK": sdk.FRAMEWORK, "VLLM_NEURON_START_CHECK": "0"}
# The stand-in spends most of its time on page faults unless malloc keeps large blocks.
_KEEP_MEMORY = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30))
# Idle threads of the stand-in's arithmetic would spin on the cores that the host needs.
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
# What clients send. The first four make up mixed serving.
SETTINGS: dict[str, dict[str, Any]] = {
    "Greedy": {"temperature": 0.0},
    "Temperature 1": {"temperature": 1.0},
    "Llama": {"temperature": 0.6, "top_p": 0.9},
    "Qwen": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05},
    "Seeded": {"temperature": 0.8, "top_p": 0.95, "seed": 1},
    "Greedy with 5 logprobs": {"temperature": 0.0, "logprobs": 5},
}
_SETTLING_STEPS = 3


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
def simulated(**variables: str) -> Iterator[dict[str, str]]:
    """Makes a simulated clock, and yields the variables that put the stand-in on it."""
    with tempfile.TemporaryDirectory() as folder:
        yield (
            ON_STAND_IN
            | _KEEP_MEMORY
            | _ONE_THREAD
            | simulated_clock.create(Path(folder))
            | variables
        )


def timed(variables: dict[str, str], function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Does what ``apart`` does, with the process on a simulated clock of its own."""
    with simulated(**variables) as chosen:
        return apart(chosen, _on_the_clock, function, *args, **kwargs)


def _on_the_clock(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    with simulated_clock.joined(os.getpid()):
        return function(*args, **kwargs)


def device_seconds() -> float:
    """The simulated device's time in all of its calls so far."""
    return sum(seconds_by_device().values())


def seconds_by_device() -> dict[str, float]:
    """Each simulated device's time so far, by the id of the process that drives it."""
    totals: dict[str, float] = {}
    for line in Path(os.environ[simulated_clock.VARIABLE], "calls").read_text().splitlines():
        process, seconds = line.split()
        totals[process] = totals.get(process, 0) + float(seconds)
    return totals


@contextmanager
def wide_llama(vocabulary: int = VOCABULARY) -> Iterator[str]:
    """Llama 3's vocabulary on a tiny body, whose size the simulated device ignores."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"vocab_size": vocabulary, "max_position_embeddings": 16384}
        model = Models(Path(folder)).get("llama", **sizes)
        model.hf.lm_head.weight.data *= LOGIT_SPREAD / model.logits(prompt(16)).std()
        model.hf.save_pretrained(path := model.path)
        words = {f"w{index}": index for index in range(vocabulary)}
        for index, character in enumerate(string.printable[:95], 200):  # JSON needs these.
            words[character] = words.pop(f"w{index}")
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
        core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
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
    """The mean time of a decode step of the whole batch. A median would hide the slow steps."""
    from vllm import SamplingParams

    engine, ids = llm.llm_engine, [uuid.uuid4().hex for _ in batch]
    # Early arrivals decode while later ones are prefilled, and must outlast them.
    most = _SETTLING_STEPS + steps + len(batch) * context // 256 + 8
    for index, (each, options) in enumerate(zip(ids, batch, strict=True)):
        params = SamplingParams(max_tokens=most, ignore_eos=True, **options)
        params.seed = params.seed and params.seed + index
        engine.add_request(each, {"prompt_token_ids": prompt(context, each)}, params)
    arrivals: dict[int, float] = {}
    while _SETTLING_STEPS + steps not in arrivals:
        for output in engine.step():
            if output.request_id == ids[-1]:
                arrivals[len(output.outputs[0].token_ids)] = simulated_clock.now()
    engine.abort_request(ids)
    return (arrivals[_SETTLING_STEPS + steps] - arrivals[_SETTLING_STEPS]) / steps * 1e3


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
