"""Runs the traces' blocks around one call of the device, with NNsight's own bookkeeping."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from nnsight.intervention.interleaver import Interleaver
from nnsight.modeling.vllm import VLLM
from nnsight.tracing import tracer
from torch import Tensor
from vllm.tokenizers import cached_tokenizer_from_config

from vllm_neuron.integrations.nnsight.batching import PaddedBatcher

_GPU_RUNNER = "vllm.v1.worker.gpu_model_runner"
_OF_MODULES = "input", "output", "skip"


def _their_runner() -> Any:
    """Its base class is slow to import, and gone in 0.35. We use none of it."""
    is_absent = _GPU_RUNNER not in sys.modules
    sys.modules.setdefault(_GPU_RUNNER, SimpleNamespace(GPUModelRunner=object))  # type: ignore[arg-type]
    try:
        return importlib.import_module("nnsight.modeling.vllm.model_runners.GPUModelRunner")
    finally:
        if is_absent:
            del sys.modules[_GPU_RUNNER]


_theirs = _their_runner()
_theirs.get_pp_group = lambda: SimpleNamespace(rank=0)  # Our worker is in no process group.


class _Interleaver(Interleaver):
    taps: frozenset[str] = frozenset()  # NNsight's runner asks. Ours are handled below.


class Blocks(_theirs.NNsightGPUModelRunner):  # type: ignore[name-defined]
    """``taps`` is None in CPU mode, where ``module`` is the model that runs."""

    def __init__(self, module: Any, model_config: Any, taps: list[str] | None) -> None:
        self.nnsight_model = VLLM(module, interleaver=_Interleaver())
        self.nnsight_model.tokenizer = cached_tokenizer_from_config(model_config)
        self.nnsight_requests = _theirs.Requests()
        self.nnsight_persistent_objects = self.nnsight_model._remoteable_persistent_objects()
        self._interleaver = self.nnsight_model.interleaver
        self._interleaver.defer_exceptions = True
        self._interleaver.batcher = self._batcher = PaddedBatcher(None)
        self._taps = None if taps is None else [f"model.{name}.output" for name in taps]

    def update(self, scheduled: Any) -> None:
        if not getattr(tracer._local, "depth", 0):  # Or save() would refuse.
            tracer.inc()
        if not self.nnsight_requests.requests:
            tracer._saves().clear()
        self.nnsight_requests.harvest(set(scheduled.finished_req_ids))
        self.nnsight_requests.add(scheduled.scheduled_new_reqs, self.nnsight_persistent_objects)

    def note_shape(self, _: Any, inputs: tuple[Tensor, ...]) -> None:
        self._batcher.shape = tuple(inputs[0].shape)  # type: ignore[assignment]

    @contextmanager
    def call(self, spans: list[tuple[str, int]]) -> Iterator[None]:
        """``spans`` are each row's request and number of tokens."""
        self._interleaver.mediators = []
        with self._interleaver, torch.no_grad():
            self.nnsight_requests.scope(self.nnsight_model, spans)
            yield
        self.nnsight_requests.record_saves()

    def after_forward(self, tapped: list[Tensor], logits: Tensor) -> Tensor:
        self._batcher.shape = None
        remaining = dict(zip(self._taps or (), tapped, strict=True))
        while remaining:  # They are all here already, so a block may read them in any order.
            self._refuse_the_impossible()
            name = next(
                (each for each in remaining if self._interleaver._ready(each)), min(remaining)
            )
            self._offer(name, remaining.pop(name))
        self._refuse_the_impossible()
        self.nnsight_requests.unflatten(self.nnsight_model)
        return self._provide("logits", logits).clone()

    def after_sampling(self, tokens: list[int], vocabulary: int) -> list[int]:
        samples = self._provide("samples", torch.tensor(tokens, dtype=torch.int32)[:, None])
        self._refuse_the_impossible()
        for mediator in self._interleaver.mediators:
            if not 0 <= samples[mediator.row] < vocabulary:
                mediator.exception = ValueError(f"A sample must be from 0 to {vocabulary - 1}.")
                samples[mediator.row] = tokens[mediator.row]
        self._finish_erred(SimpleNamespace(sampled_token_ids=samples))
        chosen: list[int] = samples.flatten().tolist()
        return chosen

    def _provide(self, name: str, value: Tensor) -> Tensor:
        self._interleaver.reindex()
        provided: Tensor = getattr(VLLM, name).provide(self.nnsight_model, value)
        return provided

    def _offer(self, name: str, captured: Tensor) -> None:
        waiting, copy = self._interleaver._ready(name), captured.clone()
        offered = self._interleaver.handle(name, copy)
        for mediator in waiting:
            now, was = (
                self._batcher.narrow(each, mediator.batch_group) for each in (offered, captured)
            )
            if not torch.allclose(now, was, rtol=0, atol=0, equal_nan=True):
                _fail(mediator, f"{name} was computed inside a compiled graph, and cannot be set")

    def _refuse_the_impossible(self) -> None:
        if self._taps is None:
            return
        for mediator in self._interleaver.mediators:
            name = mediator.alive and mediator.pending and mediator.pending.provider
            if name and name.rpartition(".")[2] in _OF_MODULES and name not in self._taps:
                _fail(mediator, f"{name} is inside a compiled graph, and is not among the taps")


def _fail(mediator: Any, cause: str) -> None:
    error = RuntimeError(
        f"{cause}. On Neuron a trace can read and set logits and samples, and read the outputs "
        "that VLLM(..., taps=[...]) declares. For the rest, set VLLM_NEURON_CPU_MODE=1."
    )
    try:
        if mediator.alive:
            mediator.worker.throw(error)  # So that the traceback shows the user's line.
        raise error
    except Exception as raised:
        mediator.exception, mediator.pending = raised, None
