"""What is worked out from an image's size equals what the family's own processor makes of it."""

import copy

import numpy as np
import pytest
import transformers
from PIL import Image

from tests.support import sdk
from tests.support.pictures import seeing, with_processor
from vllm_neuron.towers.registry import tower_for

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="images need vLLM 0.13 or later")
SIZES = [(5, 5), (16, 16), (17, 33), (100, 37), (5, 190), (211, 300), (65, 64), (47, 96)]
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
CROPS |= {"pan_and_scan_max_num_crops": 3, "pan_and_scan_min_ratio_to_activate": 1.2}


def picture(height, width):
    return Image.new("RGB", (width, height))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llava", {}),
        ("gemma3", {}),
        ("gemma3", CROPS),
        ("gemma4", {}),
        ("gemma4", {"max_soft_tokens": 140}),
        ("llama4", {}),
        # transformers 4's own processor fails with the second option.
        ("llama4", {"max_patches": 4, "resize_to_max_canvas": sdk.IN_CHILD}),
        ("mistral3", {}),
        ("mistral3", {"size": {"longest_edge": 40}}),
        ("qwen2_5_vl", {}),
        ("qwen2_5_vl", {"min_pixels": 1024, "max_pixels": 2048}),
        ("qwen3_vl", {"images_kwargs": {"min_pixels": 256, "max_pixels": 9000}}),
    ],
)
def test_tokens(models, model_type, options):
    model, placeholder = with_processor(models, model_type)
    processor, config = transformers.AutoProcessor.from_pretrained(model.path), model.hf.config
    counted = tower_for(config).costs(processor.image_processor.to_dict(), options, SIZES)
    for size, cost in zip(SIZES, counted, strict=True):
        made = processor(text=placeholder, images=[picture(*size)], **copy.deepcopy(options))
        assert list(made["input_ids"][0]).count(config.image_token_id) == cost.tokens, size


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample_frames": False},
        {"do_sample_frames": True, "fps": 1},
        {"do_sample_frames": False, "size": {"shortest_edge": 64, "longest_edge": 1024}},
    ],
)
def test_a_videos_tokens(models, model_type, options):
    model, _ = with_processor(models, model_type)
    processor = transformers.AutoProcessor.from_pretrained(model.path).video_processor
    for frames, size in (5, (16, 16)), (24, (100, 37)), (13, (47, 96)):
        metadata = {"total_num_frames": frames, "fps": 3}
        video = np.zeros((frames, *size, 3), np.uint8)
        made = processor([video], video_metadata=[metadata], **copy.deepcopy(options))
        counted = tower_for(model.hf.config).video_tokens(
            processor, options, frames, size, metadata
        )
        assert counted == len(made["pixel_values_videos"]) // 4


@pytest.mark.parametrize("name", ["Idefics3", "SmolVLM"])
@pytest.mark.parametrize(
    "options",
    [{}, {"size": {"longest_edge": 16}}, {"size": {"longest_edge": 90}}]
    + [{name: False} for name in ("do_image_splitting", "do_resize")],
)
def test_tiles(models, name, options):
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 16}}
    processor = getattr(transformers, f"{name}ImageProcessor")(**sizes)
    tower = tower_for(seeing(models, name.lower()).hf.config)
    counted = tower.costs(processor.to_dict(), options, SIZES)
    for size, cost in zip(SIZES, counted, strict=True):
        tiles = len(processor([[picture(*size)]], **options)["pixel_values"][0])
        assert 4 * tiles == cost.tokens, size


def test_pixels_that_are_made_on_the_way(models):
    def pixels(model_type, sizes):
        model, _ = with_processor(models, model_type)
        own = transformers.AutoProcessor.from_pretrained(model.path).image_processor.to_dict()
        return [each.pixels for each in tower_for(model.hf.config).costs(own, {}, sizes)]

    assert pixels("llava", [(1, 1000)]) == [16 * 16000]  # Its shorter side is scaled to 16.
    assert pixels("mistral3", [(64, 8), (8, 64), (1, 1)]) == [64 * 64] * 3  # They are padded.
