"""Lets NxDI read a multimodal or quantized checkpoint as if it were its decoder's float one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from neuronx_distributed_inference.models import application_base

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.weights import loader
from vllm_neuron.model.weights.decoder_weights import lazy_tensors, read
from vllm_neuron.model.weights.heap import Trimmer


@contextmanager
def as_floats(spec: GraphSpec) -> Iterator[None]:
    """Within this block, NxDI gets the decoder's float tensors when it reads the Spec's folders."""
    checkpoints = spec.model, spec.fused_draft
    ours = {os.path.realpath(each.path): each for each in checkpoints if each and not each.is_plain}
    read_folder, dtype = application_base.load_state_dict, getattr(torch, spec.dtype)

    def load_state_dict(folder: str) -> Any:
        if not (checkpoint := ours.get(os.path.realpath(folder))):
            return read_folder(folder)
        tensors, trimmer = lazy_tensors(checkpoint), Trimmer()
        return {name: trimmer.after(read(tensor, dtype)) for name, tensor in tensors.items()}

    with mock.patch.object(application_base, "load_state_dict", load_state_dict):
        yield


def for_quantizing(base: Any, checkpoint: Checkpoint) -> Any:
    """Returns the NxDI class whose ``save_quantized_state_dict`` can read the checkpoint."""
    if checkpoint.is_plain:
        return base

    def load_hf_model(*_: Any, **__: Any) -> Any:
        # NxDI loads a float checkpoint in float32 too, so both give the same 8-bit weights.
        return loader.fill(loader.empty_model(checkpoint, torch.float32), checkpoint)

    return type(base.__name__, (base,), {"load_hf_model": staticmethod(load_hf_model)})
