"""vLLM starts on multimodal and quantized checkpoints, and follows overrides of RoPE."""

import base64
import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.device.test_config_reading import FACTOR, ORIGINAL, SAVED, SPELLINGS, assert_yarn
from tests.support.engines import Request, configure, engine, params
from tests.support.models import prompt
from tests.support.multimodal import FAMILIES, multimodal
from tests.support.quantized import FORMATS, quantized
from tests.support.server import serve
from vllm_neuron.compat.failures import BadRequest
from vllm_neuron.settings.checkpoint import read_config
from vllm_neuron.settings.resolve import spec_of

PICTURE = Image.new("RGB", (28, 28), "teal")


def media_parts():
    """A part of a chat message for each medium. None of them names a place to fetch from."""
    PICTURE.save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    return {
        "an image": {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        "a video": {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{data}"}},
        "audio": {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
    }


def chat(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": "the tin hen"}, *parts]}]


def described(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return SimpleNamespace(path=str(folder))


def test_a_quantized_multimodal_checkpoint_serves_text_and_refuses_media(models, tmp_path, log):
    """The folder has no processor's files, so vLLM would fail if it loaded one."""
    model = quantized(multimodal(models, "gemma3"), "gptq-desc-act", tmp_path / "gptq")
    with pytest.raises(ValueError, match=r"asks for image input.*need the model's processor"):
        configure(model, limit_mm_per_prompt={"image": 1})
    with engine(model, quantization="gptq") as running:
        data = {"image": PICTURE, "video": np.zeros((2, 28, 28, 3)), "audio": (np.zeros(99), 16000)}
        for (name, part), medium in zip(media_parts().items(), data.items(), strict=True):
            with pytest.raises(BadRequest, match=f"This request has {name}"):
                running.llm.chat(chat(part), params())
            for text in {"prompt": "the tin hen"}, {"prompt_token_ids": prompt(5)}:
                with pytest.raises(BadRequest, match=f"This request has {name}"):
                    running.llm.generate(text | {"multi_modal_data": dict([medium])}, params())
        running.assert_greedy(*running.run(Request(prompt(9)), Request(prompt(14), arrives=2)))
        (answer,) = running.llm.chat(chat(), params())
        assert list(answer.outputs[0].token_ids) == model.greedy(answer.prompt_token_ids, 8)
    assert "text decoder (gemma3_text)" in log.text and "stored as GPTQ" in log.text


@pytest.mark.slow
def test_a_server_refuses_media_with_a_400(models, tmp_path):
    model = multimodal(models, "llava")
    flags = "--served-model-name", "m", "--max-model-len", "64", "--dtype", "float32"
    with serve(model.path, "cpu", tmp_path, *flags) as server:
        for name, part in media_parts().items():
            for stream in False, True:
                body = {"model": "m", "messages": chat(part), "stream": stream}
                response = server.http.post("/v1/chat/completions", json=body)
                assert response.status_code == 400 and f"has {name}" in response.text
        assert server.complete(prompt(9), 6) == model.greedy(prompt(9), 6)


@pytest.mark.parametrize("family", FAMILIES)
def test_vllm_takes_each_family_as_a_text_model(models, family):
    config = configure(multimodal(models, family), max_model_len=64)
    assert spec_of(config).model.config["model_type"] == FAMILIES[family][0]
    assert not config.model_config.is_multimodal_model


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("awq", "awq"),
        ("gptq-desc-act", "gptq_marlin"),
        ("fp8-block", "fp8"),
        ("ct-w4", "compressed-tensors"),
        ("modelopt-fp8", "modelopt"),
        ("modelopt-nvfp4", "modelopt_fp4"),
        ("modelopt-mixed", None),
        ("mxfp4", "mxfp4"),
    ],
)
def test_vllms_own_quantization_stays_out_of_the_way(llama, tmp_path, name, flag):
    stored = FORMATS[name][1] if name in FORMATS else {"quant_method": name}
    if "quantization" in stored:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(stored))
    extra = {} if "quantization" in stored else {"quantization_config": stored}
    model = described(tmp_path, llama.checkpoint.config | extra)
    config = configure(model, dtype="float32", quantization=flag)
    assert (config.quant_config, config.cache_config.cache_dtype) == (None, "auto")
    spec = spec_of(config)
    assert spec.model.stored_format and not spec.quantization
    assert spec.model.config == llama.checkpoint.config


def test_a_flag_for_another_format_is_refused(llama, tmp_path):
    model = described(
        tmp_path, llama.checkpoint.config | {"quantization_config": FORMATS["awq"][1]}
    )
    with pytest.raises(ValueError, match=r"\(gptq\) .* stored as AWQ"):
        configure(model, quantization="gptq")


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("saved", ["by 4", "by 5"])
def test_yarn_lengthens_the_model(models, llama, tmp_path, saved, spelling):
    text = {k: v for k, v in llama.checkpoint.config.items() if not k.startswith("rope_")}
    text |= SAVED[saved]
    whole = read_config(multimodal(models, "llava").path) | {"text_config": text}
    changes, length = SPELLINGS[spelling], int(FACTOR * ORIGINAL)
    for config, given in (text, changes), (whole, changes), (whole, {"text_config": changes}):
        model, given = described(tmp_path, config), json.loads(json.dumps(given))
        spec = spec_of(configure(model, hf_overrides=given))
        assert spec.max_len == length > text["max_position_embeddings"]
        assert_yarn(spec.model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "of_next_year"}, "does not know the model type 'of_next_year', so"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized in the hqq format"),
        (
            {
                "model_type": "mllama",
                "architectures": ["MllamaForConditionalGeneration"],
                "text_config": {},
            },
            "attend to the image inside its decoder",
        ),
    ],
)
def test_our_sentence_comes_before_vllms_exception(llama, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        configure(described(tmp_path, llama.checkpoint.config | changes))
