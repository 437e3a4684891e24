"""Refuses what this machine cannot run, and divides the NeuronCores among the workers."""

from __future__ import annotations

import logging
import multiprocessing
import os
from collections.abc import Mapping
from typing import Any

from vllm_neuron.compat import versions
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks import remedies
from vllm_neuron.machine import cores, hardware, instances, interpreter, runtime_library, sdks

logger = logging.getLogger(__name__)

# This key of additional_config holds each local worker's share of the cores.
CORES_KEY = "neuron_cores"

_LOGICAL_CORES = "logical_nc_config", "logical_neuron_cores"
_LOGICAL_CORE_VARIABLES = "NEURON_LOGICAL_NC_CONFIG", "NEURON_RT_VIRTUAL_CORE_SIZE"
# These overrides turn on FP8 or MX arithmetic, or kernels of the NKI library, which AWS ships for
# Trn2 and Trn3.
LATER_CHIPS_ONLY = """
    is_mxfp4_compute quantized_mlp_kernel_enabled rmsnorm_quantize_kernel_enabled
    qkv_kernel_enabled qkv_nki_kernel_enabled mlp_kernel_enabled mlp_tkg_nki_kernel_enabled
    out_proj_kernel_enabled attn_tkg_nki_kernel_enabled attn_block_tkg_nki_kernel_enabled
    attn_block_cte_nki_kernel_enabled moe_fused_nki_kernel_enabled router_topk_nki_kernel_enabled
    expert_mlp_nki_kernel_enabled shared_mlp_nki_kernel_enabled
    strided_context_parallel_kernel_enabled
""".split()


def refuse_later_chips(overrides: Mapping[str, Any]) -> None:
    if hardware.target() != "trn1":
        return
    refused = [key for key in LATER_CHIPS_ONLY if overrides.get(key)]
    refused += [key for key in _LOGICAL_CORES if overrides.get(key, 1) != 1]
    refused += [n for n in _LOGICAL_CORE_VARIABLES if os.environ.get(n, "") not in ("", "1")]
    if refused:
        raise UnsupportedError(
            f"{', '.join(refused)} needs Trn2 or later, and the target is Inf2 or Trn1. Remove it."
        )


def refuse_unsafe_variables() -> None:
    # AWS's newer plugin sets this one, so a script that was written for it may too.
    name = "NEURON_RT_DISABLE_EXECUTION_BARRIER"
    if os.environ.get(name, "").strip().lower() not in ("", "0", "false"):
        raise UnsupportedError(
            f"{name} is set. Without that barrier, cores that are in different graphs can exchange "
            "values, which hangs or gives wrong tokens with no error. Unset it."
        )


def _refuse_runtime_that_cannot_start() -> None:
    if not (driver := hardware.driver_version()):
        return
    try:
        runtime = runtime_library.version()
    except OSError:  # The SDK's interpreter may still find the library.
        return
    if conflict := sdks.conflict(driver, runtime):
        raise UnsupportedError(
            f"The Neuron runtime is {sdks.dotted(runtime)}, and {conflict}. "
            + remedies.install_runtime(sdks.MAIN)
        )


def cores_by_replica(spec: Spec, parallel: Any) -> list[cores.Share]:
    """Checks that the cores suit the workers, and returns those of each worker on this host.

    A worker is a replica, or a stage of one. The list is empty if there is only one worker, if Ray
    hands out the cores, and in CPU mode.
    """
    local_rank = parallel.data_parallel_rank_local or 0
    replicas = max(parallel.data_parallel_size_local or 1, local_rank + 1)
    if parallel.data_parallel_size > 1 and versions.IS_V0:
        raise UnsupportedError("--data-parallel-size needs vLLM 0.13 or later. Upgrade vLLM.")
    if spec.cpu:
        return []
    _warn_of_unlisted_degree(spec.tp)
    if parallel.distributed_executor_backend == "ray":
        return []
    stages = parallel.local_world_size if spec.stages else 1
    shares = divide_cores(spec.tp, replicas, stages)
    _mention_idle_cores(spec.tp, replicas * stages)
    return shares if parallel.data_parallel_size > 1 or spec.stages else []


def _warn_of_unlisted_degree(tp: int) -> None:
    """Warns if AWS does not list this tensor-parallel degree for the instance.

    A machine that only compiles may be building for any instance, so there the degrees of all
    instances count.
    """
    if hardware.target() != "trn1":
        return
    here = instances.like_this_machine()
    degrees = sorted({n for each in (here or instances.INSTANCES).values() for n in each.degrees})
    if tp not in degrees:
        logger.warning(
            "AWS does not list a tensor_parallel_size of %d for %s, so the graphs may compile and "
            "then fail to load. The interconnect allows %s. Choose one with "
            "--tensor-parallel-size.",
            tp, " or ".join(here) or "any Inf2 or Trn1 instance", ", ".join(map(str, degrees)),
        )  # fmt: skip


def _mention_idle_cores(tp: int, replicas: int) -> None:
    count = min(cores.available(), hardware.installed_cores())
    if tp == 1 and count > replicas:
        more = "" if versions.IS_V0 else f", or --data-parallel-size {count} for more replicas"
        logger.info(
            "With a tensor_parallel_size of 1, %d of the %d NeuronCores stay idle, and one core "
            "has half of its chip's memory and bandwidth. Pass --tensor-parallel-size 2 for faster "
            "tokens%s.",
            count - replicas, count, more,
        )  # fmt: skip


def divide_cores(tp: int, replicas: int, stages: int = 1) -> list[cores.Share]:
    """Returns a share of ``tp`` cores for each worker."""
    needed, available = tp * replicas * stages, cores.available()
    if 0 < available < needed:
        each = f" x {stages} stages on this host" * (stages > 1)
        raise UnsupportedError(
            f"tensor_parallel_size {tp} x data_parallel_size {replicas}{each} needs "
            f"{needed} NeuronCores, and {available} are visible. Lower either flag, "
            f"or allow more cores in {cores.VISIBLE} or {cores.COUNT}."
        )
    return cores.divide(tp, replicas * stages)


def take_cores(config: Any, spec: Spec, local_rank: int = 0) -> None:
    """Limits the worker's process to its own cores. Call it before anything compiles or loads.

    It also refuses what the runtime would refuse only after the compile. Under Ray, the worker's
    host and variables are not those that the server has checked.
    """
    if spec.cpu:
        return
    refuse_unsafe_variables()
    cores.refuse_absent()
    parallel = config.parallel_config
    if shares := config.additional_config.get(CORES_KEY):
        stages = parallel.local_world_size if spec.stages else 1
        taken = cores.take(shares[(parallel.data_parallel_rank_local or 0) * stages + local_rank])
        logger.info("This %s has %s.", "stage" if spec.stages else "replica", taken)
    else:
        cores.settle(spec.tp)
        # The runtime reserves its cores once for a whole process. If that is the user's own
        # process, we let it take all of them. Otherwise a later engine with a larger
        # tensor-parallel degree could not start there.
        has_own_process = multiprocessing.parent_process() or interpreter.chosen()
        if has_own_process and hardware.chips():
            cores.reserve(spec.tp)
    _refuse_runtime_that_cannot_start()
