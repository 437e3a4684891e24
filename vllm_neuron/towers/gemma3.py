"""Gemma 3, in whose decoder the tokens of a tile attend to each other in both directions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from vllm_neuron.towers.base import Cost, Positions, Settings
from vllm_neuron.towers.tiles import TileTower, area


class Gemma3(TileTower):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.fewest_tokens = self.bidirectional_tokens = config.mm_tokens_per_image

    def bidirectional_runs(self, positions: Positions) -> Sequence[Positions]:
        return list(positions.reshape(-1, self.bidirectional_tokens))

    def _cost(self, settings: Settings, height: int, width: int) -> Cost:
        """With pan and scan, a long image is followed by crops of itself."""
        tiles, (shorter, longer) = 1, sorted((height, width))
        ratio, least_ratio = (
            longer / shorter,
            settings.get("pan_and_scan_min_ratio_to_activate", 1.2),
        )
        if settings.get("do_pan_and_scan") and ratio >= least_ratio:
            least = settings.get("pan_and_scan_min_crop_size", 256)
            crops = max(2, min(longer // least, math.floor(ratio + 0.5)))
            crops = min(crops, settings.get("pan_and_scan_max_num_crops", 4))
            if min(shorter, math.ceil(longer / crops)) >= least:
                tiles += crops
        return Cost(tiles * self.fewest_tokens, tiles * area(settings["size"]))
