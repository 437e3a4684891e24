"""Lets vLLM's Ray executors run a pipeline, with one actor for each stage.

vLLM expects a worker to hold one GPU, and a stage holds all its tensor-parallel cores. Up to 0.16
the executor sends steps through Ray's compiled graph, and 0.35's sends them through vLLM's queues.
Nothing here imports Ray before such an executor starts.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from vllm import envs

import vllm_neuron
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.machine import exit_with_parent, hardware
from vllm_neuron.patches.wrapping import around, needed_by
from vllm_neuron.settings.resolve import spec_of

logger = logging.getLogger(__name__)

_CORES = "neuron_cores"  # This is Ray's name for the resource.
# An actor needs these before vLLM copies the server's variables to it.
_AT_ACTOR_START = {
    vllm_neuron._CLAIMED: "1",  # vLLM chooses its platform as the actor imports it.
    "RAY_EXPERIMENTAL_NOSET_NEURON_RT_VISIBLE_CORES": "0",  # Or all stages would take all cores.
}
_SHARED_PREFIXES = "VLLM_NEURON_", "NEURON_", "BASE_COMPILE_WORK_DIR"
# These choose the cores of the server's own process. Ray chooses those of a stage.
_NEVER_SHARED = {"NEURON_RT_VISIBLE_CORES", "NEURON_RT_NUM_CORES"}
_WATCH_SECONDS = 1


@needed_by("0.16.0", "0.24.0", "0.35.0")
def install() -> None:
    """vLLM asks for one core a worker, and refuses a placement group whose bundles have more.

    That refusal is in the middle of initialize_ray_cluster, so this patch replaces the function.
    """
    from vllm.v1.executor.abstract import Executor

    _spawn_engine_beside_ray()

    @around(Executor, "__init__")
    def _(original: Any, executor: Any, vllm_config: Any) -> None:
        if executor.uses_ray:
            exit_with_parent.die_with_server()
            cores = spec_of(vllm_config).tp
            _fix("VLLM_RAY_PER_WORKER_GPUS", cores, "a stage holds tensor_parallel_size cores")
            module: Any = sys.modules[executor._init_executor.__module__]
            module.initialize_ray_cluster = functools.partial(_place_stages, executor, cores)
            if _has_compiled_graph(executor):
                _adapt_compiled_graph()
            else:
                _adapt_queues()
        original(executor, vllm_config)


@needed_by("0.16.0", "0.24.0", "0.35.0")
def _spawn_engine_beside_ray() -> None:
    """A fork of a process that is connected to Ray hangs at its first call to Ray.

    vLLM spawns its engine from an actor, but would fork it from a task or from the user's script.
    """
    from vllm.v1.executor.abstract import Executor

    @around(Executor, "get_class")
    def _(original: Any, vllm_config: Any) -> Any:
        chosen, parallel = original(vllm_config), vllm_config.parallel_config
        if chosen.uses_ray and (ray := sys.modules.get("ray")) and ray.is_initialized():
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
            os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
            if not parallel.placement_group:
                parallel.placement_group = ray.util.get_current_placement_group()
        return chosen

    Executor.get_class = staticmethod(Executor.get_class)


def _has_compiled_graph(executor: Any) -> bool:
    return hasattr(executor, "_compiled_ray_dag")


def _fix(name: str, value: Any, reason: str) -> None:
    """Sets one of vLLM's variables on its module, since it may have cached the environment."""
    if name in os.environ and envs.environment_variables[name]() != value:
        raise UnsupportedError(f"{name} is {os.environ[name]!r}, but {reason}. Unset it.")
    setattr(envs, name, value)


def _place_stages(executor: Any, cores: int, parallel: Any) -> None:
    """Connects to Ray, and leaves a placement group that is ready in ``parallel``."""
    import ray
    from vllm.v1.executor import ray_utils

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not ray.is_initialized():
        # 0.35's own function keeps Ray from taking over SIGTERM.
        getattr(ray_utils, "init_ray", ray.init)(runtime_env=parallel.ray_runtime_env)
    # Up to 0.16 the stages meet at the server's address, so the first must run on its node.
    here = ray.get_runtime_context().get_node_id() if _has_compiled_graph(executor) else None
    if not (group := parallel.placement_group or ray.util.get_current_placement_group()):
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        bundles = _bundles_for(nodes, here, parallel.world_size, cores)
        group = ray.util.placement_group(bundles, strategy="PACK")
        logger.info("Asking Ray for %d x %d %s.", len(bundles), cores, _CORES)
    _check_bundles(group.bundle_specs, parallel.world_size, cores)
    ray_utils._wait_until_pg_ready(group)
    placed = ray.util.placement_group_table(group)["bundles_to_node_id"]
    if here and here not in (placed[at] for at in _usable(group.bundle_specs)):
        raise UnsupportedError(
            "This release of vLLM runs the first stage on the server's own node, and the placement "
            f"group has no {_CORES} there. Start the server beside one of its stages' bundles."
        )
    parallel.placement_group = group


def _bundles_for(
    nodes: dict[str, Any], here: str | None, stages: int, cores: int
) -> list[dict[str, float]]:
    """Refuses a cluster that could never hold the stages. Ray would wait for more nodes."""
    counts = {name: int(node["Resources"].get(_CORES, 0)) for name, node in nodes.items()}
    if sum(count // cores for count in counts.values()) < stages:
        raise UnsupportedError(
            f"{stages} stages need {cores} {_CORES} each, and a stage cannot span nodes. The Ray "
            f"cluster's nodes have {', '.join(map(str, sorted(counts.values())))}. Add nodes, or "
            "lower --pipeline-parallel-size or --tensor-parallel-size. If Ray miscounts a node's "
            f"cores, start it with --resources '{{\"{_CORES}\": N}}'."
        )
    bundles = [{_CORES: float(cores)} for _ in range(stages)]
    if here:
        if counts[here] < cores:
            raise UnsupportedError(
                f"This release of vLLM runs the first stage on the server's own node, which has "
                f"{counts[here]} {_CORES}. Start the server on a node that has {cores} or more."
            )
        bundles[0][f"node:{nodes[here]['NodeManagerAddress']}"] = 0.001
    return bundles


def _usable(bundles: list[dict[str, float]]) -> list[int]:
    """Returns the indices of the bundles in which vLLM may put a stage."""
    if chosen := envs.VLLM_RAY_BUNDLE_INDICES:
        return [int(index) for index in chosen.split(",")]
    return [at for at, bundle in enumerate(bundles) if bundle.get(_CORES)]


def _check_bundles(bundles: list[dict[str, float]], stages: int, cores: int) -> None:
    """Refuses a placement group if a stage could get a bundle that it does not fit."""
    counts = {at: int(bundle.get(_CORES, 0)) for at, bundle in enumerate(bundles)}
    usable = [counts.get(at, 0) for at in _usable(bundles)]
    if len(usable) < stages or min(usable) < cores:
        raise UnsupportedError(
            f"{stages} stages need a bundle of {cores} {_CORES} each, and the placement group's "
            f"bundles have {', '.join(map(str, counts.values()))}. Give it such bundles and no "
            "smaller ones, or choose among its bundles with VLLM_RAY_BUNDLE_INDICES."
        )


def _with_our_variables(runtime_env: dict[str, Any]) -> dict[str, Any]:
    return runtime_env | {"env_vars": runtime_env.get("env_vars", {}) | _AT_ACTOR_START}


@functools.cache
@needed_by("0.24.0", "0.35.0")
def _adapt_queues() -> None:
    """This executor copies every variable to its workers, but those that choose a GPU."""
    from vllm.v1.executor import ray_executor_v2

    ray_executor_v2.WORKER_SPECIFIC_ENV_VARS.update(_NEVER_SHARED)

    @around(ray_executor_v2.RayExecutorV2, "_build_runtime_env")
    def _(original: Any, executor: Any) -> dict[str, Any]:
        return _with_our_variables(original(executor))


@functools.cache
@needed_by("0.16.0", "0.24.0")
def _adapt_compiled_graph() -> None:
    """This executor assumes NCCL, copies only vLLM's variables, and never checks on its workers."""
    from ray.dag import DAGContext
    from vllm.v1.executor.ray_executor import RayDistributedExecutor

    reason = "the stages have no GPU"
    _fix("VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE", "shm", reason)
    _fix("VLLM_USE_RAY_WRAPPED_PP_COMM", False, reason)
    # A step may include a stage's restart. Ray reads these variables only when it is imported.
    for limit in "get_timeout", "submit_timeout":
        default = str(envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS)
        seconds = int(os.environ.setdefault(f"RAY_CGRAPH_{limit}", default))
        setattr(DAGContext.get_current(), limit, seconds)

    @around(RayDistributedExecutor, "_init_workers_ray")
    def _start(original: Any, executor: Any, group: Any, **options: Any) -> None:
        ours = {name for name in os.environ if name.startswith(_SHARED_PREFIXES)}
        ours = ours.union(hardware.COMPILER_VARIABLES) - _NEVER_SHARED
        executor.ADDITIONAL_ENV_VARS = executor.ADDITIONAL_ENV_VARS | ours
        options["runtime_env"] = _with_our_variables(options.get("runtime_env", {}))
        original(executor, group, **options)

    @around(RayDistributedExecutor, "register_failure_callback")
    def _register(original: Any, executor: Any, callback: Callable[[], None]) -> None:
        original(executor, callback)
        executor.neuron_is_stopping = stopping = threading.Event()
        arguments = executor.workers, stopping, callback
        threading.Thread(target=_watch, args=arguments, daemon=True, name="neuron-stages").start()

    @around(RayDistributedExecutor, "shutdown")
    def _stop(original: Any, executor: Any) -> None:
        if stopping := getattr(executor, "neuron_is_stopping", None):
            stopping.set()
        original(executor)


def _watch(workers: list[Any], stopping: threading.Event, fail: Callable[[], None]) -> None:
    """Tells the engine of a dead stage. An idle server would otherwise go on looking healthy."""
    import ray

    while not stopping.wait(_WATCH_SECONDS):
        try:
            ray.get([worker.__ray_ready__.remote() for worker in workers])
        except ray.exceptions.ActorUnavailableError:
            continue  # Ray does not know yet whether the actor or only the network has failed.
        except ray.exceptions.RayActorError as error:
            if not stopping.is_set():
                logger.error("A stage of the pipeline has died: %s", error)
                fail()
            return
