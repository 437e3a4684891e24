"""Hands a checkpoint's tensors to NxDI."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from neuronx_distributed_inference.models import application_base

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.nxdi import eagle, fp8_cache, graph_patches, kv_heads, support
from vllm_neuron.frameworks.nxdi.config import model_class
from vllm_neuron.frameworks.nxdi.eagle import EMBEDDING, HEAD
from vllm_neuron.frameworks.nxdi.unused import Lineage, Origins, Watched
from vllm_neuron.model.architecture import meta_model
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config
from vllm_neuron.model.weights import loader
from vllm_neuron.model.weights.decoder_weights import lazy_tensors, read
from vllm_neuron.model.weights.heap import Trimmer
from vllm_neuron.model.weights.validation import Comparison

# What NxDI puts before the names of the two models in a fused graph.
_DRAFT, _TARGET = "draft_model.", "target_model."


def private_class(spec: GraphSpec) -> Any:
    """Returns a subclass of NxDI's model class that completes and checks the weights it loads.

    Each load gets a new subclass, because NxDI keeps the state of a fused load on the class.
    """
    base = model_class(spec.model.config["model_type"])
    origins: Origins = {}

    def convert(weights: dict[str, Any], config: Any) -> Any:
        is_draft = spec.is_fused and not config.fused_spec_config
        model_spec = spec.for_draft() if is_draft else spec
        if config.neuron_config.is_eagle_draft:
            eagle.complete(weights, spec, support.is_eagle3(spec), config.vocab_size)
        elif load_config(model_spec.model).tie_word_embeddings:
            _complete_tie(weights, config)
        if kv_heads.needs_copies(model_spec):
            kv_heads.copy_heads(weights, model_spec)
        prefix = (_DRAFT if is_draft else _TARGET) if spec.is_fused else ""
        with Lineage(weights, {name: {prefix + name} for name in weights}) as lineage:
            converted = base.convert_hf_to_neuron_state_dict(weights, config)
        origins.update({prefix + name: each for name, each in lineage.origins(converted).items()})
        if support.has_exact_sampler(spec) and not is_draft:  # Not every class supplies this.
            converted.setdefault("rank_util.rank", torch.arange(spec.tp, dtype=torch.int32))
        return converted | fp8_cache.scale_weights(model_spec, config.num_hidden_layers)

    def load_checkpoint(self: Any, *args: Any, **kwargs: Any) -> Watched:
        tensors = base.checkpoint_loader_fn(self, *args, **kwargs)
        return Watched(tensors, origins, refuse_unless_spare)

    @functools.cache
    def comparison(is_draft: bool) -> Comparison:
        checkpoint = spec.draft if is_draft else spec.model
        return Comparison(checkpoint, meta_model(checkpoint), {}, {})

    def refuse_unless_spare(origin: str) -> None:
        is_draft = origin.startswith(_DRAFT)
        name = origin.removeprefix(_DRAFT if is_draft else _TARGET)
        # An input_scale is needed only if activations are quantized too.
        if name.endswith(".input_scale"):
            return
        if not any(map(comparison(is_draft).is_spare, (name, f"model.{name}"))):
            raise UnsupportedError(
                f"{(spec.draft if is_draft else spec.model).path} holds {name}, which NxDI's "
                f"{base.__name__} has no place for. Without it the answers may be wrong. Try "
                "VLLM_NEURON_FRAMEWORK=torch-neuronx. If the class is your own and does not need "
                "the tensor, delete it in convert_hf_to_neuron_state_dict."
            )

    members: dict[str, Any] = {
        "convert_hf_to_neuron_state_dict": staticmethod(convert),
        "checkpoint_loader_fn": load_checkpoint,
    }
    if support.has_additions(spec) or not support.returns_logits(spec):
        members["get_model_wrapper_cls"] = lambda _: functools.partial(graph_patches.Wrapper, spec)
    return type(base.__name__, (base,), members)


def _complete_tie(weights: dict[str, Any], config: Any) -> None:
    """Fills in a tied embedding or head. safetensors keeps only one name, which may be either."""
    if HEAD in weights and not any("embed" in name or "wte" in name for name in weights):
        weights[EMBEDDING] = weights.pop(HEAD)
    # With 8-bit weights we tell NxDI not to tie the two, but a head that stayed float may still be
    # stored only as the embedding.
    if config.neuron_config.quantized and HEAD not in weights and EMBEDDING in weights:
        weights[HEAD] = weights[EMBEDDING].clone()


@contextmanager
def as_floats(spec: GraphSpec) -> Iterator[None]:
    """Within this block, NxDI gets the decoder's float tensors when it reads the part's folders."""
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
