"""Published checkpoints, each with the sizes in which it differs from its class's defaults.

docs/models.md lists what `plan` makes of them. Each model type and each stored format here also has
a tiny checkpoint that the tests compare with Hugging Face.
"""

import functools
import json
import tempfile
from pathlib import Path

from vllm_neuron.cli.plan import Request, reading
from vllm_neuron.cli.plan.line import Line
from vllm_neuron.cli.plan.options import Sizer
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.machine.instances import INSTANCES
from vllm_neuron.settings.paging import HOST_SHARE

SIZES = {"max_model_len": 4096, "max_num_seqs": 8}
_NAMES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}


def text_config(model_type, *sizes, **others):
    sizes = dict(zip(_NAMES.split(), sizes, strict=False))
    return {"model_type": model_type, "max_position_embeddings": 32768, **sizes, **others}


def _with_vision(model_type, text, **tower):
    return {"model_type": model_type, "text_config": text, "vision_config": tower}


_LLAMA_70B = text_config("llama", 8192, 28672, 80, 64, 8, vocab_size=128256)
_QWEN_27B = _with_vision(
    "qwen3_5", text_config("qwen3_5_text", 5120, 17408, 64, 24, 4, linear_num_value_heads=48)
)
_GEMMA_4 = {
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "hidden_size_per_layer_input": 0,
    "moe_intermediate_size": 704,
    "num_experts": 128,
    "num_global_key_value_heads": 2,
    "top_k_experts": 8,
}
_SIGLIP = dict(zip(_NAMES.split(), (1152, 4304, 27, 16), strict=False))
_SIGLIP |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
_DEEPSEEK = {"first_k_dense_replace": 1, "moe_intermediate_size": 1408, "num_experts_per_tok": 6}
_NEMOTRON = {
    "hidden_size": 2688,
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "MEMEMEME",
    "mamba_num_heads": 64,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_routed_experts": 128,
    "num_key_value_heads": 2,
}
CHECKPOINTS = {
    "meta-llama/Llama-3.2-1B": text_config(
        "llama", 2048, 8192, 16, 32, 8, vocab_size=128256, tie_word_embeddings=True
    ),
    "meta-llama/Llama-3.1-8B": text_config("llama", 4096, 14336, 32, 32, 8, vocab_size=128256),
    "meta-llama/Llama-3.1-70B-Instruct": _LLAMA_70B,
    "meta-llama/Llama-4-Scout-17B-16E": _with_vision(
        "llama4", text_config("llama4_text", rope_scaling={"rope_type": "linear", "factor": 16.0})
    ),
    "mistralai/Mixtral-8x7B-v0.1": text_config("mixtral", 4096, 14336, 32, 32, 8, vocab_size=32000),
    "mistralai/Devstral-Small-2-24B-Instruct-2512": _with_vision(
        "mistral3", text_config("ministral3", 5120, 32768, 40)
    )
    | {"quantization_config": {"quant_method": "fp8"}},
    "Qwen/Qwen3-8B": text_config("qwen3", 4096, 12288, 36, 32, 8),
    "Qwen/Qwen3-32B-FP8": text_config("qwen3", 5120, 25600, 64, 64, 8) | FP8,
    "Qwen/Qwen3-30B-A3B": text_config(
        "qwen3_moe", 2048, 6144, 48, 32, 4, head_dim=128, norm_topk_prob=True, num_experts=128
    ),
    "Qwen/Qwen3-Next-80B-A3B-Thinking": text_config("qwen3_next"),
    "Qwen/Qwen3.5-27B": _QWEN_27B,
    "Qwen/Qwen3.5-35B-A3B": _with_vision("qwen3_5_moe", text_config("qwen3_5_moe_text")),
    "nvidia/Qwen3.6-27B-NVFP4": _QWEN_27B | NVFP4,
    "google/gemma-3-27b-it": _with_vision(
        "gemma3",
        text_config("gemma3_text", 5376, 21504, 62, 32, 16, head_dim=128, sliding_window=1024),
        **_SIGLIP,
    ),
    "google/gemma-4-26B-A4B": _with_vision(
        "gemma4", text_config("gemma4_text", 2816, 2112, 30, 16, 8, **_GEMMA_4)
    ),
    "openai/gpt-oss-20b": text_config("gpt_oss", num_hidden_layers=24, num_local_experts=32)
    | MXFP4,
    "openai/gpt-oss-120b": text_config("gpt_oss") | MXFP4,
    "deepseek-ai/DeepSeek-V2-Lite": text_config(
        "deepseek_v2", 2048, 10944, 27, 16, 16, q_lora_rank=None, **_DEEPSEEK
    ),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": text_config("nemotron_h", **_NEMOTRON),
    "ibm-granite/granite-3.3-8b-instruct": text_config(
        "granite", 4096, 12800, 40, 32, 8, vocab_size=49159, tie_word_embeddings=True
    ),
    "microsoft/Phi-4-mini-instruct": text_config(
        "phi3", 3072, 8192, 32, 24, 8, vocab_size=200064, tie_word_embeddings=True
    ),
}
_GEMMA_4_TOWER = dict(zip(_NAMES.split(), (1152, 4304, 27, 16, 16), strict=True), head_dim=72)
_LLAMA_4_TOWER = {"hidden_size": 1408, "image_size": 336, "vision_output_dim": 4096}
# A checkpoint for each way in which a tower's graphs are sized.
TOWERS = {
    "Qwen3.5": _QWEN_27B,
    "Qwen2.5-VL": _with_vision("qwen2_5_vl", text_config("qwen2_5_vl_text"), hidden_size=1280),
    "Gemma 4 26B": CHECKPOINTS["google/gemma-4-26B-A4B"] | {"vision_config": _GEMMA_4_TOWER},
    "Llama 4": CHECKPOINTS["meta-llama/Llama-4-Scout-17B-16E"] | {"vision_config": _LLAMA_4_TOWER},
    "Mistral 3": _with_vision("mistral3", text_config("mistral"), image_size=1540, patch_size=14),
    "Qwen3-ASR": {
        "model_type": "qwen3_asr",
        "text_config": text_config("qwen3"),
        "audio_config": {},
    },
}


@functools.cache
def smallest(name):
    """The smallest instance that holds the model in 16 bits, and `plan`'s option for it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CHECKPOINTS[name]))
        # Without this file, a model's vision tower is neither served nor counted.
        Path(folder, "preprocessor_config.json").write_text("{}")
        sizer = Sizer(reading.read(Line(folder, SIZES)), Request(2048, 0, 256))
        for instance in (each for each in INSTANCES if each.startswith("inf2") or "32" in each):
            machine = INSTANCES[instance]
            for option in map(sizer.sizes, machine.degrees):
                weights = option.weight_bytes_per_core * option.tensor_parallel_size
                if option.is_whole and weights <= HOST_SHARE * (machine.host_gib << 30):
                    return instance, vars(option)
    raise AssertionError(f"{name} fits on no instance.")


def rows():
    for name in CHECKPOINTS:
        instance, option = smallest(name)
        cores = option["tensor_parallel_size"]
        yield (
            name,
            "NxDI" if option["framework"] == NXDI else "static graphs",
            instance,
            str(cores),
            f"{option['weight_bytes_per_core'] * cores / 2**30:.0f}",
        )
