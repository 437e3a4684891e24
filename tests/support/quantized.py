"""Tiny checkpoints in each stored format, with the float model that each one stands for.

compressed-tensors packs its own formats, vLLM's helpers pack AWQ's and GPTQ's words, and
transformers unpacks MXFP4. So none of the references comes from the code under test.
"""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

from tests.support.models import Model
from vllm_neuron.settings.checkpoint import read_checkpoint

FP8 = torch.float8_e4m3fn
LINEAR = re.compile(r"(?!.*vis(ion|ual)).*(_proj|\.w[123])\.weight")
BLOCK = [24, 40]  # It divides none of the tiny models' sizes, so the last tiles are cut.


class Stored(Model):
    """A Model whose folder is read as the product reads it."""

    @property
    def checkpoint(self):
        return read_checkpoint(self.path)


def scales(shape, weight, top):
    """Scales that all differ, and with which the codes reach about ``top``."""
    return weight.abs().max() / top * (1 + torch.rand(shape))


def fp8(weight, block=None, name="weight_scale_inv", extra="activation_scale"):
    if block:
        grid = [-(-size // side) for size, side in zip(weight.shape, block, strict=True)]
        scale = scales(grid, weight, 448)
        spread = torch.kron(scale, torch.ones(block))[: len(weight), : weight.shape[1]]
    else:
        spread = scale = scales((), weight, 448)
    codes = (weight / spread).to(FP8)
    return {"weight": codes, name: scale, extra: torch.rand(())}, codes.float() * spread


@torch.compiler.set_stance("force_eager")  # The library would spend half a minute compiling.
def compressed(weight, layout, is_shuffled=False, **settings):
    import compressed_tensors.quantization as library
    from compressed_tensors.compressors import ModelCompressor

    layer = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    layer.weight.copy_(weight)
    model = torch.nn.Sequential(layer)
    config = library.QuantizationConfig(**compressed_config(layout, **settings))
    config.quantization_status = library.QuantizationStatus.INITIALIZED
    library.apply_quantization_config(model, config)
    arguments = layer.quantization_scheme.weights
    top = {("float", 8): 448, ("float", 4): 6}.get(
        (arguments.type, arguments.num_bits), 2 ** (arguments.num_bits - 1)
    )
    scale = scales(layer.weight_scale.shape, weight, top)
    if (overall := getattr(layer, "weight_global_scale", None)) is not None:
        overall.data = (200 / scale.max()).reshape(1)
        scale = (scale * overall).to(FP8).float()
    elif layout.startswith("mxfp4"):
        scale = torch.exp2(scale.log2().floor() + torch.randint(2, scale.shape))
    layer.weight_scale.data = scale
    zero = getattr(layer, "weight_zero_point", None)
    if zero is not None:
        drawn = torch.randint(-3, 4, zero.shape) * (not arguments.symmetric)
        zero.data = drawn.to(zero.dtype)
    order = {}
    if is_shuffled:
        groups = (torch.randperm(weight.shape[1]) // arguments.group_size).int()
        layer.weight_g_idx = torch.nn.Parameter(groups, requires_grad=False)
        order = {"g_idx": groups}
    exact = library.fake_quantize(weight, scale, zero, arguments, global_scale=overall, **order)
    ModelCompressor.from_pretrained_model(model, quantization_format=layout).compress_model(model)
    return dict(layer.state_dict()), exact


def compressed_config(layout, is_shuffled=False, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
    }


NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": "torch.float8_e4m3fn"}


def modelopt_nvfp4(weight):
    """ModelOpt stores the codes of compressed-tensors, with the reciprocal of its overall scale."""
    parts, exact = compressed(weight, "nvfp4-pack-quantized", **NVFP4)
    return {
        "weight": parts["weight_packed"],
        "weight_scale": parts["weight_scale"],
        "weight_scale_2": 1 / parts["weight_global_scale"][0],
        "input_scale": torch.rand(()),
    }, exact


def modelopt_mixed(weight):
    if len(weight) > weight.shape[1]:
        return modelopt_nvfp4(weight)
    return fp8(weight, name="weight_scale", extra="input_scale")


def by_input(weight, method, bits=4, group_size=32, is_shuffled=False, zero_offset=0):
    from vllm.model_executor.layers.quantization.utils import quant_utils

    outputs, inputs = weight.shape
    size, top = group_size if group_size > 0 else inputs, 2**bits - 1
    groups = (torch.randperm(inputs) if is_shuffled else torch.arange(inputs)) // size
    count = -(-inputs // size)
    scale = scales((count, outputs), weight, top / 2).half()
    zeros = torch.randint(top // 2, top // 2 + 2, scale.shape)
    zeros[0, 0] = 0  # GPTQ's first format stores this as the largest code.
    codes = (weight.T / scale[groups] + zeros[groups]).round().clamp(0, top).int()
    exact = ((codes - zeros[groups]) * scale[groups].float()).T
    if method == "awq":
        pack = quant_utils.awq_pack
        words, zeros = pack(codes, bits, inputs, outputs), pack(zeros, bits, count, outputs)
        return {"qweight": words, "qzeros": zeros, "scales": scale}, exact
    return {
        "qweight": quant_utils.pack_rows(codes, bits, inputs, outputs),
        "qzeros": quant_utils.pack_cols((zeros - zero_offset) & top, bits, count, outputs),
        "scales": scale,
        "g_idx": groups.int(),
        "bias": torch.zeros(outputs).half(),  # AutoGPTQ adds this to a layer that has none.
    }, exact


def _compressed(layout, **settings):
    return partial(compressed, layout=layout, **settings), compressed_config(layout, **settings)


def _gptq(layout="gptq", bits=4, group_size=32, desc_act=False):
    settings = {"bits": bits, "group_size": group_size}
    offset = int(layout == "gptq")
    pack = partial(by_input, method="gptq", is_shuffled=desc_act, zero_offset=offset, **settings)
    described = {"quant_method": "gptq", "checkpoint_format": layout, "desc_act": desc_act}
    return pack, described | settings | {"sym": False}


def _auto_round(packing, pack, **settings):
    described = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    return pack, described | {"bits": 4, "group_size": 32, "sym": False} | settings


def auto_round_mixed(weight, zero_offset):
    """The inputs of down_proj end in a part of a group, and attention's k and v stay in floats."""
    if len(weight) == 32:
        return {"weight": weight}, weight
    own = {"bits": 8, "group_size": 64} if weight.shape[1] == 96 else {}
    parts, exact = by_input(weight, "gptq", zero_offset=zero_offset, **own)
    return {role: parts[role] for role in ("qweight", "qzeros", "scales")}, exact


def mxfp8(weight):
    exponents = torch.randint(118, 122, (len(weight), weight.shape[1] // 32), dtype=torch.uint8)
    spread = (2.0 ** (exponents.int() - 127)).repeat_interleave(32, 1)
    codes = (weight / spread).clamp(-448, 448).to(FP8)
    return {"weight": codes, "weight_scale": exponents}, codes.float() * spread


_MIXED = {
    "block_name_to_quantize": "model.layers",
    "extra_config": {
        ".*down_proj": {"bits": 8, "group_size": 64},
        ".*[kv]_proj": {"bits": 16, "data_type": "float"},
        "lm_head": {"bits": 4, "group_size": 32, "act_bits": 16, "super_bits": None},
    },
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
_FLOAT8, _INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}
_GROUPS = {"strategy": "group", "group_size": 32}
_FP8_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}
# By name: what turns a weight into its stored tensors and their value, and the quantization_config.
FORMATS = {
    "fp8-tensor": (fp8, _FP8 | {"weight_block_size": None}),
    "fp8-block": (partial(fp8, block=BLOCK), _FP8 | {"weight_block_size": BLOCK}),
    "fp8-even-block": (partial(fp8, block=[16, 32]), _FP8 | {"weight_block_size": [16, 32]}),
    "modelopt-fp8": (
        partial(fp8, name="weight_scale", extra="input_scale"),
        {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}},
    ),
    "modelopt-nvfp4": (
        modelopt_nvfp4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_scheme": _FP8_CACHE},
    ),
    "modelopt-mixed": (
        modelopt_mixed,
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4"}},
        },
    ),
    "ct-fp8-tensor": _compressed("float-quantized", **_FLOAT8, strategy="tensor"),
    "ct-fp8-channel": _compressed("float-quantized", **_FLOAT8, strategy="channel"),
    "ct-fp8-block": _compressed(
        "float-quantized", **_FLOAT8, strategy="block", block_structure=[16, 32]
    ),
    "ct-int8": _compressed("int-quantized", num_bits=8, strategy="channel"),
    "ct-int8-zeros": _compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
    "ct-w4": _compressed("pack-quantized", **_INT4, **_GROUPS),
    "ct-w4-zeros": _compressed("pack-quantized", **_INT4, **_GROUPS, symmetric=False),
    "ct-w4-shuffled": _compressed("pack-quantized", **_INT4, **_GROUPS, is_shuffled=True),
    "ct-w8": _compressed("pack-quantized", num_bits=8, strategy="channel"),
    "ct-nvfp4": _compressed("nvfp4-pack-quantized", **NVFP4),
    "ct-mxfp4": _compressed(
        "mxfp4-pack-quantized", type="float", num_bits=4, scale_dtype="torch.uint8", **_GROUPS
    ),
    "awq": (
        partial(by_input, method="awq"),
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True},
    ),
    "gptq": _gptq(),
    "gptq-desc-act": _gptq(desc_act=True),
    "gptq-v2": _gptq("gptq_v2", group_size=64),
    "gptq-8": _gptq(bits=8, group_size=-1),
    "gptq-2": _gptq(bits=2),
    "auto-round": _auto_round("auto_round", partial(auto_round_mixed, zero_offset=0), **_MIXED),
    "auto-round-gptq": _auto_round(
        "auto_round:auto_gptq", partial(auto_round_mixed, zero_offset=1), **_MIXED
    ),
    "auto-round-awq": _auto_round("auto_round:auto_awq", partial(by_input, method="awq")),
    "auto-round-fp8": _auto_round(
        None, partial(fp8, block=BLOCK), bits=8, data_type="fp", group_size=BLOCK
    ),
    "auto-round-mxfp8": _auto_round("auto_round:llm_compressor", mxfp8, bits=8, data_type="mx_fp"),
}


def tensors_of(folder):
    return safetensors.torch.load(Path(folder, "model.safetensors").read_bytes())


def rewritten(model, folder, tensors, described=None):
    """A copy of the model's folder with these tensors, and this description of their format."""
    shutil.copytree(model.path, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {name: each.contiguous().clone() for name, each in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if described and "quantization" in described:
        (folder / "hf_quant_config.json").write_text(json.dumps(described))
    elif described:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": described}))
    return folder


def pair(model, folder, packed, exact, described):
    """The checkpoint of ``packed``, with Hugging Face's model of ``exact`` as its reference."""
    floats = rewritten(model, folder.with_name(f"{folder.name}-float"), exact)
    hf = type(model.hf).from_pretrained(floats, attn_implementation="eager")
    stored = Stored(rewritten(model, folder, packed, described), hf)
    stored.floats = Stored(floats, hf)
    return stored


def quantize(tensors, name, layers=LINEAR):
    """The tensors in the format ``name``, and the floats that they stand for."""
    torch.manual_seed(0)
    packed, exact = dict(tensors), dict(tensors)
    for key in filter(layers.fullmatch, tensors):
        parts, exact[key] = FORMATS[name][0](packed.pop(key))
        layer = key.removesuffix("weight")
        packed = {layer + role: each for role, each in parts.items()} | packed
    return packed, exact


def quantized(model, name, folder, layers=LINEAR):
    return pair(model, folder, *quantize(tensors_of(model.path), name, layers), FORMATS[name][1])


def with_mxfp4_experts(tensors):
    """gpt-oss's tensors with random MXFP4 for its experts, and the floats that they stand for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    packed, exact = dict(tensors), dict(tensors)
    for name in [name for name in exact if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        least = 124 + int(exact[name].float().std().log2())  # The weights keep about their size.
        grid = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        exponents = torch.randint(least, least + 3, grid, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": exponents}
        exact[name] = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32)
    return packed, exact


def in_mxfp4(model, folder):
    packed, exact = with_mxfp4_experts(tensors_of(model.path))
    return pair(model, folder, packed, exact, {"quant_method": "mxfp4"})
