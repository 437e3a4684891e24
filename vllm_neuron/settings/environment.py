"""The environment variables with which users configure this package.

Those of the Neuron runtime and compiler, and those of vLLM, are read where they matter: mostly in
``machine/`` and ``builds/``.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from vllm_neuron.errors import UnsupportedError

T = TypeVar("T")

VARIABLES: list[Variable[Any]] = []


@dataclass(frozen=True)
class Variable(Generic[T]):
    name: str
    parse: Callable[[str], T]
    takes: str
    meaning: str

    def __post_init__(self) -> None:
        VARIABLES.append(self)

    def get(self) -> T | None:
        text = os.environ.get(self.name, "").strip()
        try:
            return self.parse(text) if text else None
        except ValueError as error:
            raise UnsupportedError(f"{self.name} is {text!r}. It takes {self.takes}.") from error


def _switch(text: str) -> bool:
    return text.lower() == "true" if text.lower() in ("true", "false") else bool(int(text))


def _positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _lengths(text: str) -> list[int]:
    return sorted({_positive(item) for item in text.split(",") if item.strip()})


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def _one_of(*choices: str) -> Callable[[str], str]:
    return lambda text: choices[choices.index(text)]


_SWITCH = _switch, "`0` or `1`"
_LENGTHS = _lengths, "lengths with commas between them"
FRAMEWORK = Variable(
    "VLLM_NEURON_FRAMEWORK",
    str,
    "`neuronx-distributed-inference`, `transformers-neuronx` or `torch-neuronx`",
    "The framework. Unset: one is [chosen for the model](#the-choice-of-framework).",
)
CPU_MODE = Variable(
    "VLLM_NEURON_CPU_MODE",
    *_SWITCH,
    "Run the `torch-neuronx` framework's static graphs on the CPU. Needs no Neuron package.",
)
PYTHON = Variable(
    "VLLM_NEURON_PYTHON",
    str,
    "the path of an interpreter",
    "Run the framework in a child process under it, and restart that if it dies or hangs. Unset: "
    "the SDK's that [`install.sh`](deployment.md#installing) set up, except in CPU mode.",
)
STEP_TIMEOUT = Variable(
    "VLLM_NEURON_STEP_TIMEOUT",
    _positive,
    "a number of seconds",
    "How long one call of the device may take. Then a child is restarted, and vLLM's own process "
    "is ended. The default is 300, and no limit in CPU mode.",
)
ARTIFACTS = Variable(
    "NEURON_COMPILED_ARTIFACTS",
    lambda text: Path(text).expanduser().absolute(),
    "a folder",
    "Load the build in this folder, or put one there if it has none.",
)
SHARED_CACHE = Variable(
    "VLLM_NEURON_SHARED_CACHE",
    str,
    "a URL that fsspec opens, such as `s3://bucket/builds`",
    "A compile cache behind the local one.",
)
NO_COMPILE = Variable(
    "VLLM_NEURON_DISABLE_WARMUP_COMPILE",
    *_SWITCH,
    "Fail if no cache has the build, and do not compile.",
)
FALLBACKS = Variable(
    "VLLM_NEURON_FALLBACKS",
    *_SWITCH,
    "With `0`, try the first build alone, even if it is known to fail, and never a plainer one.",
)
START_CHECK = Variable(
    "VLLM_NEURON_START_CHECK",
    *_SWITCH,
    "With `0`, serve without checking the device's answers first.",
)
SAMPLING = Variable(
    "VLLM_NEURON_SAMPLING",
    _one_of("exact", "device", "host"),
    "`exact`, `device` or `host`",
    "Which requests the device samples. The default is `exact`.",
)
DEVICE_SAMPLING_DISABLED = Variable(
    "NEURON_ON_DEVICE_SAMPLING_DISABLED",
    *_SWITCH,
    "The same as `VLLM_NEURON_SAMPLING=host`.",
)
SCORING_WIDTH = Variable(
    "VLLM_NEURON_SCORING_WIDTH",
    lambda text: int(text) and _positive(text),
    "a number of tokens, such as `32`; `0` for none",
    "Build a graph that scores this many prompt tokens a call for `prompt_logprobs`.",
)
PREFILL_BUCKETS = Variable(
    "NEURON_CONTEXT_LENGTH_BUCKETS",
    *_LENGTHS,
    "Prompt lengths to build graphs for.",
)
DECODE_BUCKETS = Variable(
    "NEURON_TOKEN_GEN_BUCKETS",
    *_LENGTHS,
    "Context lengths to build decode graphs for.",
)
QUANT_DTYPE = Variable(
    "NEURON_QUANT_DTYPE",
    _one_of("s8", "f8e4m3fn"),
    "`s8` or `f8e4m3fn`",
    "The type of the weights under `--quantization neuron_quant`. The default is `s8`.",
)
OVERRIDES = Variable(
    "VLLM_NEURON_OVERRIDES",
    _json_object,
    "a JSON object",
    "`override_neuron_config` for tools that pass no engine arguments. The argument's keys win.",
)
MAX_MODEL_LEN = Variable(
    "VLLM_NEURON_MAX_MODEL_LEN",
    _positive,
    "a number of tokens",
    "`max_model_len` for such tools. It wins over the argument.",
)
MAX_NUM_SEQS = Variable(
    "VLLM_NEURON_MAX_NUM_SEQS",
    _positive,
    "a number of sequences",
    "`max_num_seqs` for such tools. It wins over the argument.",
)
