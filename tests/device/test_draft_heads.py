"""MTP and EAGLE-3 heads on static graphs, below vLLM.

Answers stay right with a broken head, so these tests compare the drafts themselves.
"""

from dataclasses import replace

import pytest

from tests.support import heads, sdk
from tests.support.architectures import tiny
from tests.support.devices import make_spec, opened
from tests.support.models import prompt
from vllm_neuron import frameworks
from vllm_neuron.device.interface import Mode, Outputs, Row
from vllm_neuron.device.spec import Paging
from vllm_neuron.frameworks.registry import STATIC

needs_5 = pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
DRAFTS, BLOCK = 3, 8


def spec_of(model, paged=True, **changes):
    sizes = {"max_len": 64, "slots": 3, "speculation": model.speculation(DRAFTS)}
    spec = make_spec(STATIC, model, **sizes | changes)
    groups = frameworks.get(STATIC).cache_groups(spec.target)
    return (
        replace(spec, paging=Paging(BLOCK, 3 * len(groups) * spec.max_len // BLOCK, 64, groups))
        if paged
        else spec
    )


def compiled(spec, **changes):
    sdk.require_model_builder()
    return opened(replace(spec, cpu=False, **changes))


class Conversation:
    """One sequence, which has only as many blocks as its cached tokens need."""

    def __init__(self, spec, slot, tokens, adapter=None):
        self.slot, self.tokens, self.adapter = slot, tokens, adapter
        count, groups = spec.max_len // BLOCK, len(spec.cache_groups)
        firsts = ((slot * groups + group) * count for group in range(groups))
        self.tables = [list(range(first, first + count))[::-1] for first in firsts]

    def row(self, start, tokens, outputs=Outputs.TOKEN, **fields):
        end = start if fields.get("mode") else start + len(tokens)
        blocks, *others = (each[: -(-end // BLOCK)] for each in self.tables)
        return Row(
            self.slot,
            start,
            tokens,
            outputs,
            adapter=self.adapter,
            blocks=blocks,
            other_blocks=others,
            **fields,
        )

    def chunk(self, start, end, outputs=Outputs.TOKEN):
        return self.row(start, self.tokens[start:end], outputs, prefix=self.tokens[:start])

    def asking(self):
        return self.row(len(self.tokens) - 1, self.tokens[-1:], mode=Mode.PROPOSE_DRAFTS)


def drafts_of(device, conversations):
    return [each.tokens for each in device.submit([each.asking() for each in conversations])()]


def assert_drafts_match(device, spec, model):
    """Three sequences go through chunks, scoring, decodes, and every count of accepted drafts."""
    assert device.capabilities.has_draft_head
    everyone = [
        Conversation(spec, *each) for each in ((2, prompt(2)), (0, prompt(17)), (1, prompt(30)))
    ]
    first, second, third = everyone

    def compare():
        expected = [model.drafts(each.tokens, DRAFTS) for each in everyone]
        assert drafts_of(device, everyone) == expected
        return expected

    device.submit([first.chunk(0, 1), second.chunk(0, 8), third.chunk(0, 11)])()
    device.submit([second.chunk(8, 16), third.chunk(11, 29, Outputs.ALL_LOGITS)])()
    for step in range(DRAFTS + 1):
        drafts = compare()
        rows = [
            each.row(len(each.tokens) - 1, each.tokens[-1:] + own, Outputs.ALL_LOGITS)
            for each, own in zip(everyone, drafts, strict=True)
        ]
        for each, own, result in zip(everyone, drafts, device.submit(rows)(), strict=True):
            theirs = model.logits(each.tokens + own)[-DRAFTS - 1 :].numpy()
            assert abs(result.logits - theirs).max() < 2e-3
            each.tokens += own[: (step + each.slot) % (DRAFTS + 1)] + prompt(1, step + each.slot)
    device.submit([each.row(len(each.tokens) - 1, each.tokens[-1:]) for each in everyone])()
    for each in everyone:
        each.tokens += prompt(1, each.slot)
    compare()
    if spec.paging and not device.capabilities.is_recurrent:
        # A prefix hit that goes on with another token, and one that leaves only the last token.
        for each, length in (first, 16), (second, 24):
            for own, shared in zip(each.tables, third.tables, strict=True):
                own[: length // BLOCK] = shared[: length // BLOCK]
            each.tokens = third.tokens[:length] + prompt(4 if each is first else 1, 9)
        device.submit([first.chunk(16, 19)])()
        compare()


@needs_5
@pytest.mark.parametrize(
    "name", ["qwen3_5_text", "qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe", "deepseek_v3"]
)
def test_mtp_in_cpu_mode(models, name):
    model = heads.mtp(models, name)
    with opened(spec := spec_of(model, paged=name != "qwen3_next")) as device:
        assert_drafts_match(device, spec, model)


@pytest.mark.parametrize(
    ("name", "layout", "taps"),
    [("llama", "plain", None), ("gemma2", "narrow", [0, 1, 1]), ("mistral", "speculators", [0, 1])],
)
def test_eagle3_in_cpu_mode(models, name, layout, taps):
    """Gemma 2 has windows in some layers, and this Mistral in all."""
    target = tiny(models, name) if taps else models.get(name, num_hidden_layers=7)
    model = heads.eagle3(target, layout, taps)
    with opened(spec := spec_of(model)) as device:
        assert_drafts_match(device, spec, model)


@needs_5
@pytest.mark.parametrize(("name", "tp"), [("qwen3_5_moe", 2), ("deepseek_v3", 2), ("glm4_moe", 1)])
def test_compiled_mtp(models, name, tp):
    model = heads.mtp(models, name)
    spec = spec_of(model, tp=tp, divides_cache=name == "deepseek_v3")
    with compiled(spec) as device:
        assert device.capabilities.feeds_back_tokens
        assert_drafts_match(device, spec, model)
