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

from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks import compiler_cache, compilers

_BUCKET = re.compile(r"-seqlen(\d+)")  # In a tag such as context-seqlen128-batch1.


class Graph(NamedTuple):
    hlo: Any
    tag: str
    repetitions: int = 1


def traced(model: Any) -> list[Graph]:
    """Has ``model`` describe its graphs, and stops it short of compiling them."""
    with mock.patch.object(model, "compile", lambda parallel_degree: None):
        model.cpu_compile()
    return [
        Graph(kernel.hlo_module, kernel.tag or "graph", kernel.num_exec_repetition)
        for kernel in model._get_all_kernels()
    ]


def compile_into(folder: Path, graphs: Sequence[Graph], spec: Spec, work: Path) -> None:
    """Saves each graph under its hash, where TNX's ``load`` looks. Its log goes below ``work``."""
    flags, this_thread = compiler.get_compiler_flags(), threading.local()

    def compile_one(graph: Graph, name: str, own: Path) -> None:
        own.mkdir(parents=True, exist_ok=True)
        log = own / compilers.LOG
        log.touch()
        this_thread.flags = flags if "--logfile" in flags else f"{flags} --logfile={log}"
        (folder / name).write_bytes(compiler.compile_hlo_module(*graph))
        (own / "graph.neff").touch()  # The sign of a finished graph, as in NxD's folders.

    jobs = []
    for name, graph in {hash_hlo(graph.hlo): graph for graph in graphs}.items():
        own, bucket = work / f"{graph.tag}-{name[:8]}", _BUCKET.search(graph.tag)
        run = functools.partial(compile_one, graph, name, own)
        kind, size = _BUCKET.sub("", graph.tag), int(bucket[1]) if bucket else 0
        jobs.append(compilers.Job(kind, size, own, run))
    folder.mkdir(parents=True, exist_ok=True)
    with (
        compiler_cache.prepared(compiler, work),
        mock.patch.object(compiler, "get_compiler_flags", lambda: this_thread.flags),
    ):
        compilers.run(jobs, compilers.limit(spec))
