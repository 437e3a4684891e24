"""Tiny models that see, random images and videos, and Hugging Face's logits for such prompts."""

import base64
import copy
import functools
import io
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.architectures import (
    DELTA_NET,
    EXPERTS,
    GEMMA_4,
    HEAD,
    LLAMA_4,
    MIXED,
    SHARED_EXPERT,
)
from tests.support.models import SIZES, VOCABULARY, prompt, save, tokenizer
from vllm_neuron.core.media import Item
from vllm_neuron.settings.checkpoint import read_checkpoint

IMAGE, VIDEO, START = VOCABULARY - 1, VOCABULARY - 2, VOCABULARY - 3
_VIT = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 3}
_VIT |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_QWEN = {"depth": 2, "num_heads": 2, "patch_size": 4, "spatial_patch_size": 4}
_QWEN_2_5 = _QWEN | {"hidden_size": 32, "intermediate_size": 24, "out_hidden_size": 64}
_QWEN_3 = _QWEN_2_5 | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 25}
_AXES = {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}, "rope_theta": 50.0}
_LLAMA = {"model_type": "llama"}
_LLAMA_4_VIT = _VIT | {"intermediate_size": 128, "vision_output_dim": 24}
_LLAMA_4_VIT |= {"projector_input_dim": 24, "projector_output_dim": 24}
# Half of each head rotates, and the config leaves the axes' shares to their default.
_QWEN_3_5 = DELTA_NET | {"partial_rotary_factor": 0.5, "rope_theta": 50.0}
_QWEN_3_5_VIT = _QWEN_2_5 | {"num_position_embeddings": 25}
_GEMMA_4 = GEMMA_4 | {"use_bidirectional_attention": "vision", "pad_token_id": 5}
_GEMMA_4 |= {"sliding_window": 12, "final_logit_softcapping": 30.0}
_GEMMA_4_VIT = {key: value for key, value in _VIT.items() if key != "image_size"} | HEAD
_GEMMA_4_VIT |= {"num_key_value_heads": 2, "position_embedding_size": 256, "standardize": True}
_GEMMA_4_VIT |= {"default_output_length": 70}
# By model_type: the settings of the decoder, of the tower, and of the whole model.
FAMILIES = {
    "llava": (_LLAMA, _VIT, {}),
    "gemma3": (MIXED | HEAD, _VIT, {"mm_tokens_per_image": 4}),
    "idefics3": (_LLAMA, _VIT, {"pad_token_id": 0}),
    "smolvlm": (_LLAMA, _VIT, {"pad_token_id": 0}),
    "mistral3": (HEAD | {"model_type": "mistral"}, _VIT | HEAD | {"image_size": 64}, {}),
    "qwen2_vl": (_AXES, _QWEN | {"embed_dim": 32, "hidden_size": 64}, {}),
    "qwen2_5_vl": (_AXES, _QWEN_2_5 | {"window_size": 16, "fullatt_block_indexes": [1]}, {}),
    "qwen3_vl": (_AXES | HEAD, _QWEN_3, {}),
    "qwen3_vl_moe": (_AXES | HEAD | EXPERTS, _QWEN_3, {}),
    "llama4": (LLAMA_4, _LLAMA_4_VIT, {}),
    "gemma4": (_GEMMA_4, _GEMMA_4_VIT, {"vision_soft_tokens_per_image": 16}),
    "qwen3_5": (_QWEN_3_5, _QWEN_3_5_VIT, {}),
    "qwen3_5_moe": (_QWEN_3_5 | SHARED_EXPERT, _QWEN_3_5_VIT, {}),
}
FAMILIES = {name: each for name, each in FAMILIES.items() if name in transformers.CONFIG_MAPPING}
_IS_5 = not transformers.__version__.startswith("4.")


@dataclass
class Seeing:
    path: str
    hf: object

    @property
    def checkpoint(self):
        return read_checkpoint(self.path)

    def image(self, seed, rows, columns):
        """What the processor would make of an image, with its number of tokens."""
        kind, draw = self.hf.config.model_type, np.random.default_rng(seed).standard_normal
        if kind.startswith("qwen"):
            pixels = draw((4 * rows * columns, 3 * 2 * 4 * 4), np.float32)
            grid = np.array([1, 2 * rows, 2 * columns])
            return {"pixel_values": pixels, "image_grid_thw": grid}, rows * columns
        if kind == "gemma4":  # Its processor pads the patches.
            count, places = 9 * rows * columns, np.full((9 * 16, 2), -1)
            places[:count] = np.stack(np.divmod(np.arange(count), 3 * columns)[::-1], 1)
            pixels = draw((9 * 16, 3 * 4 * 4), np.float32)
            return {"pixel_values": pixels, "pixel_position_ids": places}, rows * columns
        if kind == "mistral3":
            return {"pixel_values": draw((3, 8 * rows, 8 * columns), np.float32)}, rows * columns
        if kind == "llava":
            return {"pixel_values": draw((3, 16, 16), np.float32)}, 16
        tiles = 1 if kind == "gemma3" else columns
        image = {"pixel_values": draw((tiles, 3, 16, 16), np.float32)}
        if kind not in ("gemma3", "llama4"):
            image["pixel_attention_mask"] = np.ones((tiles, 16, 16), bool)
            image["pixel_attention_mask"][0, 12:] = False
        return image, 4 * tiles

    def video(self, seed, rows, columns, pairs):
        """Likewise, for that many pairs of frames."""
        pixels = self.image(seed, pairs * rows, columns)[0]["pixel_values"]
        grid, seconds = np.array([pairs, 2 * rows, 2 * columns]), np.array(0.75, np.float32)
        video = {"pixel_values_videos": pixels, "video_grid_thw": grid}
        if self.hf.config.model_type == "qwen2_5_vl":
            # transformers 4 would round the seconds down.
            video["second_per_grid_ts"] = seconds if _IS_5 else np.ceil(seconds)
        return video, pairs * rows * columns

    def prompt(self, *media):
        """Tokens and Items for text with media in it.

        An image is a seed, its rows and its columns. A video also has its pairs of frames.
        """
        tokens, items = [], []
        for seed, *size in media:
            inputs, count = (self.video if len(size) == 3 else self.image)(seed, *size)
            runs = size[2] if len(size) == 3 and self.hf.config.model_type[:5] == "qwen3" else 1
            tokens += [min(each, START - 1) for each in prompt(12, len(items))]
            positions = []
            for run in range(runs):  # Qwen3 says each pair's time before it.
                tokens += [20 + run, START]
                positions += range(len(tokens), len(tokens) + count // runs)
                tokens += [VIDEO if len(size) == 3 else IMAGE] * (count // runs)
            items.append(Item(np.array(positions), key=str((seed, size)), inputs=inputs))
        return [*tokens, 7, 8], items

    def logits(self, tokens, items):
        return self.output(self.hf, tokens, items).logits[0]

    @torch.no_grad()
    def output(self, model, tokens, items):
        kind, ids, given = self.hf.config.model_type, torch.tensor([tokens]), {}
        for item in items:
            for name, each in item.inputs.items():
                given.setdefault(name, []).append(torch.tensor(each))
        if kind == "mistral3" and items:
            sizes = torch.tensor([each.shape[1:] for each in given["pixel_values"]])
            pixels = torch.zeros(len(items), 3, *sizes.amax(0).tolist())
            for padded, each in zip(pixels, given["pixel_values"], strict=True):
                padded[:, : each.shape[1], : each.shape[2]] = each
            inputs = {"pixel_values": pixels, "image_sizes": sizes}
        else:
            ones = {"image_grid_thw", "video_grid_thw", "second_per_grid_ts", "pixel_position_ids"}
            ones |= {"pixel_values"} if kind in ("llava", "gemma4") else set()
            inputs = {k: torch.stack(v) if k in ones else torch.cat(v) for k, v in given.items()}
        if "pixel_position_ids" in inputs:
            inputs["image_position_ids"] = inputs.pop("pixel_position_ids")
        if kind in ("idefics3", "smolvlm"):
            inputs = {name: each[None] for name, each in inputs.items()}
        marks = torch.zeros_like(ids)
        for item in items:
            marks[0, item.positions] = 1 + ("video_grid_thw" in item.inputs)
        if kind == "gemma3":
            inputs["token_type_ids"] = marks
        elif kind.startswith(("qwen", "gemma4")) and _IS_5:
            inputs["mm_token_type_ids"] = marks
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **inputs)


@functools.cache
def _made(folder, model_type, vocabulary=VOCABULARY, image=IMAGE, start=START, video=VIDEO):
    text, tower, whole = copy.deepcopy(FAMILIES[model_type])
    text["vocab_size"] = vocabulary
    tokens = {"image_token_id": image, "image_token_index": image, "vision_start_token_id": start}
    tokens |= {"video_token_id": video, "vision_end_token_id": start + 1}
    if model_type in ("gemma4", "llama4") and vocabulary > VOCABULARY:  # It has a real processor.
        tokens |= {"boi_token_id": start, "eoi_token_id": start + 1}
        whole["vision_soft_tokens_per_image"] = 70
    if model_type == "gemma4":
        text["vocab_size_per_layer_input"] = vocabulary
    config = transformers.AutoConfig.for_model(
        model_type, text_config=SIZES | text, vision_config=tower, **tokens, **whole
    )
    for each in (config, config.text_config) if _IS_5 else ():
        each._experts_implementation = "eager"
    torch.manual_seed(0)
    hf = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for parameter in hf.parameters():
        parameter.data = 0.2 * torch.randn_like(parameter) + (parameter.dim() == 1) * parameter.data
    for name, buffer in hf.named_buffers():
        if ".std_" in name:
            buffer.data = 1 + 0.2 * torch.randn_like(buffer)
    return Seeing(save(hf, folder / f"seeing-{model_type}-{vocabulary}").path, hf)


def seeing(models, model_type):
    if model_type not in FAMILIES:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    return _made(models._folder, model_type)


def drawn(shape, colour, size):
    picture = Image.new("RGB", size, "white")
    pen, box = ImageDraw.Draw(picture), (size[0] / 5, size[1] / 5, size[0] * 0.8, size[1] * 0.8)
    (pen.ellipse if shape == "circle" else pen.rectangle)(box, fill=colour)
    return picture


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def film(colour, frames, size=(48, 32)):
    """The frames of a circle that grows."""
    return np.stack(
        [drawn("circle", colour, (8 + at, 8 + at)).crop((0, 0, *size)) for at in range(frames)]
    )


def mp4(frames, fps=4):
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        codec, size = cv2.VideoWriter_fourcc(*"mp4v"), frames[0].shape[1::-1]
        writer = cv2.VideoWriter(file.name, codec, fps, size)
        for each in frames:
            writer.write(each)
        writer.release()
        return file.read()


def as_video_part(file):
    url = f"data:video/mp4;base64,{base64.b64encode(file).decode()}"
    return {"type": "video_url", "video_url": {"url": url}}


def as_part(file):
    """A part of a chat message, for an image's bytes or its URL."""
    if isinstance(file, bytes):
        file = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": file}}


@contextmanager
def picture_site(file):
    """Serves an image on loopback, to which /moved redirects. Yields the port and each path."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/picture")
            self.end_headers()
            self.wfile.write(b"" if self.path == "/moved" else file)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port, asked
        finally:
            server.shutdown()


def with_processor(models, model_type):
    """A tiny model with its family's real processor, and the text that stands for an image."""
    if model_type not in FAMILIES:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    hf, words = transformers, tokenizer()
    square, patches = {"height": 16, "width": 16}, {"patch_size": 4, "merge_size": 2}
    added = {
        "llava": ["<image>", "<unused>"],
        "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "mistral3": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "gemma4": "<|image|> <|image> <image|> <|video|> <|audio|> <|audio> <audio|>".split(),
        "llama4": """
            <|patch|> <|image_start|> <|image_end|> <|image|> <|tile_x_separator|>
            <|tile_y_separator|>
        """.split(),
    }.get(model_type, ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"])
    words.add_tokens(added, special_tokens=True)
    words.pad_token, placeholder = "<zero>", added[0]
    if model_type == "llava":
        pixels = hf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=square)
        options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        processor = hf.LlavaProcessor(pixels, words, patch_size=4, **options)
    elif model_type == "gemma3":
        words.add_tokens(["\n" * count for count in range(1, 5)])
        names = dict(zip(("image_token", "boi_token", "eoi_token"), added, strict=True))
        words = hf.PreTrainedTokenizerFast(
            tokenizer_object=words._tokenizer, eos_token="</s>", extra_special_tokens=names
        )
        pixels, placeholder = hf.Gemma3ImageProcessor(size=square), added[1]
        processor = hf.Gemma3Processor(pixels, words, image_seq_length=4)
    elif model_type == "gemma4":
        kinds = "image boi eoi video audio boa eoa".split()
        names = {f"{kind}_token": each for kind, each in zip(kinds, added, strict=True)}
        words = hf.PreTrainedTokenizerFast(
            tokenizer_object=words._tokenizer, eos_token="</s>", extra_special_tokens=names
        )
        words.pad_token = "<zero>"
        sizes = {"patch_size": 4, "max_soft_tokens": 70}
        parts = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4ImageProcessor(**sizes), words
        processor = hf.Gemma4Processor(*parts, hf.Gemma4VideoProcessor(**sizes))
    elif model_type == "llama4":
        pixels = (hf.Llama4ImageProcessor if _IS_5 else hf.Llama4ImageProcessorFast)(size=square)
        processor, placeholder = hf.Llama4Processor(pixels, words, patch_size=4), "<|image|>"
    elif model_type == "mistral3":
        pixels = hf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=4)
        processor = hf.PixtralProcessor(pixels, words, patch_size=4, spatial_merge_size=2)
    else:
        words = hf.Qwen2TokenizerFast(
            tokenizer_object=words._tokenizer, eos_token="</s>", unk_token=None, pad_token="<zero>"
        )
        sizes = {"shortest_edge": 64, "longest_edge": 64 * 64}
        pixels = hf.Qwen2VLImageProcessor(size=sizes, min_pixels=64, max_pixels=64 * 64, **patches)
        name = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(model_type, "Qwen3VL")
        videos = hf.Qwen3VLVideoProcessor if name == "Qwen3VL" else hf.Qwen2VLVideoProcessor
        processor = getattr(hf, f"{name}Processor")(pixels, words, videos(size=sizes, **patches))
        placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    model = _made(
        models._folder, model_type, len(words), VOCABULARY, VOCABULARY + 1, VOCABULARY + 3
    )
    processor.save_pretrained(model.path)
    return model, placeholder
