"""SmolVLM over HTTP, on pictures that are drawn here."""

import json
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
import transformers
from PIL import Image

from tests.support import sdk
from tests.support.pictures import as_part, drawn, picture_site, png
from tests.support.server import serve
from vllm_neuron.compat.versions import RELEASE

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="images need vLLM 0.13 or later")
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What shape and colour is this?"
# By default every picture becomes 17 tiles, which take minutes on a CPU.
ONE_TILE = {"size": {"longest_edge": 512}}


def message(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


@torch.no_grad()
def by_hugging_face(model, processor, pictures, count):
    text = processor.apply_chat_template(
        message(*[{"type": "image"}] * len(pictures)), add_generation_prompt=True
    )
    inputs = processor(text=text, images=pictures or None, return_tensors="pt", **ONE_TILE)
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0]
    return processor.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_smolvlm_equals_hugging_face(tmp_path):
    circle, square = drawn("circle", "red", (96, 64)), drawn("square", "blue", (50, 120))
    flags = ["--max-model-len", "512", "--limit-mm-per-prompt", '{"image": 2}']
    flags += ["--mm-processor-kwargs", json.dumps(ONE_TILE)]
    flags += ["--allowed-media-domains", "127.0.0.1"]
    flags += ["--trust-request-mm-kwargs"] if RELEASE >= (0, 35) else []
    env = {"VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0"}  # The chart sets this with its list of domains.
    with serve(MODEL, "cpu", tmp_path, *flags, env=env) as server:

        def ask(*parts, **more):
            answer = server.client.chat.completions.create(
                model=MODEL, messages=message(*parts), temperature=0, max_tokens=8, extra_body=more
            )
            return answer.choices[0].message.content

        cases = [[circle], [square], [], [square, circle]]
        with ThreadPoolExecutor(len(cases)) as pool:
            answers = list(pool.map(lambda each: ask(*(as_part(png(one)) for one in each)), cases))
        video = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
        for parts, cause in (
            ([as_part(png(circle))] * 3, "At most 2 image"),
            ([as_part(b"no picture")], "(?i)image"),
            ([as_part(png(Image.new("1", (10_000, 10_000))))], "largest has 100,000,000"),
            ([video], "has a video"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                ask(*parts)
        with pytest.raises(openai.BadRequestError, match="take 832 tokens"):
            ask(as_part(png(circle)), mm_processor_kwargs={"size": {"longest_edge": 2048}})
        with picture_site(png(circle)) as (port, asked):
            assert ask(as_part(f"http://127.0.0.1:{port}/allowed")) == answers[0]
            for url in f"http://localhost:{port}/unlisted", f"http://127.0.0.1:{port}/moved":
                with pytest.raises(openai.BadRequestError):
                    ask(as_part(url))
        assert asked == ["/allowed", "/moved"]
        circle.save(tmp_path / "circle.png")
        example = runpy.run_path(str(Path(__file__).parents[2] / "examples/image_question.py"))
        longer = example["ask"](str(tmp_path / "circle.png"), QUESTION, f"{server.url}/v1")
        assert longer.startswith(answers[0])
        assert server.metric("neuron:graph_calls_total", graph="vision") == 2
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL).float()
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    assert answers == [by_hugging_face(model, processor, each, 8) for each in cases]
    assert answers[0] != answers[1]
