"""What can be known of a model without its weights."""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from vllm_neuron.device.interface import UnsupportedError
from vllm_neuron.device.spec import Checkpoint, Spec


def with_classic_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Spell transformers 5's ``rope_parameters`` as 4 does, which would silently drop them."""
    config = {
        key: with_classic_rope(value) if key.endswith("_config") and isinstance(value, dict)
        else value
        for key, value in config.items()
    }  # fmt: skip
    rope = dict(config.pop("rope_parameters", None) or {})
    if not rope:
        return config
    if any(isinstance(value, dict) for value in rope.values()):
        local = rope.get("sliding_attention", {})
        if config.get("model_type") != "gemma3_text" or local.get("rope_type") != "default":
            raise UnsupportedError(
                "config.json was written by transformers 5 and has RoPE settings for each kind of "
                "layer, which transformers 4 would misread. Use a revision saved by transformers 4."
            )
        config["rope_local_base_freq"] = local["rope_theta"]
        rope = dict(rope["full_attention"])
    neox = config.get("model_type") == "gpt_neox"
    for key, neox_key in ("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct"):
        if key in rope:
            config[neox_key if neox else key] = rope.pop(key)
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        config["rope_scaling"] = rope
    return config


def load_config(checkpoint: Checkpoint) -> Any:
    """The ``PretrainedConfig``, right under whichever transformers this process has."""
    values = copy.deepcopy(checkpoint.config)
    if transformers.__version__.startswith("4."):
        values = with_classic_rope(values)
    model_type = values.get("model_type")
    if checkpoint.trust_remote_code and "AutoConfig" in values.get("auto_map", {}):
        config_class = type(
            transformers.AutoConfig.from_pretrained(
                checkpoint.path, revision=checkpoint.revision, trust_remote_code=True
            )
        )
    elif model_type in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[model_type]
    else:
        raise UnsupportedError(
            f"transformers {transformers.__version__} does not know the model type "
            f"{model_type!r}. If the checkpoint ships its own code, pass --trust-remote-code."
        )
    config = config_class.from_dict(values)
    config.name_or_path = checkpoint.path
    return config


def skeleton(checkpoint: Checkpoint) -> Any:
    """The Hugging Face model on the meta device."""
    with torch.device("meta"):
        return instantiate(checkpoint)


def auto_class(checkpoint: Checkpoint) -> Any:
    return transformers.AutoModel if checkpoint.pooling else transformers.AutoModelForCausalLM


def instantiate(checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> Any:
    options = {"trust_remote_code": checkpoint.trust_remote_code, "attn_implementation": "eager"}
    config = load_config(checkpoint)
    model = auto_class(checkpoint).from_config(config, torch_dtype=dtype, **options).eval()
    if checkpoint.pooling and hasattr(model, "pooler"):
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

    def cache_bytes_per_token(self, dtype: str, tp: int) -> int:
        """On each core."""
        return self.layers * self.kv_heads_per_core(tp) * self.cached_width * itemsize(dtype)


def cache_bytes(spec: Spec, tokens: int) -> int:
    """Over all cores."""
    return Shape.of(spec.model).cache_bytes_per_token(spec.dtype, spec.tp) * spec.tp * tokens


def itemsize(dtype: str) -> int:
    size: int = getattr(torch, dtype).itemsize
    return size
