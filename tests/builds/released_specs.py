"""One Spec for each kind of build. released.json holds what release 49064b2 made of them."""

from dataclasses import replace

from vllm_neuron.device.spec import Lora, Paging, Spec, Speculation
from vllm_neuron.frameworks.table import NXDI, STATIC, TNX
from vllm_neuron.model.checkpoint import Checkpoint

CONFIG = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
MODEL = Checkpoint("m", CONFIG)
DRAFT = Checkpoint("d", CONFIG | {"num_hidden_layers": 1})
PAGING = Paging(32, 1035, 512)
EIGHT_BITS = {
    "quantized": True,
    "quantization_type": "per_channel_symmetric",
    "quantization_dtype": "int8",
}


def spec(framework, **changes):
    return replace(Spec(framework, MODEL, "bfloat16", 4096, 8), **changes)


SPECS = {
    "nxdi": spec(NXDI),
    "nxdi paged": spec(NXDI, paging=PAGING, tp=2),
    "nxdi host": spec(NXDI, sampling="host", prefill_buckets=[256], decode_buckets=[512]),
    "nxdi lora": spec(NXDI, lora=Lora(2, 8, ["q_proj"])),
    "nxdi 8-bit": spec(NXDI, overrides=EIGHT_BITS),
    "nxdi ngram": spec(NXDI, speculation=Speculation("ngram", 3, None, False, 1, 3)),
    "nxdi scoring": spec(NXDI, scoring_width=32),
    "nxdi taps": spec(NXDI, taps=["model.layers.0"]),
    "nxdi fused": spec(NXDI, speculation=Speculation("draft_model", 3, DRAFT, True)),
    "nxdi draft": spec(
        NXDI,
        sampling="host",
        overrides={"attn_kernel_enabled": False},
        speculation=Speculation("draft_model", 3, DRAFT),
    ),
    "nxdi eagle": spec(NXDI, speculation=Speculation("eagle", 3, DRAFT, True)),
    "tnx": spec(TNX),
    "tnx device 8-bit": spec(TNX, sampling="device", quantization="s8"),
    "tnx fused": spec(TNX, speculation=Speculation("draft_model", 3, DRAFT, True)),
    "static": spec(STATIC),
    "static paged lora": spec(STATIC, paging=PAGING, tp=2, lora=Lora(1, 8)),
    "static ngram": spec(STATIC, speculation=Speculation("ngram", 3, None, False, 1, 3)),
    "static embedding": spec(STATIC, model=replace(MODEL, pooling="mean")),
}
