"""Refuses a checkpoint that a framework would misread, before anything is compiled.

AWS's libraries drop the tensors that they do not know, and cast the others to the model's type, so
a checkpoint that does not fit its config.json would load and answer nonsense. This package needs no
Neuron library, and runs in vLLM's process.
"""

from __future__ import annotations

import re
from pathlib import Path

import torch

from vllm_neuron.device.spec import NXDI, STATIC, TNX, Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks import installed
from vllm_neuron.frameworks.nxdi import eight_bit
from vllm_neuron.frameworks.nxdi.support import registered_class
from vllm_neuron.model import peft
from vllm_neuron.model.architecture import skeleton
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.comparison import Comparison, converts_on_load, layouts
from vllm_neuron.model.weights import Tensors, Weights, has_weights, split_weights

# NxDI's EAGLE draft has no norm before attention, and none after its last layer.
_NOT_IN_EAGLE = re.compile(r"model\.norm\.weight|.*\.input_layernorm\.weight")
# What a draft may leave out. It gets the target's embedding and head, and a bias of zeros.
_OPTIONAL_IN_EAGLE = "model.embed_tokens.weight", "lm_head.weight", "fc.bias"


def audit(spec: Spec, will_load: bool = True) -> None:
    """Check the target, its draft and its preloaded adapters, which are all in local folders.

    Compiling alone needs no weights, so a folder may lack them unless ``will_load`` is set.
    """

    def check(part: Spec, is_eagle: bool = False) -> None:
        # A build by AWS's own backend may hold its weights itself.
        if has_weights(part.model.path) or (will_load and not part.adopted):
            _check_float(part, is_eagle)

    if eight_bit.is_given(spec):  # NxDI then reads no weights from the model's own folder.
        if not _has_own_class(spec):
            eight_bit.check(spec)
    else:
        check(spec)
    if spec.speculation and spec.speculation.draft:
        check(spec.for_draft(), is_eagle=spec.speculation.method == "eagle")
    if spec.lora:
        for path in spec.lora.preloaded.values():
            if Path(path).is_dir():
                peft.read_adapter(
                    path, peft.adaptable(spec.model, spec.lora_modules), spec.lora.max_rank
                )


def _check_float(spec: Spec, is_eagle: bool) -> None:
    checkpoint = spec.model
    split = split_weights(checkpoint.path) if spec.framework == TNX else None
    stored = split or Weights(checkpoint.path)
    if _has_own_class(spec):
        return  # Only the class knows its tensors. They are checked when NxDI has converted them.
    if is_eagle:
        _check_eagle(checkpoint, stored)
        return
    model = skeleton(checkpoint)
    is_new = spec.framework == STATIC and _loads_with_transformers_5()
    comparisons = [Comparison(checkpoint, model, each, stored) for each in layouts(model, is_new)]
    closest = min(comparisons, key=lambda each: len(each.missing))
    if closest.missing and spec.framework == STATIC and converts_on_load(model):
        return  # The model's code may find them under other names, and is checked when it has.
    closest.require_match()


def _check_eagle(draft: Checkpoint, stored: Tensors) -> None:
    model = skeleton(draft)
    wanted = {
        name: tensor  # Each is an object of its own, since a draft's head is never tied.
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


def _has_own_class(spec: Spec) -> bool:
    return spec.framework == NXDI and bool(registered_class(spec.model.config["model_type"]))


def _loads_with_transformers_5() -> bool:
    """The framework's interpreter may have another release than this process."""
    return (installed.current().release("transformers") or (4, 0)) >= (5, 0)
