"""Refuses a checkpoint that NxDI would misread. This module needs no Neuron library."""

from __future__ import annotations

import re

import torch

from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.nxdi import eight_bit
from vllm_neuron.frameworks.nxdi.support import registered_class
from vllm_neuron.model.architecture import skeleton
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.comparison import Comparison, compare
from vllm_neuron.model.weights import Tensors, Weights, has_weights

# NxDI's EAGLE draft has no norm before attention, and none after its last layer.
_NOT_IN_EAGLE = re.compile(r"model\.norm\.weight|.*\.input_layernorm\.weight")
# An EAGLE draft may leave these out. It then gets the target's embedding and output head, and a
# bias of zeros.
_OPTIONAL_IN_EAGLE = "model.embed_tokens.weight", "lm_head.weight", "fc.bias"


def check_weights(part: Spec, must_exist: bool, is_eagle: bool) -> None:
    # We cannot know which tensors a user's own class needs, so unused.py checks them later, once
    # NxDI has converted them.
    has_own_class = registered_class(part.model.config["model_type"])
    if eight_bit.is_given(part):  # NxDI then reads no weights from the model's own folder.
        if not has_own_class:
            eight_bit.check(part)
    elif must_exist or has_weights(part.model.path):
        stored = Weights(part.model.path)
        if has_own_class:
            return
        if is_eagle:
            _check_eagle(part.model, stored)
        else:
            compare(part.model, skeleton(part.model), stored, reads_both=False).require_match()


def _check_eagle(draft: Checkpoint, stored: Tensors) -> None:
    model = skeleton(draft)
    wanted = {
        name: tensor  # No two names share a tensor object here, since a draft's head is never tied.
        for name, tensor in model.state_dict().items()
        if not _NOT_IN_EAGLE.fullmatch(name)
    }
    width = model.config.hidden_size
    wanted["fc.weight"] = torch.empty(width, 2 * width, device="meta")
    wanted["fc.bias"] = torch.empty(width, device="meta")
    comparison = Comparison(draft, model, wanted, stored, optional=_OPTIONAL_IN_EAGLE)
    try:
        comparison.require_match()
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{error} The eagle method takes a draft in the format of EAGLE 1 and 2: decoder "
            "layers with no input_layernorm, an fc layer, and no final norm."
        ) from error
