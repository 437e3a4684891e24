"""Estimates the memory that a model takes on each core with TNX."""

from __future__ import annotations

from vllm_neuron.device.spec import GraphSpec
from vllm_neuron.frameworks.memory.aws_libraries import FLOAT32, LibraryEstimate, share
from vllm_neuron.frameworks.tnx import support
from vllm_neuron.model.architecture import itemsize
from vllm_neuron.model.checkpoint import Checkpoint


class TnxEstimate(LibraryEstimate):
    def buffers(self, part: GraphSpec) -> int:
        """TNX keeps the inputs and outputs of every graph on the device."""
        # Each position has a hidden state, and a few numbers such as its token id and its position.
        state = self.hidden * itemsize(part.dtype) + 8 * FLOAT32
        logits = share(self.vocabulary, part.tp) * FLOAT32
        prefills = [each.width for each in self.buckets(part)[0]]
        decoded = part.slots * (1 + part.verify_width)
        return (sum(prefills) + decoded) * state + (len(prefills) + decoded + 1) * logits

    def norm_itemsize(self, part: GraphSpec) -> int:
        return FLOAT32

    def embedding_elements(self, tokens: int, width: int, part: GraphSpec) -> int:
        """TNX usually keeps the embedding on the host, where it takes none of a core's memory."""
        is_on_device = part.is_fused or part.overrides.get("on_device_embedding")
        return tokens * share(width, part.tp) if is_on_device else 0

    def cache_dtype(self, checkpoint: Checkpoint, part: GraphSpec) -> str:
        """In the fused graph, the draft model has its target's settings."""
        return support.cache_dtype(part)

    def is_quantized(self, layer: str, part: GraphSpec) -> bool:
        settings = part.overrides.get("quant")
        is_on, settings = part.quantization or settings is not None, settings or {}
        kept_float = ["lm_head", *(settings.get("no_quantize_list") or [])]
        kept_float += [] if settings.get("quantize_attn", True) else ["self_attn"]
        return bool(is_on) and not any(each in layer for each in kept_float)
