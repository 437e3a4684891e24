"""Specs of a model that has no files, for tests that compile nothing."""

from dataclasses import replace

from vllm_neuron.device.spec import Paging, Spec, Speculation
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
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


def spec(framework, **changes):
    return replace(Spec(framework, MODEL, "bfloat16", 4096, 8), **changes)


SPECS = {
    "nxdi": spec(NXDI),
    "nxdi paged": spec(NXDI, paging=PAGING, tp=2),
    "nxdi fused": spec(NXDI, speculation=Speculation("draft_model", 3, DRAFT, True)),
    "tnx": spec(TNX),
    "tnx fused": spec(TNX, speculation=Speculation("draft_model", 3, DRAFT, True)),
    "static": spec(STATIC),
    "static paged": spec(STATIC, paging=PAGING),
}
