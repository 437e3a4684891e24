"""Writes the shell commands that compile and serve an Option."""

from __future__ import annotations

import json
import shlex
from typing import Any

from vllm_neuron.cli.plan.line import Line
from vllm_neuron.cli.plan.options import Option
from vllm_neuron.machine import cores
from vllm_neuron.settings.flag_names import flag_of

# The Option decides on these, whatever the user's line has.
_LAYOUT = """
    tensor_parallel_size pipeline_parallel_size data_parallel_size nnodes node_rank master_addr
    headless
""".split()


def serve(line: Line, option: Option) -> list[str]:
    """Returns each host's command. Those of several hosts read their addresses from variables."""
    visible = {cores.VISIBLE: option.visible_cores} if option.visible_cores else {}
    text = _text(line.variables | visible, "vllm serve", line.model, server_flags(line, option))
    if option.hosts == 1:
        return [text]
    return [
        f"VLLM_HOST_IP=$HOST_{rank} {text} --nnodes {option.hosts} --node-rank {rank} "
        f"--master-addr $HOST_0{' --headless' * (rank > 0)}"
        for rank in range(option.hosts)
    ]


def compile_(line: Line, option: Option) -> str:
    """Returns the command that builds the graphs of all stages, which all replicas share."""
    flags = _engine_flags(line, option)
    if adapters := line.server_flags.get("lora_modules"):  # They decide which layers get tables.
        flags["lora_modules"] = adapters
    return _text(line.variables, "vllm-neuron compile", line.model, flags)


def server_flags(line: Line, option: Option) -> dict[str, Any]:
    replicas = {"data_parallel_size": option.replicas} if option.replicas > 1 else {}
    others = {name: value for name, value in line.server_flags.items() if name not in _LAYOUT}
    return _engine_flags(line, option) | replicas | others


def _engine_flags(line: Line, option: Option) -> dict[str, Any]:
    """A size that is left open stays so, since the engine sizes its cache by which are named."""
    flags: dict[str, Any] = {"tensor_parallel_size": option.tensor_parallel_size}
    if option.layers_by_stage:
        flags["pipeline_parallel_size"] = option.pipeline_parallel_size
    if "max_model_len" in line.flags:
        flags["max_model_len"] = line.flags["max_model_len"]
    if option.names_batch or "max_num_seqs" in line.flags:
        flags["max_num_seqs"] = option.max_num_seqs
    return flags | {name: value for name, value in line.flags.items() if name not in _LAYOUT}


def _text(variables: dict[str, str], program: str, model: str, flags: dict[str, Any]) -> str:
    words = [*program.split(), model]
    for name, value in flags.items():
        words.append(flag_of(f"no_{name}" if value is False else name))
        if not isinstance(value, bool):
            values = value if isinstance(value, list) else [value]
            words += [each if isinstance(each, str) else json.dumps(each) for each in values]
    settings = (f"{name}={shlex.quote(value)}" for name, value in variables.items())
    return " ".join([*settings, shlex.join(words)])
