"""The multiply-adds of a mixture of experts, over those of its active parameters.

The graphs run on the meta device at the published sizes, so every product is counted, padding and
attention included, and none is computed. It needs transformers 5: VLLM=0.35.0.
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import harness
from tests.support.published import CHECKPOINTS
from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.static.graph.attention.kv_cache import KVCache
from vllm_neuron.frameworks.static.graph.decoder import Decoder
from vllm_neuron.frameworks.static.graph.inputs import InputBuilder
from vllm_neuron.frameworks.static.graph.layer_caches import cache_layout
from vllm_neuron.frameworks.static.graph.layers import moe
from vllm_neuron.frameworks.static.graph.prepare import prepare
from vllm_neuron.frameworks.static.graph.shapes import Graph, GraphShapes
from vllm_neuron.model.architecture import experts_per_token, meta_model
from vllm_neuron.settings.checkpoint import read_checkpoint

PROMPT = 2048
MODELS = (
    "Qwen/Qwen3-30B-A3B",
    "mistralai/Mixtral-8x7B-v0.1",
    "openai/gpt-oss-20b",
    "deepseek-ai/DeepSeek-V2-Lite",
    "Qwen/Qwen3.5-35B-A3B",
)


def active_parameters(model: Any) -> int:
    """Counts what one token is multiplied by. An embedding is only looked up."""
    total: int = sum(each.numel() for each in model.parameters())
    for block in filter(moe.is_stacked, model.modules()):
        held = sum(each.numel() for each in block.parameters())
        total -= held - held * experts_per_token(model.config) // block.num_experts
    return total - int(model.get_input_embeddings().weight.numel())


def multiply_adds(decoder: Decoder, inputs: InputBuilder, graph: Graph) -> int:
    on_meta = {name: each.to("meta") for name, each in inputs(graph, []).items()}
    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        decoder(**on_meta)
    return counter.get_total_flops() // 2


def measure(name: str) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CHECKPOINTS[name]))
        spec = GraphSpec(STATIC, read_checkpoint(folder, None, False), "float32", 4096, 32)
        model, layout = prepare(meta_model(spec.model), spec), GraphShapes(spec)
        inputs, decoder = InputBuilder(spec), Decoder(model)
        decoder.cache = KVCache(cache_layout(spec), 1, 2).to("meta")
    decoder.cache.is_traced = True
    width, active = layout.widths[-1], active_parameters(model)
    pieces = [layout.prefill(width, end, False) for end in range(width, PROMPT + 1, width)]
    prefill = sum(multiply_adds(decoder, inputs, each) * pieces.count(each) for each in set(pieces))
    decode = min(
        (each for each in layout.graphs() if each.kind == "decode" and each.context_len > PROMPT),
        key=lambda each: (each.batch, each.context_len),
    )
    ratios = prefill / PROMPT / active, multiply_adds(decoder, inputs, decode) / active
    return [name, active / 1e9, *ratios]


def main() -> None:
    header = "Model", "Active parameters, billions", f"Prefill of {PROMPT}", "Decode"
    harness.print_table(header, list(map(measure, MODELS)))


if __name__ == "__main__":
    main()
