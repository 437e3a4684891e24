"""Llama 4's text model alone. NxDI's class expects to be a part of the multimodal one."""

from __future__ import annotations

from typing import Any

from neuronx_distributed_inference.models.config import InferenceConfig, MoENeuronConfig
from neuronx_distributed_inference.models.llama4 import modeling_llama4_text as shipped


class Config(InferenceConfig):
    def add_derived_config(self) -> None:
        super().add_derived_config()
        # No sequence is longer than an attention chunk, but a slot's length is rounded up and may
        # be.
        self.attention_chunk_size = self.neuron_config.seq_len

    @classmethod
    def get_neuron_config_cls(cls) -> Any:
        return MoENeuronConfig


class Decoder(shipped.NeuronLlama4TextModel):
    def init_model(self, config: Config) -> None:
        super().init_model(config)
        for module in self.modules():
            # NxDI passes the epsilon of the query and key norm as its width, and so gets 1e-6.
            if isinstance(module, shipped.L2Norm):
                module.eps = config.rms_norm_eps


class NeuronLlama4TextForCausalLM(shipped.NeuronLlama4TextForCausalLM):
    _model_cls = Decoder

    @classmethod
    def get_config_cls(cls) -> Any:
        return Config

    @staticmethod
    def convert_hf_to_neuron_state_dict(weights: dict[str, Any], config: Config) -> Any:
        head = "embed_tokens.weight" if config.tie_word_embeddings else "lm_head.weight"
        weights["language_model.lm_head.weight"] = weights[head]
        return shipped.NeuronLlama4TextForCausalLM.convert_hf_to_neuron_state_dict(weights, config)
