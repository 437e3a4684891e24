"""The compiler's and the runtime's known errors, from which docs/troubleshooting.md is made."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from vllm_neuron.device.spec import (
    FEW_BUCKETS,
    FEWER_BLOCKS,
    FEWER_SEQUENCES,
    HIGH_INSTRUCTION_LIMIT,
    HOST_SAMPLING,
    NO_ATTENTION_KERNEL,
    OTHER_FRAMEWORK,
    PLAIN_GRAPHS,
    SEPARATE_DRAFT,
    SHORTER_PREFILL,
    SLOT_CACHE,
)


class KnownError(NamedTuple):
    pattern: str  # A regular expression that finds the error in the tool's output.
    meaning: str
    remedy: str
    # The steps of the fallback chain that avoid the error, best first. If none of them would
    # change the graphs, the chain's usual steps are tried in turn.
    steps: tuple[str, ...] = ()
    # True if the build is too large. The usual steps are then never tried, as some enlarge a graph.
    is_too_large: bool = False
    # True if the fault lies with the machine. No simpler build would help then, so none is tried.
    is_machine_fault: bool = False


HOST_MEMORY = "F137"
_LAST_STEPS = FEWER_SEQUENCES, PLAIN_GRAPHS, OTHER_FRAMEWORK
_TOO_MANY_INSTRUCTIONS = KnownError(
    r"NCC_EVRF007|NCC_EXTP004",
    "A graph has more instructions than the compiler allows.",
    "Raise --tensor-parallel-size, or choose shorter prefill buckets.",
    (SHORTER_PREFILL, *_LAST_STEPS),
    is_too_large=True,
)

# If several patterns match, the first entry wins.
KNOWN_ERRORS = {
    HOST_MEMORY: KnownError(
        r"SIGKILL|F137|(?:with|status|code) (?:-9|137)\b|terminated abruptly",
        "It was killed, most likely for lack of host memory.",
        "Add swap, lower --max-model-len, or run `vllm-neuron compile` on a larger machine.",
        is_machine_fault=True,
    ),
    "ENOSPC": KnownError(
        r"No space left on device|Disk quota exceeded",
        "The disk is full.",
        "Free some space, or point VLLM_CACHE_ROOT at a larger disk.",
        is_machine_fault=True,
    ),
    "ENOENT": KnownError(
        r"No such file or directory: '(?:neuronx-cc|libneuronpjrt-path)'",
        "One of the SDK's programs is missing.",
        "Run `vllm-neuron doctor`, which prints the line that installs it.",
        is_machine_fault=True,
    ),
    "NCC_ITEN404": KnownError(
        r"NCC_ITEN404",
        "Compiler 2.23 crashes in this way on NxDI's graphs that read a paged cache.",
        "On NxDI, pass --no-enable-prefix-caching. On any framework, try SDK 2.25.",
        (SLOT_CACHE,),
    ),
    "NCC_IXCG856": KnownError(
        r"NCC_IXCG856|MATCH_REPLACE8",
        "The compiler rejects an instruction that serves top-k, probably the device sampler's.",
        "Set VLLM_NEURON_SAMPLING=host.",
        (HOST_SAMPLING, PLAIN_GRAPHS),  # Static graphs lose their sampler only as plain ones.
    ),
    "InlineNativeKernels": KnownError(
        r"(?i:inlin\w*\W+(?:\w+\W+){0,4}kernel|InlineNativeKernels)",
        "The compiler crashes while it inlines the flash attention kernel.",
        "Set attn_kernel_enabled to false in override_neuron_config.",
        (NO_ATTENTION_KERNEL,),
    ),
    "NCC_EOOM001, NCC_EOOM002, NCC_EVRF009, NCC_EXSP001": KnownError(
        r"NCC_EOOM00[12]|NCC_EVRF009|NCC_EXSP001",
        "A graph's tensors do not fit in a core's memory.",
        "Lower --max-model-len or --max-num-seqs, or raise --tensor-parallel-size.",
        (SHORTER_PREFILL, FEWER_BLOCKS, *_LAST_STEPS),  # The cache is one of a graph's inputs.
        is_too_large=True,
    ),
    "NCC_EBVF030": _TOO_MANY_INSTRUCTIONS._replace(
        pattern="NCC_EBVF030", steps=(SHORTER_PREFILL, HIGH_INSTRUCTION_LIMIT, *_LAST_STEPS)
    ),
    "NCC_EVRF007, NCC_EXTP004": _TOO_MANY_INSTRUCTIONS,
    "NCC_EARG001": KnownError(
        r"NCC_EARG001",
        "The chip has no logical cores of the size that was asked for.",
        "Remove --lnc from NEURON_CC_FLAGS.",
    ),
    "F134": KnownError(
        r"\[F134\]",
        "The compiler's back end crashed, as compiler 2.26 does on Inf2.",
        "Install SDK 2.28, the last that supports Inf2 and Trn1.",
    ),
}

# The runtime's errors come at load. An exception carries only the runtime's status, as in "Could
# not load the model status=4 message=Allocation Failure" (aws-neuron/aws-neuron-sdk, issue 369; the
# numbers are in its nrt_status.h). The details go to the log alone. So a graph that exceeds the
# limit on DMA descriptors (issues 776 and 980) can come with either of the last two statuses, and
# both get a smaller graph.
NO_RUNTIME, DEVICE_MEMORY = "nrt_init", "NRT_RESOURCE"
LOAD_ERRORS = {
    NO_RUNTIME: KnownError(
        r"Runtime could not be initialized|status=(?:9|11)\b|Failed to alloc\w* HOST memory",
        "The runtime cannot get its cores, or its host memory.",
        'Stop any other process on these cores, which `neuron-ls` shows. If the log says "Failed '
        'to allocate HOST memory", start again: the checkpoint has now been dropped from the page '
        "cache, which can starve the runtime.",
        is_machine_fault=True,
    ),
    DEVICE_MEMORY: KnownError(
        r"status=4\b|Allocation Failure|NRT_RESOURCE",
        "The graphs do not fit in a core's memory beside the weights and the cache.",
        "Lower --gpu-memory-utilization, or raise --tensor-parallel-size.",
        (SEPARATE_DRAFT, FEWER_BLOCKS, FEW_BUCKETS, SHORTER_PREFILL, *_LAST_STEPS),
        is_too_large=True,
    ),
    "NRT_FAILURE": KnownError(
        r"(?:Could not load the model|nrt_load\w*) status=1\b|(?i:descriptor limit)",
        "The runtime refuses a graph, as it does one that needs too many DMA descriptors.",
        "Raise --tensor-parallel-size, or choose shorter prefill buckets.",
        (SHORTER_PREFILL, *_LAST_STEPS),
        is_too_large=True,
    ),
}


def identify(output: str, known: Mapping[str, KnownError] = KNOWN_ERRORS) -> str | None:
    """Returns the key in ``known`` that matches a failure's output, or None."""
    return next((code for code, error in known.items() if re.search(error.pattern, output)), None)
