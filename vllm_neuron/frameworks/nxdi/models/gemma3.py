"""Gemma 3 on NxDI, configured from the checkpoint's own config.json.

NxDI's class hard-codes the settings of one checkpoint, gives every layer the first layer's RoPE,
and builds no mask for its sliding-window layers. Here each layer is built as a global one, whose
cache has a slot's full length. A sliding-window layer then gets its own RoPE and a narrower mask.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from neuronx_distributed_inference.models.config import InferenceConfig
from neuronx_distributed_inference.models.gemma3 import modeling_gemma3 as shipped
from neuronx_distributed_inference.modules.attention.utils import RotaryEmbedding


class Config(InferenceConfig):
    sliding_window: int | None
    rope_scaling: Any
    query_pre_attn_scalar: float

    def add_derived_config(self) -> None:
        super().add_derived_config()
        # A config that is read from a saved build has been converted already.
        if hasattr(self, "local_window"):
            return
        self.hidden_act = self.hidden_activation
        self.local_rope_theta = self.rope_local_base_freq
        self.global_rope_theta = self.rope_theta
        self.rope_scaling = (self.rope_scaling or {}).get("factor")
        self.local_window, self.sliding_window = self.sliding_window, None
        # Only NxDI 0.9 reads query_pre_attn_scalar. So that all releases agree, its effect is
        # folded into the weights of the query norm.
        self.query_gain = math.sqrt(self.head_dim / self.query_pre_attn_scalar)
        self.query_pre_attn_scalar = self.head_dim
        # The flash attention kernel ignores our mask, and would apply no window.
        if self.local_window:
            self.neuron_config.attn_kernel_enabled = False

    @classmethod
    def get_neuron_config_cls(cls) -> Any:
        return shipped.Gemma3NeuronConfig


def _before_layer(
    window: int | None, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Makes a layer compute its own RoPE, and limits its mask to ``window`` if there is one."""
    kwargs = kwargs | {"cos_cache": None, "sin_cache": None}
    if window:
        mask = kwargs["attention_mask"]  # [batch, 1, queries, keys]
        keys = torch.arange(mask.shape[-1], device=mask.device)
        kwargs["attention_mask"] = mask & (keys > kwargs["position_ids"][:, None, :, None] - window)
    return args, kwargs


class Decoder(shipped.NeuronGemma3TextModel):
    def init_model(self, config: Config) -> None:
        super().init_model(config)
        for layer, kind in zip(self.layers, config.layer_types, strict=True):
            window = None
            if kind == "sliding_attention":
                window = config.local_window
                layer.self_attn.rotary_emb = RotaryEmbedding(
                    config.head_dim, config.max_position_embeddings, config.local_rope_theta
                )
            layer.register_forward_pre_hook(partial(_before_layer, window), with_kwargs=True)
        for module in self.modules():
            # NxDI 0.9 always creates these norms in bfloat16.
            if isinstance(module, shipped.NeuronGemma3RMSNorm):
                module.to(config.neuron_config.torch_dtype)


class NeuronGemma3ForCausalLM(shipped.NeuronGemma3ForCausalLM):
    _model_cls = Decoder

    @classmethod
    def get_config_cls(cls) -> Any:
        return Config

    @staticmethod
    def convert_hf_to_neuron_state_dict(weights: dict[str, Any], config: Config) -> Any:
        for name, tensor in weights.items():
            if name.endswith(".q_norm.weight"):  # Gemma's norms multiply by 1 + weight.
                weights[name] = (1 + tensor.float()) * config.query_gain - 1
        return shipped.NeuronGemma3ForCausalLM.convert_hf_to_neuron_state_dict(weights, config)
