"""Compiles and loads a model on TNX. A build is one file for each graph, and holds no weights."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from transformers_neuronx import compiler
from transformers_neuronx.base import hash_hlo
from transformers_neuronx.fused_speculation import FusedSpeculativeDecoder

from vllm_neuron.device.interface import Device
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.runtime.fixed_batch import FixedBatchDevice
from vllm_neuron.frameworks.tnx import graph_patches, support
from vllm_neuron.frameworks.tnx.compiling import Graph, compile_into, traced
from vllm_neuron.frameworks.tnx.config import create
from vllm_neuron.frameworks.tnx.graphs import FusedGraphs, Graphs
from vllm_neuron.model.config import load_config


def build(spec: GraphSpec, folder: Path, work: Path) -> None:
    with _tracing(spec):
        graphs = _graphs(spec)
    compile_into(folder, graphs, spec, work)


def load(spec: GraphSpec, folder: str) -> Device:
    support.check_cache_scales(spec)  # After a fallback, the weights were checked for NxDI.
    with _tracing(spec):  # TNX traces each graph again, and finds its file by its hash.
        return _load(spec, folder)


def _tracing(spec: GraphSpec) -> AbstractContextManager[None]:
    if spec.adopted:
        return nullcontext()
    return graph_patches.traced_in(load_config(spec.model).vocab_size)


def _graphs(spec: GraphSpec) -> list[Graph]:
    models = _models(spec)
    graphs = [graph for model in models for graph in traced(model)]
    if spec.is_fused:
        decoder = _fuse(spec, *models)
        graphs += [
            Graph(decoder.hlo(spec.slots, bucket)[0], f"fused-speculator-seqlen{bucket}")
            for bucket in decoder.buckets
        ]
    return graphs


def _load(spec: GraphSpec, folder: str) -> Device:
    models = _models(spec)
    for model in models:
        model.load(folder)
        try:
            model.to_neuron()
        except FileNotFoundError as error:
            raise UnsupportedError(
                f"{folder} lacks a graph for these settings ({error}). transformers-neuronx "
                "saves no settings: pass the max_num_seqs, max_model_len, tensor_parallel_size, "
                "dtype, buckets and overrides that it was built with, or name an empty folder."
            ) from error
    if not spec.is_fused:
        return FixedBatchDevice(Graphs(models[0], spec))
    decoder = _fuse(spec, *models)

    def stored(graph: Any, *_: Any) -> bytes:
        return Path(folder, hash_hlo(graph)).read_bytes()

    with mock.patch.object(compiler, "compile_hlo_module", stored):
        decoder.to_neuron(workers=1)
    return FixedBatchDevice(FusedGraphs(decoder, spec))


def _models(spec: GraphSpec) -> list[Any]:
    if spec.is_fused:
        return [create(spec), create(replace(spec, model=spec.draft))]
    return [create(spec)]


def _fuse(spec: GraphSpec, target: Any, draft: Any) -> Any:
    # With the default pad_token_id of 0, TNX would take a real token 0 for padding and replace it.
    return FusedSpeculativeDecoder(draft, target, spec.lookahead, pad_token_id=-1)
