"""The settings of a pipeline, and of a server that spans several hosts."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron.compat import versions
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import Refusals, UnsupportedError, require_known
from vllm_neuron.frameworks.compiler.jobs import WORKER_COUNT
from vllm_neuron.model import stages
from vllm_neuron.model.architecture import shared_meta_model
from vllm_neuron.settings.flag_names import as_typed, flag_of

logger = logging.getLogger(__name__)

_PARTITION = "VLLM_PP_LAYER_PARTITION"
# A pipeline refuses these engine arguments. Each maps to the reason.
_NOT_IN_A_PIPELINE = {
    "speculative_config": "it cannot speculate",
    "enable_prompt_embeds": "it takes only tokens",
    "async_scheduling": "its stages overlap their steps in another way",
    "scheduler_cls": "it needs a scheduler of its own",
}


def count(user_args: Mapping[str, Any]) -> int:
    """Returns the number of stages that the user's engine arguments ask for."""
    return int(user_args.get("pipeline_parallel_size", 1))


def executor(user_args: Mapping[str, Any]) -> str:
    """Returns the name of vLLM's executor. One process drives all the cores of a stage."""
    chosen = str(user_args.get("distributed_executor_backend", "mp"))
    return chosen if count(user_args) > 1 else "uni"


def hides_tensor_parallelism(user_args: Mapping[str, Any]) -> bool:
    """Whether vLLM would count a worker for each core, and so must be told that there is one."""
    return count(user_args) > 1 or user_args.get("nnodes", 1) > 1


def refuse_flags(user_args: Mapping[str, Any]) -> None:
    hosts, backend = user_args.get("nnodes", 1), user_args.get("distributed_executor_backend")
    if hides_tensor_parallelism(user_args) and versions.RELEASE < (0, 16):
        flag = "--pipeline-parallel-size" if count(user_args) > 1 else "--nnodes"
        raise UnsupportedError(f"{flag} needs vLLM 0.16 or later. Upgrade vLLM.")
    with Refusals() as refusals:
        if (workers := count(user_args) * user_args.get("data_parallel_size", 1)) % hosts:
            refusals.add(
                f"{as_typed('nnodes', hosts)} does not divide {workers}, the number of stages in "
                "all replicas. Tensor parallelism stays within a host, so split the model across "
                f"hosts with --pipeline-parallel-size {hosts}, or replicate it with "
                f"--data-parallel-size {hosts}."
            )
        elif (replicas := user_args.get("data_parallel_size", 1)) > 1 and replicas % hosts:
            refusals.add(
                f"{as_typed('data_parallel_size', replicas)} on {hosts} hosts would spread a "
                "replica over several of them. Start each such replica as a server of its own."
            )
        if backend == ("uni" if count(user_args) > 1 else "ray"):
            refusals.add(
                f"{as_typed('distributed_executor_backend', backend)} cannot run "
                f"{count(user_args)} stage(s): a pipeline needs mp or ray, and a single stage "
                "needs neither. Remove the flag."
            )
        for name, reason in _NOT_IN_A_PIPELINE.items() if count(user_args) > 1 else ():
            if user_args.get(name):
                refusals.add(
                    f"{flag_of(name)} cannot go with a pipeline, because {reason}. "
                    "Remove it, or --pipeline-parallel-size."
                )


def keep_replicas_on_their_hosts(parallel: Any) -> None:
    """Hides the other hosts from the engines, once vLLM has decided which replicas run here.

    An engine forgets that it is one replica of several, and would put stages on all hosts.
    """
    if parallel.data_parallel_size > 1 and getattr(parallel, "nnodes", 1) > 1:
        parallel.nnodes, parallel.node_rank = 1, 0


def with_stages(spec: Spec, number: int) -> Spec:
    """Returns the Spec with its layers divided among that many stages."""
    if number == 1:
        return spec
    if not spec.task.generates:
        raise UnsupportedError(
            "Only a model that generates text runs as a pipeline. Remove --pipeline-parallel-size, "
            "or replicate the model with --data-parallel-size."
        )
    require_known(spec.overrides, [WORKER_COUNT], "A pipeline's override_neuron_config")
    counts = stages.balanced(shared_meta_model(spec.model), number)
    if chosen := os.environ.get(_PARTITION):
        counts = _chosen_counts(chosen, number, sum(counts))
    ends = list(itertools.accumulate(counts))
    ranges = (f"{end - size} to {end - 1}" for size, end in zip(counts, ends, strict=True))
    logger.info("The pipeline's %d stages hold layers %s.", number, ", ".join(ranges))
    return replace(spec, stages=counts)


def _chosen_counts(text: str, number: int, layers: int) -> list[int]:
    counts = [int(each) if each.strip().isdecimal() else 0 for each in text.split(",")]
    if len(counts) != number or sum(counts) != layers or not all(counts):
        raise UnsupportedError(
            f"{_PARTITION} is {text!r}. It must be {number} positive numbers with commas between "
            f"them, which add up to the model's {layers} layers."
        )
    return counts
