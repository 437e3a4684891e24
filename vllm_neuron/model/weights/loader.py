"""Creates a Hugging Face model without its weights, and then reads them one tensor at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.architecture import from_pretrained, instantiate
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.weights.conversion import converted
from vllm_neuron.model.weights.decoder_weights import lazy_tensors
from vllm_neuron.model.weights.files import is_harmless
from vllm_neuron.model.weights.heap import Trimmer
from vllm_neuron.model.weights.lazy import Lazy, Stored
from vllm_neuron.model.weights.validation import (
    converts_on_load,
    is_quantized,
    respelled,
    unknown_packing,
)


def empty_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Returns the model with its parameters on the meta device, where they take no memory.

    Its buffers, such as RoPE's frequencies, are real.
    """
    with parameters_on_meta():
        return instantiate(checkpoint, dtype)


def parameters_on_meta() -> Any:
    """Returns a context in which new modules get parameters that take no memory."""

    def to_meta(_: Any, name: str, parameter: Any) -> Any:
        if not parameter.is_meta:
            return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    return torch.nn.modules.module.register_module_parameter_registration_hook(to_meta)


def stream(
    model: Any,
    checkpoint: Checkpoint,
    copied: Container[str] = (),
    is_wanted: Callable[[str], bool] = bool,
    added: Mapping[str, Lazy] | None = None,
) -> Iterator[tuple[list[str], Tensor]]:
    """Yields each tensor of the model's state, with all the names that are tied to it.

    ``copied`` names the layers or the parameters that the caller will copy, and not keep. A tensor
    is read only if one of its names ``is_wanted``. ``added`` has those of modules that the
    caller has attached to the model.
    """
    wanted, tied = model.state_dict(keep_vars=True), defaultdict(list)
    for name, tensor in wanted.items():
        tied[id(tensor)].append(name)
    stored = {respelled(name): each for name, each in lazy_tensors(checkpoint).items()}
    stored = converted(model, stored) | dict(added or {})
    # A checkpoint of the base model has no prefix, and one with a head has.
    prefixes = f"{model.base_model_prefix}.", "model."

    def source_of(names: list[str]) -> Lazy | Tensor | None:
        for name in names:
            for prefix in prefixes:
                for spelling in name, prefix + name, name.removeprefix(prefix):
                    if spelling in stored:
                        return stored[spelling]
        own: Tensor = wanted[names[0]]
        return own if not own.is_meta and is_harmless(names[0]) else None

    sources = {names[0]: source_of(names) for names in tied.values()}
    if missing := [name for name, source in sources.items() if source is None]:
        if not checkpoint.is_plain:
            raise _lacking(checkpoint, missing)
        sources = {**_through_transformers(model, checkpoint), **(added or {})}
    trimmer = Trimmer()
    for names in tied.values():
        source, like = sources.pop(names[0]), wanted[names[0]]
        assert source is not None
        if not (names := list(filter(is_wanted, names))):
            continue
        if tuple(source.shape) != like.shape:
            raise UnsupportedError(
                f"{names[0]} is {list(source.shape)} in {checkpoint.path}, and its config.json "
                f"makes it {list(like.shape)}. Use the files of one revision."
            )
        header = source.header() if isinstance(source, Lazy) else source
        if is_quantized(header) and not is_quantized(like) and not is_harmless(names[0]):
            raise unknown_packing(names[0], header, checkpoint.path)
        is_copied = names[0] in copied or names[0].removesuffix(".weight") in copied
        yield names, trimmer.after(_values(source, like.dtype, is_copied))


def fill(
    model: Any,
    checkpoint: Checkpoint,
    is_wanted: Callable[[str], bool] = bool,
    added: Mapping[str, Lazy] | None = None,
) -> Any:
    """Reads the checkpoint's weights into a model from ``empty_model``, and returns the model."""
    for names, tensor in stream(model, checkpoint, (), is_wanted, added):
        parameter = torch.nn.Parameter(tensor, requires_grad=False)
        for name in names:
            owner, _, leaf = name.rpartition(".")
            module = model.get_submodule(owner)
            setattr(module, leaf, parameter if leaf in module._parameters else tensor)
    return model


def _values(source: Lazy | Tensor, dtype: torch.dtype, is_copied: bool) -> Tensor:
    if isinstance(source, Tensor):
        return source.to(dtype)
    if isinstance(source, Stored) and source.header().dtype == dtype:
        if is_copied:
            return source.apart()
        # A view of the mapped file keeps the megabytes around it in memory too, so a small tensor
        # such as a norm's is copied.
        if len(source.shape) > 1:
            return source.mapped()
    return source.read(dtype)


def _through_transformers(model: Any, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Loads all the weights at once, for a model whose own code decides what their names are."""
    model, report = from_pretrained(checkpoint, model.dtype, output_loading_info=True)
    if missing := sorted(set(model.state_dict()) & set(report["missing_keys"])):
        raise _lacking(checkpoint, missing)
    unused = sorted(name for name in report["unexpected_keys"] if not is_harmless(name))
    # A model that does not convert names as it loads was already checked by the audit, which also
    # allows for spare output heads.
    if unused and converts_on_load(model) and checkpoint.task.generates:
        raise UnsupportedError(
            f"{checkpoint.path} holds {unused[0]}, which the model's code has no place for. "
            "Use the code and the config.json that the weights were saved with."
        )
    return dict(model.state_dict())


def _lacking(checkpoint: Checkpoint, missing: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"{checkpoint.path} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
        "Use a whole checkpoint."
    )
