"""LLaVA, which makes one tile of an image for a CLIP or SigLIP tower."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vllm_neuron.towers.base import Cost, Settings
from vllm_neuron.towers.tiles import TileTower, area


class Llava(TileTower):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        has_class_token = config.vision_config.model_type == "clip_vision_model"
        drops_first = config.vision_feature_select_strategy == "default"
        self.fewest_tokens = self._patches + has_class_token - drops_first

    @classmethod
    def why_unsupported(cls, config: Mapping[str, Any]) -> str | None:
        tower = config["vision_config"].get("model_type")
        if tower in (None, "clip_vision_model", "siglip_vision_model"):
            return None
        return f"we lack LLaVA with the vision tower {tower}"

    def _cost(self, settings: Settings, height: int, width: int) -> Cost:
        """CLIP's processor scales the shorter side before it crops, so a thin image grows long."""
        size = settings["size"]
        if shorter := size if isinstance(size, int) else size.get("shortest_edge"):
            pixels = shorter**2 * max(height, width) // min(height, width)
        else:
            pixels = area(size)
        others = (area(settings.get(name, 0)) for name in ("crop_size", "pad_size"))
        return Cost(self.fewest_tokens, max(pixels, *others))
