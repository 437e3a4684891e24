"""Writes the values with which the Helm chart in docker/helm/ serves an Option."""

from __future__ import annotations

import math
from typing import Any

import yaml

from vllm_neuron.builds.compiling import HOST_COPIES_OF_CACHE, HOST_COPIES_OF_WEIGHTS
from vllm_neuron.cli.plan import commands
from vllm_neuron.cli.plan.options import Option
from vllm_neuron.cli.plan.place import Place
from vllm_neuron.cli.plan.reading import Wanted
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.machine.hardware import CORES_PER_CHIP
from vllm_neuron.model.architecture import ModelDims, itemsize
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.settings.paging import HOST_SHARE

# The chart refuses these flags and variables, since it has values of its own for them.
_OF_THE_CHART = """
    allowed_media_domains api_key hf_token host pipeline_parallel_size port shutdown_timeout uds
    HF_TOKEN VLLM_API_KEY VLLM_MEDIA_URL_ALLOW_REDIRECTS
    VLLM_NEURON_DISABLE_WARMUP_COMPILE VLLM_NEURON_SHARED_CACHE
""".split()
_TORUS_CHIPS = 1, 4, 8, 16  # What AWS's scheduler extension gives a pod on Trn1.
# These allowances are not measured on a device.
_PROCESS_GIB = 3  # For the HTTP server, and for each worker beside its weights.
_LOADING = 1.1  # The host's memory for each byte of weights that is being loaded.
_BUILDS_GIB = 20
_OTHER_FILES = 1.25  # A checkpoint may also have a tower, a draft head and scales.
_COMPILER_GIB, _LEAST_JOB_GIB = 32, 64


def values(wanted: Wanted, option: Option, place: Place, pods: int) -> dict[str, Any]:
    flags, machine = commands.server_flags(wanted.line, option), place.machine
    made: dict[str, Any] = {
        "model": wanted.line.model,
        "flags": {k.replace("_", "-"): v for k, v in flags.items() if k not in _OF_THE_CHART},
    }
    if variables := {k: v for k, v in wanted.line.variables.items() if k not in _OF_THE_CHART}:
        made["env"] = variables
    if option.layers_by_stage:
        made["pipeline"] = {"stages": option.pipeline_parallel_size, "hosts": option.hosts}
    held = _LOADING * option.host_weight_bytes + option.host_cache_bytes
    memory = _gib(held) + _PROCESS_GIB * (1 + option.workers)
    # A node keeps some of its CPUs and memory for itself.
    cpus = min(1 + 2 * option.workers, int(HOST_SHARE * machine.cpus))
    memory = min(memory, int(HOST_SHARE * machine.host_gib))
    return made | {
        "replicas": pods,
        "instanceTypes": [place.instance],
        "chips": _chips(option, place),
        "resources": {"requests": {"cpu": str(cpus), "memory": f"{memory}Gi"}},
        "compile": {"resources": {"requests": {"memory": f"{_job_gib(option)}Gi"}}},
        "cache": {"size": f"{_volume_gib(wanted, option)}Gi"},
    }


def described(made: dict[str, Any], wanted: Wanted, place: Place) -> list[str]:
    """Returns the values as YAML, under a sentence that says what the user must add to them."""
    shares_node = 1 < made["chips"] < place.machine.cores // CORES_PER_CHIP
    line = wanted.line
    names = {*line.flags, *line.server_flags, *line.variables} - {"pipeline_parallel_size"}
    own = ", ".join(each for each in _OF_THE_CHART if each in names)
    return [
        f"For the Helm chart, add image.repository{' and schedulerName' * shares_node} to these "
        f"values.{f' They leave out {own}, for which the chart has its own.' * bool(own)}",
        yaml.safe_dump(made, sort_keys=False, default_flow_style=None, width=math.inf).rstrip(),
    ]


def _chips(option: Option, place: Place) -> int:
    """A pod that has a whole node needs no scheduler extension, even if it leaves cores idle."""
    used = len(place.cores) if place.is_whole else option.workers * option.tensor_parallel_size
    chips = -(-used // CORES_PER_CHIP)
    return next(each for each in _TORUS_CHIPS if each >= chips) if place.is_torus else chips


def _job_gib(option: Option) -> int:
    """The Job traces one stage at a time."""
    weights = HOST_COPIES_OF_WEIGHTS * option.weight_bytes_per_core * option.tensor_parallel_size
    tracing = weights + HOST_COPIES_OF_CACHE * option.cache_bytes_per_core
    return max(_gib(tracing) + _COMPILER_GIB, _LEAST_JOB_GIB)


def _volume_gib(wanted: Wanted, option: Option) -> int:
    spec = wanted.spec
    size = sum(map(_file_bytes, [spec.model, *([spec.draft] if spec.has_draft_model else [])]))
    if spec.quantization and option.framework != STATIC:  # NxDI saves its 8-bit weights.
        size += ModelDims.of(spec.model).parameters
    return 10 * math.ceil((_gib(_OTHER_FILES * size) + _BUILDS_GIB) / 10)


def _file_bytes(checkpoint: Checkpoint) -> int:
    """A quantized checkpoint is taken to have 8 bits for each weight, which is the most."""
    saved = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype") or "bfloat16"
    width = 1 if checkpoint.stored_format else itemsize(saved)
    return ModelDims.of(checkpoint).parameters * width


def _gib(size: float) -> int:
    return math.ceil(size / 2**30)
