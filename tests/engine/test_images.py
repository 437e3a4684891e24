"""Each family's own processor through vLLM, and prompt embeddings."""

import io
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageFile

from tests.support import sdk
from tests.support.engines import PAGED, engine, params
from tests.support.models import prompt
from tests.support.pictures import as_part, drawn, png, with_processor
from vllm_neuron.compat.failures import BadRequest

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="these need vLLM 0.13 or later")
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("model_type", "where"),
    [
        ("qwen2_5_vl", "static"),
        *(pytest.param(each, "cpu", marks=SLOW) for each in ("llava", "gemma3", "mistral3")),
        *(pytest.param(each, "cpu", marks=SLOW) for each in ("qwen2_vl", "qwen3_vl")),
    ],
)
def test_pictures_through_the_processor(models, model_type, where):
    model, placeholder = with_processor(models, model_type)
    processor = transformers.AutoProcessor.from_pretrained(model.path)
    circle, square = drawn("circle", "red", (40, 24)), drawn("square", "blue", (40, 24))
    cases = [[circle], [square], [square, drawn("circle", "green", (16, 48))]]
    texts = ["the tin hen sat in the rain" + f" {placeholder} and" * len(each) for each in cases]
    sizes = {"max_model_len": 128, "max_num_batched_tokens": 24, "max_num_seqs": 2}
    if model_type == "gemma3":  # Its windows free blocks, and steps end within its images.
        texts = [f"the hen sat in the rain {each}" for each in texts]
        sizes |= {"block_size": 2, "max_num_batched_tokens": 3}
    with engine(model, where, limit_mm_per_prompt={"image": 2}, **PAGED | sizes) as running:
        assert running.spec.frees_blocks == (model_type == "gemma3")
        prompts = [
            {"prompt": text, "multi_modal_data": {"image": pictures}}
            for text, pictures in zip(texts * 2, cases * 2, strict=True)
        ]
        # A refusal must leave nothing behind that would harm the next request with that image.
        too_long = prompts[0] | {"prompt": texts[0] + " hen" * 128}
        with pytest.raises((ValueError, BadRequest), match="length"):
            running.llm.generate(too_long, params())
        with pytest.raises((ValueError, BadRequest), match=r"max_model_len|length"):
            running.llm.generate({"prompt_token_ids": prompt(128)}, params())
        outputs = running.llm.generate(prompts, params(4, logprobs=0), use_tqdm=False)
    assert any(each.num_cached_tokens for each in outputs)
    for output, text, pictures in zip(outputs, texts * 2, cases * 2, strict=True):
        inputs = processor(text=text, images=pictures, return_tensors="pt")
        if (
            model_type != "gemma3"
        ):  # The test tokenizer adds these, and only Gemma has a use for them.
            inputs.pop("token_type_ids", None)
        assert inputs["input_ids"][0].tolist() == output.prompt_token_ids
        expected = model.hf.generate(
            **inputs, max_new_tokens=4, do_sample=False, eos_token_id=None,
            output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        best = torch.cat(expected.logits).log_softmax(-1).amax(-1).sum()
        assert list(output.outputs[0].token_ids) == expected.sequences[0, -4:].tolist()
        assert output.outputs[0].cumulative_logprob == pytest.approx(float(best), abs=0.02)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_images_that_cannot_fit_are_refused_from_their_sizes(models):
    model, placeholder = with_processor(models, "qwen2_5_vl")
    template = "{% for part in messages[0]['content'] %}" + placeholder + "{% endfor %}"
    tiny, large, huge = (png(Image.new("1", (side, side))) for side in (4, 64, 10_000))

    def chat(*files, **options):
        messages = [{"role": "user", "content": [as_part(each) for each in files]}]
        formats = {"chat_template": template, "chat_template_content_format": "openai"}
        return running.llm.chat(messages, params(1), **formats, mm_processor_kwargs=options or None)

    def generate(*images):
        given = {"prompt": placeholder * len(images), "multi_modal_data": {"image": list(images)}}
        return running.llm.generate(given, params(1))

    with engine(model, max_model_len=128) as running:
        with (
            mock.patch.object(ImageFile.ImageFile, "load") as decode,
            mock.patch.object(transformers.BaseImageProcessor, "__call__") as process,
        ):
            for request, cause in (
                (lambda: chat(*[tiny] * 200), "At most 127 image"),
                (lambda: chat(large, large), "take 128 tokens"),
                (lambda: chat(tiny, min_pixels=10**6, max_pixels=10**7), "take 15625 tokens"),
                (lambda: chat(huge), "largest has 100,000,000"),
                (lambda: chat(b"no picture"), "cannot be read"),
                (lambda: generate(*[Image.open(io.BytesIO(large))] * 40), "take 2560 tokens"),
                (lambda: generate(Image.open(io.BytesIO(huge))), "largest has 100,000,000"),
                (lambda: generate(np.zeros((64, 64, 3)), np.zeros((3, 64, 64))), "take 128 tokens"),
            ):
                with pytest.raises(BadRequest, match=cause):
                    request()
        assert not decode.called and not process.called
        # The same images fit once the request has them scaled down.
        (output,) = chat(large, large, min_pixels=64, max_pixels=32 * 32)
        assert output.prompt_token_ids.count(model.hf.config.image_token_id) == 32


def test_prompt_embeddings(llama):
    """Two prompts of equal length differ only in their embeddings, and share a batch with text."""
    prompts = [prompt(40, 1), prompt(40, 2), prompt(40, 1)[:35] + prompt(5)]
    embedded = [llama.hf.get_input_embeddings()(torch.tensor(each)) for each in prompts]
    sizes = {"max_model_len": 64, "max_num_batched_tokens": 24}
    with engine(llama, enable_prompt_embeds=True, **PAGED, **sizes) as running:
        given = [*({"prompt_embeds": each} for each in embedded), {"prompt_token_ids": prompt(9)}]
        outputs = running.llm.generate(given, params(), use_tqdm=False)
        with pytest.raises(BadRequest, match=r"of shape \[tokens, 64\]"):
            running.llm.generate({"prompt_embeds": torch.ones(3, 63)}, params())
    assert [list(each.outputs[0].token_ids) for each in outputs] == [
        llama.greedy(each, 8) for each in (*prompts, prompt(9))
    ]
