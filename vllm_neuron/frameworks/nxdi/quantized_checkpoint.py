"""Checks the 8-bit checkpoint that NxDI reads from ``quantized_checkpoints_path``."""

from __future__ import annotations

import re
from pathlib import Path

import torch

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.architecture import meta_model, projections
from vllm_neuron.model.weights.files import Weights, read_pickled
from vllm_neuron.model.weights.validation import Comparison, dtype_name, is_quantized, layouts

PATH_KEY = "quantized_checkpoints_path"
_DTYPES = {"int8": torch.int8, "f8e4m3": torch.float8_e4m3fn}
_CODE_OF_240 = 0x77  # Without its sign bit. The chip reads any larger code as infinity or NaN.
_REMEDY = (
    f"Remove {PATH_KEY} or name an empty folder, "
    "and the model's float weights are quantized for you."
)


def is_given(spec: GraphSpec) -> bool:
    """Whether the user supplied an 8-bit checkpoint.

    If the path names a missing or empty folder, we fill it by quantizing the float weights.
    """
    named = spec.overrides.get(PATH_KEY)
    if not spec.overrides.get("quantized") or not named:
        return False
    return Path(named).is_file() or any(Path(named).glob("*"))


def check(spec: GraphSpec) -> None:
    """Raises UnsupportedError if the 8-bit checkpoint does not fit the model and the overrides."""
    path = str(spec.overrides[PATH_KEY])
    tensors = read_pickled(Path(path)) if Path(path).is_file() else Weights(path)
    if any("._packed_params." in name for name in tensors):
        return  # These are PyTorch's packed layers, whose weights NxD checks as it unpacks them.
    stored = {
        re.sub(r"\.weight_scale$", ".scale", name.removeprefix("model.")): tensor
        for name, tensor in tensors.items()
        if tensor is not None
    }
    model = meta_model(spec.model)
    wanted = dict(layouts(model, loads_with_transformers_5=False)[0])
    for layer in *projections(model), "lm_head":
        name = layer.removeprefix("model.")
        weight = stored.get(f"{name}.weight")
        if weight is None and name == "lm_head" and model.config.tie_word_embeddings:
            weight = stored.get("embed_tokens.weight")
        if weight is None:
            continue  # The comparison below reports the missing weight.
        if fault := _fault(spec, name, weight, stored.get(f"{name}.scale")):
            raise UnsupportedError(f"In {PATH_KEY} ({path}), {name}.weight {fault}. {_REMEDY}")
        if is_quantized(weight):
            # This makes a new tensor object, so that an 8-bit head is no longer tied to the float
            # embedding.
            wanted[f"{layer}.weight"] = wanted[f"{layer}.weight"].detach().to(weight.dtype)
            del stored[f"{name}.scale"]
            # An input_scale is optional. NxDI needs it only if activations are quantized too.
            stored.pop(f"{name}.input_scale", None)
    Comparison(spec.model, model, wanted, stored).require_match(path)


def _fault(
    spec: GraphSpec, layer: str, weight: torch.Tensor, scale: torch.Tensor | None
) -> str | None:
    """Says why NxDI cannot read one linear layer with these overrides, or returns None."""
    kept_float = spec.overrides.get("modules_to_not_convert") or ()
    # NxDI matches each entry as a substring of its own module names. In attention, those have one
    # more level than Hugging Face's.
    attention = r"qkv_proj.Wqkv" if spec.overrides.get("fused_qkv") else r"qkv_proj.\g<0>"
    nxdi_name = re.sub(r"[qkv]_proj$", attention, layer.replace("o_proj", "o_proj.o_proj"))
    stays_float = any(each in nxdi_name for each in kept_float)
    stored_as = f"is stored as {dtype_name(weight)}"
    if not is_quantized(weight):
        return None if stays_float else f"{stored_as}, and NxDI expects 8-bit weights there"
    if stays_float:
        return f"{stored_as}, but modules_to_not_convert says that it is a float weight"
    dtype = spec.overrides.get("quantization_dtype", "int8")
    if weight.dtype != _DTYPES.get(dtype, weight.dtype):
        return f"{stored_as}, but quantization_dtype is {dtype}"
    is_e4m3 = weight.dtype == torch.float8_e4m3fn
    if is_e4m3 and (weight.view(torch.uint8) & 0x7F).max() > _CODE_OF_240:
        return "has FP8 values above 240, which a GPU can hold and these chips cannot"
    if scale is None:
        return f"{stored_as} with no scale"
    kind = spec.overrides.get("quantization_type", "per_tensor_symmetric")
    needed = {"per_tensor_symmetric": 1, "per_channel_symmetric": len(weight)}.get(kind)
    if needed not in (None, scale.numel()):
        return f"has {scale.numel()} scales, but quantization_type {kind} needs {needed}"
    return None
