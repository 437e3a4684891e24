"""Compiles an NxDI model through NxD, and keeps NxD's side effects from leaking out."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from neuronx_distributed.parallel_layers import parallel_state
from neuronx_distributed.trace import model_builder

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.compiler import cache, cc_flags, host_memory, nxd_pool
from vllm_neuron.frameworks.nxdi.support import MASK_GRAPHS


def compile_model(model: Any, spec: GraphSpec, folder: Path, work: Path) -> None:
    for graph in model.models:
        graph.compiler_args = cc_flags.with_instruction_limit(graph.compiler_args, spec)
    trace = model_builder.ModelBuilder.trace

    def trace_in_private(*args: Any, **kwargs: Any) -> Any:
        # Only this step runs in another folder, because the others read the user's files, whose
        # paths may be relative.
        with _private_folder(work.parent):
            return trace(*args, **kwargs)

    def describe(tag: str, bucket: int, work_dir: Path, **_: Any) -> tuple[str, int, Path, int]:
        ids, mask, *_others = model.get_builder().model_collection[tag].example_inputs[bucket]
        memory = host_memory.for_text(spec, ids.numel(), max(ids.shape[-1], mask.shape[-1]))
        if tag == MASK_GRAPHS:
            memory = host_memory.for_weights(0, ids.numel())
        return tag, bucket, work_dir, memory

    with (
        cache.prepared(model_builder, work),
        nxd_pool.scheduled(model_builder, spec, describe),
        mock.patch.object(model_builder.ModelBuilder, "trace", trace_in_private),
    ):
        model.compile(str(folder))


@contextmanager
def undone_on_failure() -> Iterator[None]:
    """Restores NxD's global state if the block fails, so that another attempt can follow.

    NxD resets that state only when it succeeds, and refuses to set it up twice.
    """
    groups, sharing = dict(vars(parallel_state)), torch.multiprocessing.get_sharing_strategy()
    try:
        yield
    except BaseException:
        vars(parallel_state).update(groups)
        torch.multiprocessing.set_sharing_strategy(sharing)
        raise


@contextmanager
def _private_folder(parent: Path) -> Iterator[None]:
    """Changes into a temporary folder below ``parent`` while the block runs.

    NxD writes files with fixed names into the current folder, which may be read-only.
    """
    before = os.open(".", os.O_PATH)
    try:
        with tempfile.TemporaryDirectory(prefix=".tracing-", dir=parent) as private:
            os.chdir(private)
            yield
    finally:
        os.fchdir(before)
        os.close(before)
