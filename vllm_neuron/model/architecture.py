"""What can be known of a model without its weights."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config


def skeleton(checkpoint: Checkpoint) -> Any:
    """The Hugging Face model on the meta device."""
    with torch.device("meta"):
        return instantiate(checkpoint)


def auto_class(checkpoint: Checkpoint) -> Any:
    return (
        transformers.AutoModelForCausalLM if checkpoint.task.generates else transformers.AutoModel
    )


def instantiate(checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> Any:
    options = {"trust_remote_code": checkpoint.trust_remote_code, "attn_implementation": "eager"}
    config = load_config(checkpoint)
    model = auto_class(checkpoint).from_config(config, torch_dtype=dtype, **options).eval()
    if not checkpoint.task.generates and hasattr(model, "pooler"):
        model.pooler = None  # BERT's, for classification. Many checkpoints leave it out.
    return model


def takes_our_attention(model: Any) -> bool:
    """An older model has a class for each implementation, and none can be added."""
    sources = {inspect.getmodule(type(module)) for module in model.modules()}
    return any(hasattr(each, "ALL_ATTENTION_FUNCTIONS") for each in sources)


def projections(model: Any) -> dict[str, tuple[int, int]]:
    """Input and output width of each linear layer but the output head, by module name."""
    widths = {}
    for name, module in model.named_modules():
        if isinstance(module, Conv1D):
            widths[name] = module.weight.shape[0], module.weight.shape[1]
        elif isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings():
            widths[name] = module.in_features, module.out_features
    return widths


@dataclass(frozen=True)
class Shape:
    """The sizes that decide how much memory a model takes."""

    parameters: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    cached_width: int  # Of one head's key and value together.

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Shape:
        config = load_config(checkpoint).get_text_config()
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        cached_width = 2 * head_dim
        if hasattr(config, "qk_nope_head_dim"):  # Latent attention, which is cached expanded.
            cached_width = config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
        return cls(
            parameters=sum(each.numel() for each in skeleton(checkpoint).parameters()),
            layers=config.num_hidden_layers,
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_dim=head_dim,
            cached_width=cached_width,
        )

    def kv_heads_per_core(self, tp: int) -> int:
        """The libraries split key/value heads, else copy them, else give each query head one."""
        if self.kv_heads % tp == 0:
            return self.kv_heads // tp
        return 1 if tp % self.kv_heads == 0 else -(-self.heads // tp)

    def cache_bytes(self, dtype: str, tp: int, tokens: int) -> int:
        """What the keys and values of that many tokens take, over all cores."""
        return self.cache_bytes_per_token(dtype, tp) * tp * tokens

    def cache_bytes_per_token(self, dtype: str, tp: int) -> int:
        """On each core."""
        return self.layers * self.kv_heads_per_core(tp) * self.cached_width * itemsize(dtype)


def itemsize(dtype: str) -> int:
    size: int = getattr(torch, dtype).itemsize
    return size
