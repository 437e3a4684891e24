"""Refuses a checkpoint that NxDI would misread. This module needs no Neuron library."""

from __future__ import annotations

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.nxdi import eagle, fp8_cache, quantized_checkpoint
from vllm_neuron.frameworks.nxdi.support import registered_class
from vllm_neuron.model.architecture import meta_model
from vllm_neuron.model.weights.decoder_weights import headers
from vllm_neuron.model.weights.files import has_weights
from vllm_neuron.model.weights.validation import compare


def check_weights(part: GraphSpec, must_exist: bool, eagle_method: str | None) -> None:
    fp8_cache.check_scales(part)
    # We cannot know which tensors a user's own class needs, so unused.py checks them later, once
    # NxDI has converted them.
    has_own_class = registered_class(part.model.config["model_type"])
    if quantized_checkpoint.is_given(
        part
    ):  # NxDI then reads no weights from the model's own folder.
        if not has_own_class:
            quantized_checkpoint.check(part)
    elif must_exist or has_weights(part.model.path):
        stored = headers(part.model)
        if has_own_class:
            return
        if eagle_method:
            eagle.check(part.model, stored, eagle_method == "eagle3")
        else:
            compare(part.model, meta_model(part.model), stored, reads_both=False).require_match()
