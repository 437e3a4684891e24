"""Compiles TNX's graphs. TNX itself would start a compiler for every one of them at once."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from transformers_neuronx import compiler
from transformers_neuronx.base import hash_hlo

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.compiler import cache, cc_flags, host_memory, jobs
from vllm_neuron.frameworks.tnx import support

# It finds the bucket in a tag such as context-seqlen128-batch1.
_BUCKET = re.compile(r"-seqlen(\d+)")
# Inf2 and Trn1 have an E4M3 format of their own, which the compiler uses only with this option.
_ACCEPT_E4M3 = "--experimental-unsafe-fp8e4m3fn-as-fp8e4m3"


class Graph(NamedTuple):
    hlo: Any
    tag: str
    repetitions: int = 1


def traced(model: Any) -> list[Graph]:
    """Returns the model's graphs as HLO, without letting TNX compile them."""
    with mock.patch.object(model, "compile", lambda parallel_degree: None):
        model.cpu_compile()
    return [
        Graph(kernel.hlo_module, kernel.tag or "graph", kernel.num_exec_repetition)
        for kernel in model._get_all_kernels()
    ]


def compile_into(folder: Path, graphs: Sequence[Graph], spec: GraphSpec, work: Path) -> None:
    """Compiles the graphs, and saves each under its hash, where TNX's ``load`` looks for it.

    Each graph's log goes into a subfolder of ``work``.
    """
    flags = cc_flags.with_instruction_limit(compiler.get_compiler_flags(), spec)
    this_thread = threading.local()
    if support.has_fp8_cache(spec) and _ACCEPT_E4M3 not in flags:
        flags += f" --internal-hlo2tensorizer-options={_ACCEPT_E4M3}"

    def compile_one(graph: Graph, name: str, graph_dir: Path) -> None:
        graph_dir.mkdir(parents=True, exist_ok=True)
        log = graph_dir / jobs.LOG
        log.touch()
        this_thread.flags = flags if "--logfile" in flags else f"{flags} --logfile={log}"
        (folder / name).write_bytes(compiler.compile_hlo_module(*graph))
        # This file marks the graph as finished, as it does in NxD's work folders.
        (graph_dir / "graph.neff").touch()

    queued = []
    for name, graph in {hash_hlo(graph.hlo): graph for graph in graphs}.items():
        graph_dir, bucket = work / f"{graph.tag}-{name[:8]}", _BUCKET.search(graph.tag)
        run = functools.partial(compile_one, graph, name, graph_dir)
        kind, size = _BUCKET.sub("", graph.tag), int(bucket[1]) if bucket else 0
        tokens = size if kind.startswith("context") else spec.slots * max(spec.verify_width, 1)
        memory = host_memory.for_text(spec, tokens, size)
        queued.append(jobs.Job(kind, size, graph_dir, run, memory))
    folder.mkdir(parents=True, exist_ok=True)
    with (
        cache.prepared(compiler, work),
        mock.patch.object(compiler, "get_compiler_flags", lambda: this_thread.flags),
    ):
        jobs.run(queued, jobs.limit(spec))
