"""The start-up log says what runs, and what was switched off and why."""

import logging
import re
from dataclasses import replace
from unittest import mock

import pytest

from tests.support import sdk
from tests.support.engines import configure, engine
from tests.support.multimodal import multimodal
from tests.support.pictures import as_part, with_processor
from vllm_neuron.device.interface import Capabilities
from vllm_neuron.engine import summary
from vllm_neuron.settings.resolve import spec_of

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="vLLM 0.9.2 has other defaults, and no media")


def rows(text, name):
    """pytest may catch a record twice."""
    return list(dict.fromkeys(re.findall(rf"  {name}: +(.*)", text)))


def described(config, **capabilities):
    return summary.describe(config, spec_of(config), Capabilities(0, **capabilities), [], {})


def test_the_text_half_of_a_model_in_cpu_mode(models, log):
    model, name = multimodal(models, "gemma3"), "Gemma3ForConditionalGeneration"
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "draft_tensor_parallel_size": 1}
    flags = {"enable_prefix_caching": False, "enable_expert_parallel": True}
    flags |= {"limit_mm_per_prompt": {"image": 0}, "speculative_config": drafts}
    with engine(model, **flags) as running, pytest.raises(Exception, match="the flags allow none"):
        running.llm.chat([{"role": "user", "content": [as_part(b"")]}])
    text = log.text
    assert rows(text, "model") == [name] and f"Resolved architecture: {name}" in text
    assert rows(text, "drafts") == ["ngram, up to 2 in a step"]
    assert rows(text, "off") == [
        "media (because the flags allow none)",
        "prefix caching (as you set)",
        "chunked prefill (because prefix caching is off, as you set)",
        "async scheduling (because these drafts are made from the last step's tokens)",
    ]
    (ignored,) = rows(text, "ignored")
    assert "--enable-expert-parallel, --speculative-config.draft_tensor_parallel_size (" in ignored
    assert rows(text, "sampler") == ["on the host (since CPU mode has no device)"]


def test_nothing_is_off_by_default(llama):
    text = described(configure(llama))
    assert not rows(text, "off") and not rows(text, "ignored")


def test_the_size_from_which_the_host_encodes_images(models):
    config = configure(with_processor(models, "qwen2_5_vl")[0], max_model_len=256)
    assert rows(described(config), "media") == ["image and video, encoded on the host"]
    spec = replace(spec_of(config), cpu=False)
    for largest, ending in (64, "more than 64 tokens"), (256, "on the device"), (0, "on the host"):
        text = summary.describe(config, spec, Capabilities(0, largest_tower_bucket=largest), [], {})
        assert rows(text, "media")[0].endswith(ending)


def test_a_scheduler_of_the_users_own_keeps_its_warning(llama, log):
    scheduler = configure(llama, scheduler_cls="queue.LifoQueue").scheduler_config
    with mock.patch.object(logging.getLogger("vllm.config.scheduler"), "handlers", [log.handler]):
        scheduler.get_scheduler_cls()
    assert "Using custom scheduler class queue.LifoQueue" in log.text
