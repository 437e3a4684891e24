"""Creates a model without its weights, and then reads them one tensor at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.architecture import auto_class, instantiate
from vllm_neuron.model.comparison import converts_on_load
from vllm_neuron.model.config import load_config
from vllm_neuron.model.weights import Weights, is_harmless


def hollow(spec: Spec) -> Any:
    """Returns the model with its parameters on the meta device, where they take no memory.

    Its buffers, such as RoPE's frequencies, are real.
    """

    def to_meta(_: Any, name: str, parameter: Any) -> Any:
        if not parameter.is_meta:
            return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return instantiate(spec.model, getattr(torch, spec.dtype))


def stream(
    model: Any, spec: Spec, copied: Container[str] = ()
) -> Iterator[tuple[list[str], Tensor]]:
    """Yields each tensor of the model's state, with all the names that are tied to it.

    ``copied`` names the layers whose tensors the caller will copy, and not keep.
    """
    wanted, tied = model.state_dict(keep_vars=True), defaultdict(list)
    for name, tensor in wanted.items():
        tied[id(tensor)].append(name)
    stored: Any = Weights(spec.model.path)
    prefix = f"{model.base_model_prefix}."

    def spelling(names: list[str]) -> str | None:
        spellings = (
            each for name in names for each in (name, prefix + name, name.removeprefix(prefix))
        )
        return next((each for each in spellings if each in stored), None)

    if not all(map(spelling, tied.values())):
        stored = _converted(spec, set(wanted))
    is_mapped = isinstance(stored, Weights)
    for names in tied.values():
        name = str(spelling(names))
        tensor, like = stored.apart(name) if is_mapped else stored[name], wanted[names[0]]
        if tensor.shape != like.shape:
            raise UnsupportedError(
                f"{names[0]} is {list(tensor.shape)} in {spec.model.path}, and its config.json "
                f"makes it {list(like.shape)}. Use the files of one revision."
            )
        is_copied = tensor.dtype != like.dtype or names[0].removesuffix(".weight") in copied
        if is_mapped and not is_copied:
            # A view of the mapped file keeps the megabytes around it in memory too, so a small
            # tensor such as a norm's is copied.
            tensor = stored[name] if tensor.dim() > 1 else tensor.clone()
        yield names, tensor.to(like.dtype)


def fill(model: Any, spec: Spec) -> Any:
    """Reads the checkpoint's weights into a model from ``hollow``, and returns the model."""
    for names, tensor in stream(model, spec):
        parameter = torch.nn.Parameter(tensor, requires_grad=False)
        for name in names:
            owner, _, leaf = name.rpartition(".")
            module = model.get_submodule(owner)
            setattr(module, leaf, parameter if leaf in module._parameters else tensor)
    return model


def _converted(spec: Spec, wanted: set[str]) -> dict[str, Tensor]:
    """Loads the weights through transformers, for a checkpoint whose names are not the model's."""
    model, report = auto_class(spec.model).from_pretrained(
        spec.model.path,
        config=load_config(spec.model),
        torch_dtype=getattr(torch, spec.dtype),
        trust_remote_code=spec.model.trust_remote_code,
        attn_implementation="eager",
        output_loading_info=True,
    )
    if missing := sorted(wanted & set(report["missing_keys"])):
        raise UnsupportedError(
            f"{spec.model.path} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "Use a whole checkpoint."
        )
    unused = sorted(name for name in report["unexpected_keys"] if not is_harmless(name))
    # A model that does not convert names as it loads was already checked by the audit, which also
    # allows for spare output heads.
    if unused and converts_on_load(model) and spec.task.generates:
        raise UnsupportedError(
            f"{spec.model.path} holds {unused[0]}, which the model's code has no place for. "
            "Use the code and the config.json that the weights were saved with."
        )
    return dict(model.state_dict())
