"""Compiles and loads a model on TNX. A build is one file for each graph, and holds no weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers_neuronx import compiler
from transformers_neuronx.base import hash_hlo
from transformers_neuronx.fused_speculation import FusedSpeculativeDecoder

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.fixed_batch import FixedBatchDevice
from vllm_neuron.frameworks.tnx.config import create
from vllm_neuron.frameworks.tnx.graphs import FusedGraphs, Graphs


def build(spec: Spec, folder: Path) -> None:
    models = _models(spec)
    for model in models:
        model.cpu_compile()
        model.save(str(folder))
    if spec.is_fused:  # TNX cannot save this graph itself.
        decoder = _fuse(spec, *models)
        for bucket in decoder.buckets:
            graph, *_ = decoder.hlo(spec.slots, bucket)
            compiled = compiler.compile_hlo_module(graph, f"fused-speculator-seqlen{bucket}")
            (folder / hash_hlo(graph)).write_bytes(compiled)


def load(spec: Spec, folder: Path) -> Device:
    models = _models(spec)
    for model in models:
        model.load(str(folder))
        model.to_neuron()
    if not spec.is_fused:
        return FixedBatchDevice(Graphs(models[0], spec))
    decoder = _fuse(spec, *models)
    with _compiler_reads(folder):
        decoder.to_neuron(workers=1)
    return FixedBatchDevice(FusedGraphs(decoder, spec))


def _models(spec: Spec) -> list[Any]:
    if spec.is_fused:
        return [create(spec), create(replace(spec, model=spec.draft))]
    return [create(spec)]


def _fuse(spec: Spec, target: Any, draft: Any) -> Any:
    # Under the default padding of 0, a real token 0 would be replaced.
    return FusedSpeculativeDecoder(draft, target, spec.lookahead, pad_token_id=-1)


@contextmanager
def _compiler_reads(folder: Path) -> Iterator[None]:
    original = compiler.compile_hlo_module
    compiler.compile_hlo_module = lambda graph, *_: (folder / hash_hlo(graph)).read_bytes()
    try:
        yield
    finally:
        compiler.compile_hlo_module = original
