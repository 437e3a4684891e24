"""Each family's own processor through vLLM, and prompt embeddings."""

import io
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageFile

from tests.support import sdk
from tests.support.engines import PAGED, configure, engine, params
from tests.support.models import prompt
from tests.support.pictures import as_part, drawn, png, with_processor
from vllm_neuron.compat.failures import BadRequest
from vllm_neuron.device.spec import Part
from vllm_neuron.frameworks.static.graph import encoder
from vllm_neuron.frameworks.static.graph.shapes import GraphShapes
from vllm_neuron.settings.resolve import spec_of

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="these need vLLM 0.13 or later")
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("model_type", "where"),
    [
        ("qwen2_5_vl", "static"),
        *(pytest.param(each, "cpu", marks=SLOW) for each in ("llava", "gemma3", "mistral3")),
        *(pytest.param(each, "cpu", marks=SLOW) for each in ("qwen2_vl", "qwen3_vl", "llama4")),
        ("gemma4", "cpu"),
        pytest.param("gemma4", "static", marks=SLOW),
        pytest.param("qwen3_5_moe", "cpu", marks=SLOW),
    ],
)
def test_pictures_through_the_processor(models, model_type, where):
    model, placeholder = with_processor(models, model_type)
    processor = transformers.AutoProcessor.from_pretrained(model.path)
    circle, square = drawn("circle", "red", (40, 24)), drawn("square", "blue", (40, 24))
    cases = [[circle], [square], [square, drawn("circle", "green", (16, 48))]]
    texts = ["the tin hen sat in the rain" + f" {placeholder} and" * len(each) for each in cases]
    sizes = {"max_model_len": 128, "max_num_batched_tokens": 24, "max_num_seqs": 2}
    if model_type == "gemma4":  # Each image takes about 70 tokens.
        sizes["max_model_len"] = 256
    if model_type == "gemma3":  # Its windows free blocks, and steps end within its images.
        texts = [f"the hen sat in the rain {each}" for each in texts]
        sizes |= {"block_size": 2, "max_num_batched_tokens": 3}
    with engine(model, where, limit_mm_per_prompt={"image": 2}, **PAGED | sizes) as running:
        assert running.spec.frees_blocks == (model_type in ("gemma3", "gemma4", "llama4"))
        prompts = [
            {"prompt": text, "multi_modal_data": {"image": pictures}}
            for text, pictures in zip(texts * 2, cases * 2, strict=True)
        ]
        # A refusal must leave nothing behind that would harm the next request with that image.
        too_long = prompts[0] | {"prompt": texts[0] + " hen" * 256}
        with pytest.raises((ValueError, BadRequest), match="length"):
            running.llm.generate(too_long, params())
        with pytest.raises((ValueError, BadRequest), match=r"max_model_len|length"):
            running.llm.generate({"prompt_token_ids": prompt(sizes["max_model_len"])}, params())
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


@pytest.mark.parametrize("reranks", [False, True])
def test_a_model_embeds_and_reranks_pictures(models, reranks):
    """These are the settings of Qwen3-VL-Embedding and of Qwen3-VL-Reranker."""
    model, placeholder = with_processor(models, "qwen3_vl")
    processor = transformers.AutoProcessor.from_pretrained(model.path)
    cases = [[drawn("circle", "red", (40, 24))], [], [drawn("square", "blue", (16, 48))] * 2]
    texts = ["the tin hen" + f" {placeholder} and" * len(each) for each in cases]
    prompts = [
        {"prompt": text} | ({"multi_modal_data": {"image": pictures}} if pictures else {})
        for text, pictures in zip(texts, cases, strict=True)
    ]
    head = {"architectures": ["Qwen3VLForSequenceClassification"]}
    head |= {"classifier_from_token": ["n", "e"], "is_original_qwen3_reranker": True}
    flags = {"runner": "pooling", "max_model_len": 64, "hf_overrides": head if reranks else {}}
    with engine(model, **flags) as running:
        outputs = (running.llm.classify if reranks else running.llm.embed)(prompts, use_tqdm=False)
        if reranks:
            template = "{{ messages[0].content }}{{ messages[1].content }}"
            document = {"content": [as_part(png(cases[0][0])), {"type": "text", "text": " and"}]}
            (scored,) = running.llm.score("the tin hen ", document, chat_template=template)
            assert scored.outputs.score == pytest.approx(outputs[0].outputs.probs[0], abs=1e-5)
    no, yes = processor.tokenizer.convert_tokens_to_ids(head["classifier_from_token"])
    for output, text, pictures in zip(outputs, texts, cases, strict=True):
        inputs = processor(text=text, images=pictures or None, return_tensors="pt")
        inputs.pop("token_type_ids", None)
        with torch.no_grad():
            last = model.hf.model(**inputs).last_hidden_state[0, -1]
            logits = model.hf.lm_head(last)
        expected = (logits[yes] - logits[no]).sigmoid()[None] if reranks else last / last.norm()
        given = output.outputs.probs if reranks else output.outputs.embedding
        assert given == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "kind", "flags", "cause"),
    [
        ("llama4", "video", {}, "gives it only image beside text"),
        ("qwen2_5_vl", "audio", {}, "gives it only image and video beside text"),
        ("qwen2_5_vl", "image", {"skip_tokenizer_init": True}, "need the model's processor"),
        (None, "image", {}, "has no tower"),
    ],
)
def test_a_limit_for_what_cannot_be_served_stops_the_start(
    models, llama, model_type, kind, flags, cause
):
    model = with_processor(models, model_type)[0] if model_type else llama
    with pytest.raises(ValueError, match=f"asks for {kind} input.*{cause}"):
        configure(model, limit_mm_per_prompt={kind: {"count": 1}}, **flags)


def test_gemma_4s_graphs_follow_the_servers_budget_of_tokens(models):
    model, _ = with_processor(models, "gemma4")
    spec = spec_of(configure(model, "static", mm_processor_kwargs={"max_soft_tokens": 560}))
    assert max(encoder.graphs(spec.parts()[Part.TOWER]).values()) == 560
    assert GraphShapes(spec.target).widths[-1] >= 560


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
