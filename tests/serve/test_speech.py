"""The real Whisper on real speech, as static graphs in the child.

The client calls "/v1/audio/transcriptions" and "/v1/audio/translations".
"""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers

from tests.support import sdk
from tests.support.server import serve
from tests.support.sounds import RATE, as_file, spoken
from vllm_neuron.compat.versions import RELEASE

pytestmark = pytest.mark.skipif(RELEASE < (0, 16), reason="speech needs vLLM 0.16 or later")
MODEL = "openai/whisper-tiny"
WEATHER = "The weather is very nice today, and the children are playing in the garden."
TRAIN = "Please remember that the train leaves at seven in the morning."
GERMAN = "Guten Morgen. Ich habe heute keine Zeit, und morgen ist das Wetter sehr schön.", "de"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    spoken(WEATHER)
    flags = "--max-num-seqs", "2", "--dtype", "float32"
    env = {"VLLM_NEURON_PYTHON": sdk.child_python(), "VLLM_MAX_AUDIO_CLIP_FILESIZE_MB": "3"}
    with serve(MODEL, "static", tmp_path_factory.mktemp("speech"), *flags, env=env) as started:
        yield started


@pytest.fixture(scope="module")
def reference():
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL).float()
    processor = transformers.WhisperProcessor.from_pretrained(MODEL)

    @torch.no_grad()
    def transcribe(samples, prompt=None, **options):
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        options |= {"prompt_ids": processor.get_prompt_ids(prompt, "pt")} if prompt else {}
        tokens = model.generate(features, **options)[0]
        if options.get("return_timestamps"):
            return processor.tokenizer.decode(tokens, output_offsets=True)["offsets"]
        return processor.decode(tokens, skip_special_tokens=True)

    return transcribe


def ask(server, file, route="transcriptions", **options):
    file = file if isinstance(file, bytes) else as_file(file)
    create = getattr(server.client.audio, route).create
    return create(model=MODEL, file=("speech", io.BytesIO(file)), temperature=0, **options)


def encoded(server):
    return server.metric("neuron:graph_calls_total", graph="audio")


def test_clips_at_once_equal_hugging_face(server, reference):
    """None names its language, so each clip goes to the model twice, and is encoded once."""
    clips, before = [spoken(WEATHER), spoken(*GERMAN), spoken(TRAIN)], encoded(server)
    with ThreadPoolExecutor() as pool:
        texts = [each.text for each in pool.map(lambda clip: ask(server, clip), clips)]
    assert texts == list(map(reference, clips))
    assert "garden" in texts[0] and "orgen" in texts[1] and "train" in texts[2]
    assert encoded(server) - before == 3


def test_translation_a_prompt_and_a_stream(server, reference):
    clip = spoken(*GERMAN)
    assert ask(server, clip, "translations").text == reference(clip, task="translate")
    told = {"language": "en", "prompt": "TRAINS, TIMETABLES AND TICKETS."}
    assert ask(server, spoken(TRAIN), **told).text == reference(spoken(TRAIN), **told)
    events = ask(server, spoken(WEATHER), language="en", stream=True)
    parts = [each.choices[0]["delta"]["content"] for each in events]
    assert len(parts) > 3 and "".join(parts) == reference(spoken(WEATHER), language="en")


def test_timestamps_in_a_recording_of_more_than_30_seconds(server, reference):
    """vLLM cuts it at the quietest moment of the 30th second, here at that second's start."""
    first, pause = np.zeros(29 * RATE, np.float32), np.zeros(RATE, np.float32)
    speech = np.concatenate([spoken(WEATHER), pause, spoken(TRAIN)])
    first[: len(speech)] = speech
    chunks = first, np.concatenate([pause, spoken(WEATHER)])
    recording = np.concatenate(chunks)
    answer = ask(server, recording, language="en", response_format="verbose_json")
    expected = [
        (each["text"], start + each["timestamp"][0], start + each["timestamp"][1])
        for start, chunk in zip((0, 29), chunks, strict=True)
        for each in reference(chunk, language="en", return_timestamps=True)
    ]
    assert len(expected) > 2
    for segment, (text, *times) in zip(answer.segments, expected, strict=True):
        assert (segment.text, [segment.start, segment.end]) == (text, pytest.approx(times))
    words = [word for each in chunks for word in reference(each, language="en").split()]
    assert ask(server, recording, language="en").text.split() == words


@pytest.mark.parametrize(
    ("kind", "rate", "channels"),
    [("WAV", 8000, 2), ("MP3", 44100, 2), ("FLAC", 48000, 1), ("OGG", 22050, 2)],
)
def test_formats(server, kind, rate, channels):
    answer = ask(server, as_file(spoken(WEATHER), kind, rate, channels), language="en")
    assert "today" in answer.text


def test_bad_files_and_a_killed_device_harm_no_request(server, reference):
    clip, flac = spoken(TRAIN), as_file(spoken(TRAIN), "FLAC")
    restarts = server.metric("neuron:device_restarts_total")
    events = ask(server, clip, language="en", stream=True)
    parts = [next(events).choices[0]["delta"]["content"]]
    server.descendants("vllm_neuron.ipc.child")[0].kill()
    for file, cause in (
        (b"", "empty"),
        (as_file(np.zeros(0, np.float32)), "empty"),
        (b"no sound" * 99, "corrupt"),
        (flac[:100] + bytes(len(flac)), "corrupt|Invalid"),
        (as_file(np.full(RATE, np.nan, np.float32)), "corrupt"),
        (as_file(np.zeros(601 * RATE, np.float32), "FLAC"), "VLLM_MAX_AUDIO_DECODE_DURATION_S"),
        (bytes(4 << 20), "file size"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(server, file, language="en")
    parts += [each.choices[0]["delta"]["content"] for each in events]
    assert "".join(parts) == ask(server, clip, language="en").text == reference(clip, language="en")
    assert server.metric("neuron:device_restarts_total") == restarts + 1
