"""Video through vLLM and the family's own processor, and a tower that runs on the host."""

import base64
import io
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.support import heads, sdk
from tests.support.engines import PAGED, engine, metric, params
from tests.support.models import prompt
from tests.support.pictures import as_part, as_video_part, drawn, film, mp4, png, with_processor
from vllm_neuron.compat.failures import BadRequest
from vllm_neuron.core import encoder
from vllm_neuron.engine.media.measured import Undecoded

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="video needs vLLM 0.13 or later")
IMAGE, VIDEO = (f"<|vision_start|><|{each}_pad|><|vision_end|>" for each in ("image", "video"))
TEMPLATE = (
    "{% for part in messages[0].content %}the tin hen sat in the rain"
    f"{{{{ '{VIDEO}' if part.type == 'video' else '{IMAGE}' }}}}"
    "{% endfor %}and"
)
FORMATS = {"chat_template": TEMPLATE, "chat_template_content_format": "openai"}
NEWEST = "qwen3_5" if sdk.IN_CHILD else "qwen3_vl"


@pytest.fixture(scope="module", params=[NEWEST, pytest.param("qwen2_5_vl", marks=pytest.mark.slow)])
def running(models, request):
    sizes = {"max_model_len": 256, "max_num_batched_tokens": 24}
    with engine(with_processor(models, request.param)[0], **PAGED | sizes) as started:
        yield started


def chat(running, *parts, **options):
    messages = [{"role": "user", "content": list(parts)}]
    return running.llm.chat(messages, params(4, logprobs=0), **FORMATS, **options)[0]


def assert_as_hugging_face(model, output, text, videos=(), images=()):
    """Each video is its frames and their description."""
    processor = transformers.AutoProcessor.from_pretrained(model.path)
    media = {"images": list(images) or None}
    if videos:
        media |= {"videos": [frames for frames, _ in videos], "do_sample_frames": False}
        kept = "total_num_frames", "fps", "frames_indices"
        media["video_metadata"] = [{name: each[name] for name in kept} for _, each in videos]
    inputs = processor(text=text, **media, return_tensors="pt")
    inputs.pop("token_type_ids", None)
    assert inputs["input_ids"][0].tolist() == output.prompt_token_ids
    completion = output.outputs[0]
    expected = model.hf.generate(
        **inputs, max_new_tokens=len(completion.token_ids), do_sample=False, eos_token_id=None,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    best = torch.cat(expected.logits).log_softmax(-1).amax(-1).tolist()
    ours = [
        each[at].logprob for at, each in zip(completion.token_ids, completion.logprobs, strict=True)
    ]
    assert ours == pytest.approx(best, abs=2e-3)


def described(frames):
    """Two frames a second, so that no rounding of Qwen2.5-VL's seconds can matter."""
    count = len(frames)
    sizes = {"total_num_frames": count, "fps": 2, "duration": count / 2, "video_backend": "opencv"}
    return frames, sizes | {"frames_indices": list(range(count)), "do_sample_frames": False}


def test_frames_beside_an_image_and_text(running):
    red, blue = described(film("red", 4, (80, 16))), described(film("blue", 4, (16, 80)))
    square = drawn("square", "green", (24, 24))
    cases = [([red], []), ([blue], [square]), ([], []), ([red], [square])]
    texts = [
        "the tin hen sat in the rain" + VIDEO * len(videos) + " and " + IMAGE * len(images)
        for videos, images in cases
    ]
    texts[3] += " the tin hen sat in the rain" * 5  # A recurrent model keeps no short prefix.
    prompts = [
        {
            "prompt": text,
            "multi_modal_data": {k: v for k, v in zip(("video", "image"), each, strict=True) if v},
        }
        for text, each in zip(texts, cases, strict=True)
    ]
    outputs = running.llm.generate(prompts, params(4, logprobs=0), use_tqdm=False)
    outputs += running.llm.generate(prompts[3:], params(4, logprobs=0), use_tqdm=False)
    assert outputs[-1].num_cached_tokens
    for output, text, each in zip(outputs, texts + texts[3:], cases + cases[3:], strict=True):
        assert_as_hugging_face(running.model, output, text, *each)


def test_a_file(running):
    decoded, decode = [], Undecoded.decoded

    def note(header):
        decoded.append((header, decode(header)))
        return decoded[-1][1]

    small = {"size": {"shortest_edge": 64, "longest_edge": 128}}
    is_third = running.model.hf.config.model_type != "qwen2_5_vl"
    with mock.patch.object(Undecoded, "decoded", note):
        file = mp4(film("red", 40, (80, 16)), fps=20)
        output = chat(running, as_video_part(file), mm_processor_kwargs=None if is_third else small)
    ((header, video),) = decoded
    video = getattr(video, "media", video)
    assert (header.frames, header.height, header.width) == video[0].shape[:3]
    assert header.frames < 40 and len(output.outputs[0].token_ids) == 4
    if is_third:
        assert_as_hugging_face(
            running.model, output, f"the tin hen sat in the rain{VIDEO}and", [video]
        )


def test_videos_that_cannot_be_served_are_refused_before_they_are_decoded(running, monkeypatch):
    file, large = mp4(film("red", 8)), {"size": {"shortest_edge": 10**5, "longest_edge": 10**6}}
    Image.new("RGB", (64, 64)).save(jpeg := io.BytesIO(), "JPEG")
    jpegs = ",".join([base64.b64encode(jpeg.getvalue()).decode()] * 6)
    jpegs = {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{jpegs}"}}

    def generate(frames):
        given = {"prompt": VIDEO, "multi_modal_data": {"video": described(frames)}}
        return running.llm.generate(given | {"mm_processor_kwargs": large}, params(1))

    with mock.patch.object(Undecoded, "decoded") as decode:
        for request, cause in (
            (lambda: chat(running, as_video_part(b"")), "video cannot be read: it is empty"),
            (
                lambda: chat(running, as_video_part(b"no film" * 99)),
                "video cannot be read: .*corrupt",
            ),
            (lambda: chat(running, as_video_part(file[: len(file) // 2])), "cannot be read"),
            (
                lambda: chat(running, *[as_video_part(file)] * 12),
                r"12 video\(s\) of \d+ frames take",
            ),
            (
                lambda: chat(running, as_video_part(file), mm_processor_kwargs=large),
                "limited to 256",
            ),
            (lambda: chat(running, jpegs, mm_processor_kwargs=large), "of 6 frames take"),
            (lambda: generate(np.zeros((6, 64, 64, 3), np.uint8)), "of 6 frames take"),
            (lambda: generate(np.zeros((0, 64, 64, 3), np.uint8)), "has no frames"),
        ):
            with pytest.raises(BadRequest, match=cause):
                request()
        monkeypatch.setenv("VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES", "9000")
        with pytest.raises(BadRequest, match="limit is 9,000"):
            chat(running, as_video_part(file))
        monkeypatch.undo()
    assert not decode.called
    assert chat(
        running, as_video_part(file), as_part(png(drawn("circle", "red", (16, 16))))
    ).finished


@pytest.mark.slow
@pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
@pytest.mark.parametrize("where", ["cpu", "static"])
def test_media_beside_the_models_own_draft_head(models, where):
    model = heads.mtp(models, NEWEST, is_good=True, has_processor=True)
    options = {"speculative_config": model.speculative_config(2), "max_model_len": 256}
    video, image = described(film("red", 4, (80, 16))), drawn("square", "green", (24, 24))
    cases = {f"the {VIDEO} and": ([video], []), f"a hen {IMAGE}": ([], [image]), "tin": ([], [])}
    prompts = [
        {"prompt": text, "multi_modal_data": {"video": videos} if videos else {"image": images}}
        if videos or images
        else text
        for text, (videos, images) in cases.items()
    ]
    with engine(model, where, **PAGED | options) as running:
        running.worker.model_runner.stepper.drafter.policy = None  # It then always drafts.
        outputs = running.llm.generate(prompts, params(12, logprobs=0), use_tqdm=False)
        assert metric("vllm:spec_decode_num_accepted_tokens_total") > 9
    for output, (text, each) in zip(outputs, cases.items(), strict=True):
        assert_as_hugging_face(model, output, text, *each)


@pytest.mark.skipif(sdk.IS_REAL, reason="it needs the stand-in's faults")
def test_other_requests_go_on_while_the_host_encodes(models):
    """The tower's graphs do not compile. Its thread is held until a later request has finished."""
    model, _ = with_processor(models, NEWEST)
    text, encode, may_go_on, seen = f"the hen {VIDEO} and", encoder._encoded, threading.Event(), []
    videos = [described(film(colour, 4)) for colour in ("red", "blue", "green")]

    def held(tower, inputs):
        seen.append(inputs)
        assert may_go_on.wait(60), "The engine waited for the tower."
        return encode(tower, inputs)

    faults = {"SDK_ON_CPU_COMPILE_FAILS": "vision_:70"}
    with (
        engine(model, "static", faults, max_model_len=128, max_num_seqs=2, **PAGED) as running,
        mock.patch.object(encoder, "_encoded", held),
    ):
        core, outputs = running.llm.llm_engine, {}
        for index, video in enumerate(videos):
            given = {"prompt": text, "multi_modal_data": {"video": video}}
            core.add_request(str(index), given, params(4, logprobs=0))
        core.add_request("text", {"prompt_token_ids": prompt(9)}, params(12))
        while core.has_unfinished_requests():
            outputs |= {each.request_id: each for each in core.step() if each.finished}
            if list(outputs) == ["text"] and not may_go_on.is_set():
                core.abort_request(["1"])
                core.step(), core.step()
                may_go_on.set()
    assert list(outputs) == ["text", "0", "2"] and len(seen) == 2
    for index in 0, 2:
        assert_as_hugging_face(model, outputs[str(index)], text, [videos[index]])
