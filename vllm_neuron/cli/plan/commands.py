"""Writes the shell commands that compile and serve an Option."""

from __future__ import annotations

import shlex
from typing import Any

from vllm_neuron.cli.plan.options import Option
from vllm_neuron.cli.plan.reading import Wanted
from vllm_neuron.settings import environment


def serve(wanted: Wanted, option: Option) -> list[str]:
    """Returns each host's command. Those of several hosts read their addresses from variables."""
    replicas = {"data_parallel_size": option.replicas} if option.replicas > 1 else {}
    line = _line("vllm serve", wanted, option, replicas)
    if option.hosts == 1:
        return [line]
    return [
        f"VLLM_HOST_IP=$HOST_{rank} {line} --nnodes {option.hosts} --node-rank {rank} "
        f"--master-addr $HOST_0{' --headless' * (rank > 0)}"
        for rank in range(option.hosts)
    ]


def compile_(wanted: Wanted, option: Option) -> str:
    """Returns the command that builds the graphs of all stages, which all replicas share."""
    return _line("vllm-neuron compile", wanted, option, {})


def _line(program: str, wanted: Wanted, option: Option, more: dict[str, Any]) -> str:
    sizes = ["tensor_parallel_size", "max_model_len", "max_num_seqs"]
    sizes[1:1] = ["pipeline_parallel_size"] if option.layers_by_stage else []
    flags = {name: getattr(option, name) for name in sizes}
    flags |= {name: value for name, value in wanted.flags.items() if name not in flags} | more
    words = [*program.split(), wanted.spec.model.path]
    if buckets := wanted.spec.prefill_buckets:
        words.insert(0, f"{environment.PREFILL_BUCKETS.name}={','.join(map(str, buckets))}")
    for name, value in flags.items():
        flag = ("--no-" if value is False else "--") + name.replace("_", "-")
        words += [flag] if isinstance(value, bool) else [flag, str(value)]
    return shlex.join(words)
