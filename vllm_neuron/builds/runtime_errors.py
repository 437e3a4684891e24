"""The Neuron runtime's known errors at load. docs/troubleshooting.md is made from this table.

An exception carries only the runtime's status, as in "Could not load the model status=4
message=Allocation Failure" (aws-neuron/aws-neuron-sdk, issue 369; the numbers are in its
nrt_status.h). The details go to the log alone. So a graph that exceeds the limit on DMA descriptors
(issues 776 and 980) can come with either of the last two statuses, and both get a smaller graph.
"""

from __future__ import annotations

from vllm_neuron.builds.compiler_errors import KnownError
from vllm_neuron.device.spec import (
    FEW_BUCKETS,
    FEWER_BLOCKS,
    FEWER_SEQUENCES,
    OTHER_FRAMEWORK,
    PLAIN_GRAPHS,
    SEPARATE_DRAFT,
    SHORTER_PREFILL,
)

NO_RUNTIME, DEVICE_MEMORY = "nrt_init", "NRT_RESOURCE"
_SMALLER_GRAPHS = SHORTER_PREFILL, FEWER_SEQUENCES, PLAIN_GRAPHS, OTHER_FRAMEWORK

# If several patterns match, the first entry wins.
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
        (SEPARATE_DRAFT, FEWER_BLOCKS, FEW_BUCKETS, *_SMALLER_GRAPHS),
        is_too_large=True,
    ),
    "NRT_FAILURE": KnownError(
        r"(?:Could not load the model|nrt_load\w*) status=1\b|(?i:descriptor limit)",
        "The runtime refuses a graph, as it does one that needs too many DMA descriptors.",
        "Raise --tensor-parallel-size, or choose shorter prefill buckets.",
        _SMALLER_GRAPHS,
        is_too_large=True,
    ),
}
