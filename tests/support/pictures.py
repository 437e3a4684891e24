"""Tiny models that see, random images for them, and Hugging Face's logits for such prompts."""

import base64
import copy
import functools
import io
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.architectures import EXPERTS, HEAD, MIXED
from tests.support.models import SIZES, VOCABULARY, prompt, save, tokenizer
from vllm_neuron.core.media import Item
from vllm_neuron.settings.checkpoint import read_checkpoint

IMAGE, START = VOCABULARY - 1, VOCABULARY - 2
_VIT = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 3}
_VIT |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_QWEN = {"depth": 2, "num_heads": 2, "patch_size": 4, "spatial_patch_size": 4}
_QWEN_2_5 = _QWEN | {"hidden_size": 32, "intermediate_size": 24, "out_hidden_size": 64}
_QWEN_3 = _QWEN_2_5 | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 25}
_AXES = {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}, "rope_theta": 50.0}
_LLAMA = {"model_type": "llama"}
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
}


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
        if kind == "mistral3":
            return {"pixel_values": draw((3, 8 * rows, 8 * columns), np.float32)}, rows * columns
        if kind == "llava":
            return {"pixel_values": draw((3, 16, 16), np.float32)}, 16
        tiles = 1 if kind == "gemma3" else columns
        image = {"pixel_values": draw((tiles, 3, 16, 16), np.float32)}
        if kind != "gemma3":
            image["pixel_attention_mask"] = np.ones((tiles, 16, 16), bool)
            image["pixel_attention_mask"][0, 12:] = False
        return image, 4 * tiles

    def prompt(self, *images):
        """Tokens and Items for text with images in it. Each is a seed, its rows and its columns."""
        tokens, items = [], []
        for seed, *size in images:
            image, count = self.image(seed, *size)
            tokens += [*(min(each, START - 1) for each in prompt(13, len(items))), START]
            items.append(Item(len(tokens) + np.arange(count), key=str((seed, size)), inputs=image))
            tokens += [IMAGE] * count
        return [*tokens, 7, 8], items

    @torch.no_grad()
    def logits(self, tokens, items):
        kind, ids = self.hf.config.model_type, torch.tensor([tokens])
        given = {
            name: [torch.tensor(item.inputs[name]) for item in items]
            for name in (items[0].inputs if items else ())
        }
        if kind == "mistral3" and items:
            sizes = torch.tensor([each.shape[1:] for each in given["pixel_values"]])
            pixels = torch.zeros(len(items), 3, *sizes.amax(0).tolist())
            for padded, each in zip(pixels, given["pixel_values"], strict=True):
                padded[:, : each.shape[1], : each.shape[2]] = each
            inputs = {"pixel_values": pixels, "image_sizes": sizes}
        else:
            is_one = {"image_grid_thw", *["pixel_values"] * (kind == "llava")}.__contains__
            inputs = {k: torch.stack(v) if is_one(k) else torch.cat(v) for k, v in given.items()}
        if kind in ("idefics3", "smolvlm"):
            inputs = {name: each[None] for name, each in inputs.items()}
        marks = torch.zeros_like(ids)
        for item in items:
            marks[0, item.positions] = 1
        if kind == "gemma3":
            inputs["token_type_ids"] = marks
        elif kind.startswith("qwen") and not transformers.__version__.startswith("4."):
            inputs["mm_token_type_ids"] = marks
        return self.hf(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs).logits[0]


@functools.cache
def _made(folder, model_type, vocabulary=VOCABULARY, image=IMAGE, start=START):
    text, tower, whole = copy.deepcopy(FAMILIES[model_type])
    text["vocab_size"] = vocabulary
    tokens = {"image_token_id": image, "image_token_index": image, "vision_start_token_id": start}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=SIZES | text, vision_config=tower, **tokens, **whole
    )
    torch.manual_seed(0)
    hf = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for parameter in hf.parameters():
        parameter.data = 0.2 * torch.randn_like(parameter) + (parameter.dim() == 1) * parameter.data
    return Seeing(save(hf, folder / f"seeing-{model_type}-{vocabulary}").path, hf)


def seeing(models, model_type):
    return _made(models._folder, model_type)


def drawn(shape, colour, size):
    picture = Image.new("RGB", size, "white")
    pen, box = ImageDraw.Draw(picture), (size[0] / 5, size[1] / 5, size[0] * 0.8, size[1] * 0.8)
    (pen.ellipse if shape == "circle" else pen.rectangle)(box, fill=colour)
    return picture


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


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
    hf, words = transformers, tokenizer()
    square, patches = {"height": 16, "width": 16}, {"patch_size": 4, "merge_size": 2}
    added = {
        "llava": ["<image>", "<unused>"],
        "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "mistral3": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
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
    elif model_type == "mistral3":
        pixels = hf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=4)
        processor = hf.PixtralProcessor(pixels, words, patch_size=4, spatial_merge_size=2)
    else:
        words = hf.Qwen2TokenizerFast(
            tokenizer_object=words._tokenizer, eos_token="</s>", unk_token=None, pad_token="<zero>"
        )
        sizes = {"shortest_edge": 64, "longest_edge": 64 * 64}
        pixels = hf.Qwen2VLImageProcessor(size=sizes, min_pixels=64, max_pixels=64 * 64, **patches)
        name = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}[
            model_type
        ]
        videos = hf.Qwen3VLVideoProcessor if name == "Qwen3VL" else hf.Qwen2VLVideoProcessor
        processor = getattr(hf, f"{name}Processor")(pixels, words, videos(**patches))
        placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    model = _made(models._folder, model_type, len(words), VOCABULARY, VOCABULARY + 1)
    processor.save_pretrained(model.path)
    return model, placeholder
