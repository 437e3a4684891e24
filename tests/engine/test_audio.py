"""Audio in a chat through vLLM and Qwen3-ASR's own processor."""

import base64

import numpy as np
import pytest
import torch
import transformers

from tests.support import sounds
from tests.support.engines import PAGED, engine, params
from vllm_neuron.compat.failures import BadRequest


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
