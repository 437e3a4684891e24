"""Runs the user's traces around each call of the device, with NNsight's own bookkeeping.

A block is the code in a trace's ``with`` statement, and NNsight runs each one through a "mediator".
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from nnsight.intervention.batching import SkipParts
from nnsight.intervention.interleaver import Interleaver
from nnsight.modeling.vllm import VLLM
from nnsight.modeling.vllm.batching import VLLMBatcher
from nnsight.tracing import tracer
from nnsight.util import apply
from torch import Tensor
from vllm.tokenizers import cached_tokenizer_from_config

_GPU_RUNNER = "vllm.v1.worker.gpu_model_runner"
_MODULE_ATTRIBUTES = "input", "output", "skip"


def _import_nnsight_runner() -> Any:
    """Imports NNsight's runner module with a substitute for its base class.

    The base class, vLLM's GPU runner, is slow to import and gone in 0.35, and we use none of it.
    """
    is_absent = _GPU_RUNNER not in sys.modules
    sys.modules.setdefault(_GPU_RUNNER, SimpleNamespace(GPUModelRunner=object))  # type: ignore[arg-type]
    try:
        return importlib.import_module("nnsight.modeling.vllm.model_runners.GPUModelRunner")
    finally:
        if is_absent:
            del sys.modules[_GPU_RUNNER]


_nnsight_runner = _import_nnsight_runner()
_nnsight_runner.get_pp_group = lambda: SimpleNamespace(rank=0)  # Our worker is in no process group.


class _Interleaver(Interleaver):
    # NNsight's runner reads this attribute. It stays empty, because Blocks handles our taps.
    taps: frozenset[str] = frozenset()


class Blocks(_nnsight_runner.NNsightGPUModelRunner):  # type: ignore[name-defined]
    """NNsight's model runner, reduced to the part that runs the traces' blocks.

    In CPU mode, ``module`` is the model that really runs, and ``taps`` is None. Otherwise
    ``module`` only gives the model's structure, and ``taps`` names the modules whose outputs the
    graphs return.
    """

    def __init__(self, module: Any, model_config: Any, taps: list[str] | None) -> None:
        self.nnsight_model = VLLM(module, interleaver=_Interleaver())
        self.nnsight_model.tokenizer = cached_tokenizer_from_config(model_config)
        self.nnsight_requests = _nnsight_runner.Requests()
        self.nnsight_persistent_objects = self.nnsight_model._remoteable_persistent_objects()
        self._interleaver = self.nnsight_model.interleaver
        self._interleaver.defer_exceptions = True
        self._interleaver.batcher = self._batcher = PaddedBatcher(None)
        self._taps = None if taps is None else [f"model.{name}.output" for name in taps]

    def update(self, scheduled: Any) -> None:
        """Collects the results of finished requests, and registers the traces of new ones."""
        # NNsight's save() refuses to run at a depth of 0.
        if not getattr(tracer._local, "depth", 0):
            tracer.inc()
        if not self.nnsight_requests.requests:
            tracer._saves().clear()
        self.nnsight_requests.harvest(set(scheduled.finished_req_ids))
        self.nnsight_requests.add(scheduled.scheduled_new_reqs, self.nnsight_persistent_objects)

    def note_shape(self, _: Any, __: Any, inputs: dict[str, Tensor]) -> None:
        """A forward pre-hook that tells the batcher the padded shape of this call."""
        self._batcher.shape = tuple(inputs["input_ids"].shape)  # type: ignore[assignment]

    @contextmanager
    def call(self, rows: list[tuple[str, int]]) -> Iterator[None]:
        """Runs the traces during one call. ``rows`` has each row's request id and token count."""
        self._interleaver.mediators = []
        with self._interleaver, torch.no_grad():
            self.nnsight_requests.scope(self.nnsight_model, rows)
            yield
        self.nnsight_requests.record_saves()

    def after_forward(self, tapped: list[Tensor], logits: Tensor) -> Tensor:
        """Offers the tapped outputs and the logits to the traces, and returns the edited logits."""
        self._batcher.shape = None
        remaining = dict(zip(self._taps or (), tapped, strict=True))
        # All tapped outputs are already computed, so a block may read them in any order.
        while remaining:
            self._fail_untapped_reads()
            name = next(filter(self._interleaver._ready, remaining), min(remaining))
            self._offer(name, remaining.pop(name))
        self._fail_untapped_reads()
        self.nnsight_requests.unflatten(self.nnsight_model)
        return self._provide("logits", logits).clone()

    def after_sampling(self, tokens: list[int], vocabulary: int) -> list[int]:
        """Offers the sampled tokens to the traces, and returns them with any edits."""
        samples = self._provide("samples", torch.tensor(tokens, dtype=torch.int32)[:, None])
        self._fail_untapped_reads()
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
        """Hands a tapped output to the traces that wait for it, and fails any that changes it."""
        waiting, copy = self._interleaver._ready(name), captured.clone()
        offered = self._interleaver.handle(name, copy)
        for mediator in waiting:
            now = self._batcher.narrow(offered, mediator.batch_group)
            was = self._batcher.narrow(captured, mediator.batch_group)
            if not torch.allclose(now, was, rtol=0, atol=0, equal_nan=True):
                _fail(mediator, f"{name} was computed inside a compiled graph, and cannot be set")

    def _fail_untapped_reads(self) -> None:
        """Fails each trace that waits for a module's value which the graphs do not return."""
        if self._taps is None:
            return
        for mediator in self._interleaver.mediators:
            name = mediator.alive and mediator.pending and mediator.pending.provider
            if name and name.rpartition(".")[2] in _MODULE_ATTRIBUTES and name not in self._taps:
                _fail(mediator, f"{name} is inside a compiled graph, and is not among the taps")


def _fail(mediator: Any, cause: str) -> None:
    error = RuntimeError(
        f"{cause}. On Neuron a trace can read and set logits and samples, and read the outputs "
        "that VLLM(..., taps=[...]) declares. For the rest, set VLLM_NEURON_CPU_MODE=1."
    )
    try:
        if mediator.alive:
            # Raising it inside the trace makes the traceback show the user's line.
            mediator.worker.throw(error)
        raise error
    except Exception as raised:
        mediator.exception, mediator.pending = raised, None


class PaddedBatcher(VLLMBatcher):
    """Cuts a trace's tokens out of a padded tensor, and writes the trace's edits back.

    NNsight expects tensors of shape [tokens, ...], while the model's are [batch, width, ...]. A
    call holds either one prompt or one token for each row, so a trace's tokens lie in one row.
    """

    # The (batch, width) of the current call. It is None outside the model, where nothing is padded.
    shape: tuple[int, int] | None = None

    def _narrow_tensor(self, tensor: Tensor, group: list[int]) -> Any:
        if self.shape is None:
            return super()._narrow_tensor(tensor, group)
        (batch, width), (start, size) = self.shape, group
        row = start if width == 1 else 0
        if tensor.ndim > 2 and tensor.shape[:1] == (batch,):
            is_by_head = tensor.ndim == 4 and tensor.shape[1] != width == tensor.shape[2]
            return tensor[row, :, :size].transpose(0, 1) if is_by_head else tensor[row, :size]
        if tensor.shape == (batch, width) and not tensor.is_floating_point():
            return tensor[row, :size]
        return tensor[start : start + size] if tensor.shape[:1] == (batch * width,) else tensor

    def _widen_tensor(self, full: Tensor, group: list[int], edited: Tensor) -> Any:
        if self.shape is None:
            return super()._widen_tensor(full, group, edited)
        merged = full.clone()
        trace_view = self._narrow_tensor(merged, group)
        if trace_view is merged and not torch.equal(full, edited):
            raise ValueError("This tensor is shared by the whole batch, so a trace cannot set it.")
        trace_view.copy_(edited)
        return merged

    def assemble_skip(self, running: Any) -> Any:
        assembled = super().assemble_skip(running)
        if self.shape is None or not isinstance(running, SkipParts):
            return assembled
        return apply(assembled, self._pad, Tensor)

    def _pad(self, tokens: Tensor) -> Tensor:
        assert self.shape is not None
        padded = tokens.new_zeros(self.shape[0] * self.shape[1], *tokens.shape[1:])
        padded[: len(tokens)] = tokens
        return padded.view(*self.shape, *tokens.shape[1:])
