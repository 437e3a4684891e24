"""Peak host memory while a build's weights load, over the size of the loaded weights."""

from __future__ import annotations

import functools
import json
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks import harness
from tests.support import sdk
from vllm_neuron.builds.loader import BuildLoader, LoadOptions
from vllm_neuron.device.spec import Spec
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.settings.checkpoint import download, read_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The random models have these sizes, which make about half a GiB in 16 bits.
SIZES = {
    "vocab_size": 8192,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
}
EXPERTS = {"num_experts": 16, "moe_intermediate_size": 256, "num_experts_per_tok": 2}
# Every token takes every expert, so that rounding cannot change a random router's choice.
OSS_EXPERTS = {"num_local_experts": 16, "intermediate_size": 256, "num_experts_per_tok": 16}
VISION = {"hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 16}
# By name: the model_type, its other settings, and the format of tests/support/quantized.py.
KINDS: dict[str, tuple[str, dict[str, Any], str | None]] = {
    "Float": ("llama", {}, None),
    "Text half of LLaVA": ("llava", {}, None),
    "FP8 by block": ("llama", {}, "fp8-even-block"),
    "compressed-tensors, 4 bits": ("llama", {}, "ct-w4"),
    "NVFP4": ("llama", {}, "modelopt-nvfp4"),
    "AWQ": ("llama", {}, "awq"),
    "GPTQ with desc_act": ("llama", {}, "gptq-desc-act"),
    "Separate experts": ("qwen3_moe", EXPERTS, None),
    "Separate experts in FP8": ("qwen3_moe", EXPERTS, "fp8-even-block"),
    "MXFP4 experts": ("gpt_oss", OSS_EXPERTS, "mxfp4"),
}


def write(kind: str, folder: Path) -> None:
    """Writes a random checkpoint of that kind."""
    import safetensors.torch
    import torch
    import transformers

    from tests.support import quantized

    model_type, changes, stored = KINDS[kind]
    if model_type == "llava":
        config = transformers.LlavaConfig(text_config=SIZES, vision_config=VISION)
        maker = transformers.AutoModelForImageTextToText
    else:
        config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
        maker = transformers.AutoModelForCausalLM
    maker.from_config(config, torch_dtype=torch.bfloat16).save_pretrained(folder)
    if not stored:
        return
    tensors = quantized.tensors_of(folder)
    if stored == "mxfp4":
        packed, described = quantized.with_mxfp4_experts(tensors)[0], {"quant_method": stored}
    else:
        packed, described = {}, quantized.FORMATS[stored][1]
        for name, tensor in tensors.items():
            is_linear = quantized.LINEAR.fullmatch(name)
            packed |= quantized.quantize({name: tensor.float() if is_linear else tensor}, stored)[0]
    packed = {name: each.contiguous() for name, each in packed.items()}
    safetensors.torch.save_file(packed, folder / "model.safetensors")
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"quantization_config": described}))


def prepare(kind: str, framework: str, folder: Path, cache: Path) -> list[Spec]:
    """Gets the checkpoint, builds it for one core and for two, and returns both Specs."""
    sdk.require_model_builder()  # Beside vLLM 0.35, this puts the stand-in in this process.
    if kind in KINDS:
        write(kind, folder)
    model = download(read_checkpoint(str(folder) if kind in KINDS else kind))
    specs = [Spec(framework, model, "bfloat16", max_len=16, slots=1, tp=tp) for tp in (1, 2)]
    for spec in specs:
        with closing(BuildLoader(LoadOptions(cache))) as loader:
            loader.build(spec)
    return specs


def growth(spec: Spec, cache: Path) -> tuple[int, int, float]:
    """Returns how far the process's peak memory rises, the weights' size, and the seconds."""
    from vllm_neuron.model.architecture import meta_model

    sdk.require_model_builder()
    # Imports are not weights.
    module = "nxdi.load" if spec.framework == NXDI else "static.compiled"
    __import__(f"vllm_neuron.frameworks.{module}")
    size = 2 * sum(each.numel() for each in meta_model(spec.model).parameters())
    before, started = harness.peak_bytes(), time.monotonic()
    with closing(BuildLoader(LoadOptions(cache, may_compile=False))) as loader:
        device = loader.open(spec)
        seconds = time.monotonic() - started
        # The real runtime reads every weight to copy it, and the stand-in only keeps it.
        for shard in device.runtime._graphs.weights if spec.framework == STATIC else ():
            for tensor in shard.values():
                tensor.flatten()[::512].sum()
    return harness.peak_bytes() - before, size, seconds


def main() -> None:
    """The arguments may name a framework, and the kinds of checkpoint to measure."""
    framework = NXDI if NXDI in sys.argv else STATIC
    rows, apart = [], functools.partial(harness.apart, {})
    with tempfile.TemporaryDirectory() as cache:
        for kind in [each for each in sys.argv[1:] if each != NXDI] or [MODEL, *KINDS]:
            with tempfile.TemporaryDirectory() as folder:
                ratios = []
                for spec in apart(prepare, kind, framework, Path(folder), Path(cache)):
                    peak, size, seconds = apart(growth, spec, Path(cache))
                    ratios.append(peak / size)
                rows.append([kind, size >> 20, *ratios, seconds])
                print("Measured", rows[-1], file=sys.stderr, flush=True)
    header = "Checkpoint", "Weights, MiB", "Peak on 1 core", "Peak on 2 cores", "Seconds on 2 cores"
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
