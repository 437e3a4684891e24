"""Audio through vLLM and a model's own processor: Qwen3-ASR in a chat, and Whisper offline."""

import base64

import numpy as np
import openai
import pytest
import torch
import transformers
from vllm import SamplingParams

from tests.support import sounds
from tests.support.engines import PAGED, engine, params
from tests.support.models import Model
from tests.support.server import serve
from vllm_neuron.compat.failures import BadRequest
from vllm_neuron.compat.versions import RELEASE


def tone(seconds, pitch):
    times = np.arange(int(seconds * sounds.RATE)) / sounds.RATE
    return (0.5 * np.sin(pitch * times * (1 + times))).astype(np.float32)


def message(*files):
    parts = [
        {
            "type": "input_audio",
            "input_audio": {"data": base64.b64encode(each).decode(), "format": "wav"},
        }
        for each in files
    ]
    return [{"role": "user", "content": [{"type": "text", "text": "the tin hen sat"}, *parts]}]


@pytest.mark.parametrize(
    ("where", "is_first_layout"),
    [("cpu", True), pytest.param("static", False, marks=pytest.mark.slow)],
)
def test_clips_in_a_chat(models, where, is_first_layout):
    model = sounds.qwen_asr(models)
    processor = transformers.AutoProcessor.from_pretrained(model.path)
    model = sounds.as_qwen_first_saved_it(model) if is_first_layout else model
    cases = [[tone(2.37, 900)], [tone(4.5, 300)], [], [tone(2.37, 900)]]
    sizes = {"max_model_len": 128, "max_num_batched_tokens": 24}
    with engine(model, where, **PAGED | sizes) as running:
        assert running.worker.get_supported_tasks() == ("generate", "transcription")
        for file, cause in (
            (b"no sound" * 9, "corrupt"),
            (sounds.as_file(np.zeros(0, np.float32)), "empty"),
            (sounds.as_file(np.full(9000, np.nan, np.float32)), "not finite"),
            (
                sounds.as_file(tone(12, 100), "FLAC", 44100, 2),
                "12 seconds of audio take 156 tokens",
            ),
        ):
            with pytest.raises((BadRequest, ValueError), match=cause):
                running.llm.chat(message(file), params())
        messages = [message(*map(sounds.as_file, each)) for each in cases]
        outputs = running.llm.chat(messages[:3], params(4, logprobs=0), use_tqdm=False)
        outputs += running.llm.chat(messages[3:], params(4, logprobs=0), use_tqdm=False)
    assert outputs[3].num_cached_tokens
    for output, clips in zip(outputs, cases, strict=True):
        inputs = {"input_ids": torch.tensor([output.prompt_token_ids])}
        if clips:
            text = "the tin hen sat<|audio_start|><|audio_pad|><|audio_end|>"
            inputs = processor(text=text, audio=clips)
            assert inputs["input_ids"][0].tolist() == output.prompt_token_ids
        expected = model.hf.generate(
            **inputs, max_new_tokens=4, do_sample=False, eos_token_id=None,
            output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        best = torch.cat(expected.logits).log_softmax(-1).amax(-1).sum()
        assert output.outputs[0].cumulative_logprob == pytest.approx(float(best), abs=5e-3)


@pytest.mark.slow
def test_a_chat_and_a_transcription_over_http(models, tmp_path):
    model, file = sounds.qwen_asr(models), sounds.as_file(tone(2.37, 900), "FLAC", 44100, 2)
    with serve(model.path, "cpu", tmp_path, "--max-model-len", "128") as server:
        client, options = server.client, {"model": model.path, "temperature": 0}
        for bad, cause in (b"no sound" * 9, "corrupt"), (sounds.as_file(tone(12, 9)), "12 seconds"):
            with pytest.raises(openai.BadRequestError, match=cause):
                client.chat.completions.create(messages=message(bad), **options)
        answer = client.chat.completions.create(messages=message(file), max_tokens=3, **options)
        assert answer.usage.prompt_tokens > 31 and answer.usage.completion_tokens == 3
        heard = client.audio.transcriptions.create(file=("speech", file), language="en", **options)
        assert heard.usage.seconds == 3
        assert server.metric("neuron:graph_calls_total", graph="audio")


@pytest.mark.slow
@pytest.mark.skipif(RELEASE < (0, 16), reason="speech needs vLLM 0.16 or later")
def test_whisper_in_the_llm_class():
    name, start = "openai/whisper-tiny", "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    speech = sounds.spoken("The children are playing in the garden.")

    def heard(samples):
        given = {"prompt": start, "multi_modal_data": {"audio": (samples, sounds.RATE)}}
        return running.llm.generate(given, SamplingParams(temperature=0, max_tokens=20))[0]

    model = Model(name, transformers.WhisperForConditionalGeneration.from_pretrained(name))
    with engine(model, "cpu", max_model_len=64) as running:
        with pytest.raises(BadRequest, match="this clip has 31"):
            heard(tone(31, 100))
        with pytest.raises((BadRequest, ValueError), match="audio"):
            running.llm.generate(start, params())
        assert "garden" in heard(speech).outputs[0].text
