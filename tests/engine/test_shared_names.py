"""Neither an image's UUID nor a request's id stands for contents that have since changed."""

import inspect

import pytest
import torch
import transformers

from tests.engine.test_options import grammar
from tests.support import sdk
from tests.support.engines import PAGED, engine, params
from tests.support.pictures import drawn, with_processor
from vllm_neuron.compat import versions
from vllm_neuron.compat.failures import BadRequest

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="images need vLLM 0.13 or later")
streams_input = pytest.mark.skipif(versions.RELEASE < (0, 16), reason="a prompt comes whole")
CIRCLE, SQUARE = drawn("circle", "red", (40, 24)), drawn("square", "blue", (40, 24))


@pytest.fixture(scope="module")
def running(models):
    model, placeholder = with_processor(models, "llava")
    with engine(model, limit_mm_per_prompt={"image": 2}, max_model_len=128, **PAGED) as started:
        started.placeholder = placeholder
        yield started


def showing(running, *pictures, **more):
    text = f"{running.placeholder} and " * len(pictures) + "the tin hen sat in the rain " * 2
    return {"prompt": text, "multi_modal_data": {"image": list(pictures)}, **more}


def assert_sees(running, pictures, tokens, answer):
    processor = transformers.AutoProcessor.from_pretrained(running.model.path)
    pixels = processor.image_processor(pictures, return_tensors="pt")["pixel_values"]
    logits = running.model.hf(input_ids=torch.tensor([[*tokens, *answer]]), pixel_values=pixels)[0]
    assert logits[0, len(tokens) - 1 : -1].argmax(-1).tolist() == list(answer)


def test_one_uuid_for_two_images(running):
    core, outputs = running.llm.llm_engine, {}
    cases = {"first": [CIRCLE], "other": [SQUARE], "same": [CIRCLE], "both": [CIRCLE, SQUARE]}
    running.calls.clear()
    for name, pictures in cases.items():
        uuids = {"image": ["photo.png"] * len(pictures)}
        core.add_request(name, showing(running, *pictures, multi_modal_uuids=uuids), params(16))
        for _ in range(3):
            outputs |= {each.request_id: each for each in core.step()}
    while core.has_unfinished_requests():
        outputs |= {each.request_id: each for each in core.step()}
    for name, pictures in cases.items():
        output = outputs[name]
        assert_sees(running, pictures, output.prompt_token_ids, output.outputs[0].token_ids)
    assert outputs["same"].num_cached_tokens and not outputs["other"].num_cached_tokens
    # The scheduler kept them apart, so none had to compute its blocks again.
    assert sum(row.is_prefill and bool(row.tokens) for row in running.rows) == len(cases)


def part_of_stream(running, prompt, settings):
    """As AsyncLLM makes it. That class would need a process of its own for the engine."""
    process = running.llm.llm_engine.input_processor.process_inputs
    tasks = {"supported_tasks": ("generate",)}
    tasks = tasks if "supported_tasks" in inspect.signature(process).parameters else {}
    part = process("stream", prompt, settings, resumable=True, **tasks)
    part.external_req_id = "stream"
    return part


@streams_input
def test_an_image_in_a_later_part_of_a_streamed_prompt(running):
    client, tokens = running.llm.llm_engine.engine_core, []
    for prompt, count in ({"prompt": "the hen"}, 1), (showing(running, SQUARE), 8):
        part, answer = part_of_stream(running, prompt, params(count)), []
        tokens += part.prompt_token_ids  # vLLM drops the last token of each part's answer.
        client.add_request(part)
        for _ in range(count + 3):
            answer += [
                token for each in client.get_output().outputs for token in each.new_token_ids
            ]
        assert len(answer) == count
    client.abort_requests(["stream"])
    assert_sees(running, [SQUARE], tokens, answer)


@streams_input
def test_a_streamed_prompt_is_refused_a_grammar(running):
    with pytest.raises(BadRequest, match="streamed in parts"):
        part_of_stream(running, {"prompt": "the hen"}, params(**grammar(regex="[0-3]")))
