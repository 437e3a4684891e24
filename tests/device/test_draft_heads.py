"""MTP and EAGLE-3 heads on static graphs, below vLLM.

Answers stay right with a broken head, so these tests compare the drafts themselves.
"""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support import heads, sdk
from tests.support.architectures import tiny
from tests.support.devices import make_spec, opened
from tests.support.models import prompt
from tests.support.multimodal import multimodal
from tests.support.published import CHECKPOINTS
from tests.support.quantized import quantized, tensors_of
from vllm_neuron import frameworks
from vllm_neuron.builds import key
from vllm_neuron.builds.compiling import CompileError
from vllm_neuron.builds.failures import Failure
from vllm_neuron.checks import startup
from vllm_neuron.device.interface import IS_EMBEDDED, Embedded, Mode, Outputs, Row, text_positions
from vllm_neuron.device.spec import (
    FEW_BUCKETS,
    NO_DRAFT_HEAD,
    PLAIN_GRAPHS,
    Lora,
    Paging,
    Spec,
    Speculation,
)
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.cost.model import CostModel
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.frameworks.static.graph.shapes import GraphShapes
from vllm_neuron.frameworks.validation import audit
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.settings import framework
from vllm_neuron.settings.fallbacks import FallbackChain
from vllm_neuron.towers.base import Tower

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="these are for transformers 4.57 and 5")
needs_5 = pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
slow = pytest.mark.slow
DRAFTS, BLOCK = 3, 8


def spec_of(model, paged=True, **changes):
    sizes = {"max_len": 64, "slots": 3, "speculation": model.speculation(DRAFTS)}
    spec = make_spec(STATIC, model, **sizes | changes)
    groups = frameworks.get(STATIC).cache_groups(spec.target)
    return (
        replace(
            spec, paging=Paging(BLOCK, spec.slots * len(groups) * spec.max_len // BLOCK, 64, groups)
        )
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
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5_moe", {"tp": 2}),
        pytest.param("deepseek_v3", {"tp": 2, "divides_cache": True}, marks=slow),
        pytest.param("glm4_moe", {}, marks=slow),
        pytest.param("glm4_moe", {"tp": 8, "divides_cache": True}, marks=slow),
        pytest.param("qwen3_next", {"tp": 3, "fallbacks": {PLAIN_GRAPHS}}, marks=slow),
        pytest.param("deepseek_v3", {"fallbacks": {"dense attention"}}, marks=slow),
    ],
)
def test_compiled_mtp(models, name, changes):
    model = heads.mtp(models, name)
    with compiled(spec := spec_of(model, **changes)) as device:
        assert device.capabilities.feeds_back_tokens != spec.plain_graphs
        assert_drafts_match(device, spec, model)
        assert startup.check(device, spec).logits_fault is None


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=slow)])
def test_compiled_eagle3(llama, tp):
    model = heads.eagle3(llama, "narrow", [0, 1])
    with compiled(spec := spec_of(model, paged=tp > 1, tp=tp)) as device:
        assert_drafts_match(device, spec, model)


@slow
def test_through_the_child(models, llama):
    model = heads.mtp(models, "qwen3_5") if sdk.IN_CHILD else heads.eagle3(llama, "plain", [0, 1])
    sdk.require_model_builder(in_process=False)
    spec = spec_of(model, cpu=False, tp=2, newer_transformers=sdk.IN_CHILD)
    with opened(spec, python=sdk.child_python()) as device:
        assert_drafts_match(device, spec, model)


@slow
def test_long_rows_take_every_graph_that_drafts(llama):
    model, lengths = heads.eagle3(llama, "plain", [0, 1]), (1000, 9, 130, 513, 257, 640)
    spec = spec_of(model, slots=6, max_len=1000)
    everyone = [Conversation(spec, *each) for each in enumerate(map(prompt, lengths))]
    expected = [model.drafts(each.tokens, DRAFTS) for each in everyone]
    with compiled(spec) as device:
        device.submit([each.chunk(0, len(each.tokens) - 1) for each in everyone])()
        for some in slice(1), slice(1, 3), slice(6):
            assert drafts_of(device, everyone[some]) == expected[some]


@needs_5
def test_a_good_head_is_mostly_right(models):
    model = heads.mtp(models, "qwen3_5_text", is_good=True)
    prompts = [prompt(9, seed) for seed in range(20)]
    assert sum(model.drafts(each, 1) == model.greedy(each, 1) for each in prompts) >= 12


def test_each_row_drafts_from_its_own_adapter(llama, adapters):
    model = heads.eagle3(llama, "plain", [0, 1])
    with opened(spec := spec_of(model, lora=Lora(2, 8))) as device:
        everyone = [
            Conversation(spec, at, prompt(12), each) for at, each in enumerate((1, None, 0))
        ]
        for index in 0, 1:
            device.set_adapter(index, adapters[index].path)
        device.submit([each.chunk(0, 11) for each in everyone])()
        targets = adapters[1].hf, llama.hf, adapters[0].hf
        expected = [model.drafts(prompt(12), DRAFTS, each) for each in targets]
        assert drafts_of(device, everyone) == expected and expected[0] != expected[1]


@needs_5
def test_the_head_reads_a_prompts_vectors_and_its_rotary_positions(models, monkeypatch):
    """An image shifts the positions after it. Here all are shifted, which changes no answer."""
    monkeypatch.setattr(Tower, "rotary_axes", (0, 1))
    model, tokens, shift = heads.mtp(models, "qwen3_5_text"), prompt(12), 7
    positions = text_positions(0, 11, shift)
    positions[3:, IS_EMBEDDED] = 1
    vectors = model.hf.get_input_embeddings().weight[tokens[3:11]].detach().numpy()
    with opened(spec := spec_of(model, takes_prompt_embeds=True)) as device:
        own = Conversation(spec, 1, tokens)
        row = own.row(0, tokens[:3] + [0] * 8, embedded=Embedded(shift, positions, vectors))
        device.submit([row])()
        (result,) = device.submit([replace(own.asking(), embedded=Embedded(shift))])()
    assert result.tokens == model.drafts(tokens, DRAFTS)


def test_eagle3_on_a_model_that_takes_media(models):
    model = heads.eagle3(multimodal(models, "qwen3_vl"), "plain", [0, 1])
    spec = spec_of(model)
    with opened(replace(spec, takes_media=True)) as device:
        assert_drafts_match(device, spec, model)


@needs_5
@pytest.mark.parametrize("cpu", [True, pytest.param(False, marks=slow)])
def test_8_bit_weights_and_cache_change_few_drafts(models, cpu):
    model = heads.mtp(models, "glm4_moe", is_good=True)
    spec = spec_of(model, quantization="s8", cache_dtype="fp8")
    with opened(spec) if cpu else compiled(spec, tp=2) as device:
        everyone = [Conversation(spec, slot, prompt(9 + slot)) for slot in range(3)]
        device.submit([each.chunk(0, len(each.tokens) - 1) for each in everyone])()
        pairs = zip(drafts_of(device, everyone), everyone, strict=True)
        assert sum(ours == model.drafts(each.tokens, DRAFTS) for ours, each in pairs) >= 2


@needs_5
def test_a_quantized_head_is_unpacked(models, tmp_path):
    model = heads.mtp(models, "deepseek_v3")
    stored, drafts = quantized(model, "fp8-block", tmp_path / "fp8"), []
    assert "model.layers.2.mlp.experts.0.up_proj.weight_scale_inv" in tensors_of(stored.path)
    for checkpoint in stored.checkpoint, stored.floats.checkpoint:
        with opened(spec := replace(spec_of(model), model=checkpoint)) as device:
            own = Conversation(spec, 0, prompt(20))
            device.submit([own.chunk(0, 19)])()
            drafts += drafts_of(device, [own])
    assert drafts[0] == drafts[1]


@needs_5
@pytest.mark.parametrize("broken", ["eh_proj", pytest.param("shared_head.norm", marks=slow)])
def test_a_nan_in_the_head_gives_no_drafts_and_a_fallback(models, tmp_path, broken):
    def spoil(weights):
        weights[f"model.layers.2.{broken}.weight"][0] = torch.nan

    model = heads.edited(heads.mtp(models, "glm4_moe"), tmp_path / "nan", spoil)
    with opened(spec := spec_of(model)) as device:
        own = Conversation(spec, 0, prompt(12))
        device.submit([own.chunk(0, 11)])()
        assert drafts_of(device, [own]) == [[]]
        (result,) = device.submit([own.row(11, own.tokens[11:])])()
        assert result.is_finite and result.tokens == model.greedy(own.tokens, 1)
        assert all(each.isfinite().all() for each in device.runtime.states[0].values())
        fault = startup.check(device, spec).logits_fault
    assert "draft head" in fault
    plainer, step = FallbackChain(spec, {}).step_down(spec, Failure("check", fault))
    assert step.step == NO_DRAFT_HEAD and "no speculation" in step.gave_up
    with opened(plainer) as device:
        assert not (device.capabilities.has_draft_head or plainer.has_draft_head)
        assert startup.check(device, plainer).logits_fault is None


@slow
def test_a_head_too_large_to_compile_is_left_out_first(llama, monkeypatch, tmp_path):
    monkeypatch.setenv("SDK_ON_CPU_COMPILE_FAILS", "/draft_3x:70")
    spec = spec_of(heads.eagle3(llama, "plain", [0, 1]), cpu=False)
    sdk.require_model_builder()
    with pytest.raises(CompileError) as raised, opened(spec, cache=tmp_path):
        pass
    failure = Failure("compile", str(raised.value), "NCC_EBVF030")
    plainer, step = FallbackChain(spec, {}).step_down(spec, failure)
    assert step.step == NO_DRAFT_HEAD
    with opened(plainer, cache=tmp_path) as device:
        assert not device.capabilities.has_draft_head


@needs_5
@pytest.mark.parametrize(
    ("dropped", "refusal"),
    [("mtp.", "no weights of an MTP head.*such as ngram"), ("mtp.fc.", "lacks eh_proj.weight")],
)
def test_a_checkpoint_without_the_head_is_refused(models, tmp_path, dropped, refusal):
    def drop(weights):
        for name in [name for name in weights if name.startswith(dropped)]:
            del weights[name]

    whole = heads.mtp(models, "qwen3_5")
    audit(spec_of(whole))
    spec = spec_of(heads.edited(whole, tmp_path / "less", drop))
    audit(replace(spec, speculation=None))
    with pytest.raises(UnsupportedError, match=refusal):
        audit(spec)


def test_what_a_head_cannot_go_with_is_refused(models, llama):
    def objection(model, /, **changes):
        sizes = {"speculation": model.speculation(DRAFTS)}
        return framework.why_unsupported(replace(make_spec(STATIC, model), **sizes | changes))

    model = heads.eagle3(llama, "speculators", [0, 1])
    assert objection(model) is None
    assert "pipeline" in objection(model, stages=[1, 1])
    assert "speculators format" in objection(model, framework=NXDI)
    assert "not for llama" in objection(model, speculation=Speculation("mtp", 1))
    assert "no MTP head" in objection(model, speculation=Speculation("mtp", 1), framework=NXDI)
    assert "the layers [-1, 1, 2]" in objection(heads.eagle3(llama))
    assert "another hidden size" in objection(
        model, model=models.get("llama", hidden_size=32).checkpoint
    )
    if not sdk.IN_CHILD:  # Under transformers 4, GPT-J attends in its own code.
        assert "attention functions" in objection(model, model=tiny(models, "gptj").checkpoint)


def test_the_key_knows_the_head(llama):
    specs = [spec_of(heads.eagle3(llama, *each)) for each in (("plain", [0, 1]), ("plain", [1, 1]))]
    specs += [specs[0].after(NO_DRAFT_HEAD)]
    specs += [replace(specs[0], speculation=replace(specs[0].speculation, has_own_embeddings=True))]
    assert len({key.of_graphs(each.target, str).digest for each in specs}) == len(specs)
    assert Spec.from_dict(specs[-1].to_dict()) == specs[-1]


@needs_5
def test_cpu_mode_computes_only_the_heads_keys_and_values_for_the_target(models):
    spec, flops = spec_of(heads.mtp(models, "glm4_moe")), []
    for each in spec.after(NO_DRAFT_HEAD), spec:
        with opened(each) as device, FlopCounterMode(display=False) as counter:
            device.submit([Conversation(spec, 0, prompt(12)).chunk(0, 12)])()
        flops.append(counter.get_total_flops())
    assert flops[1] - flops[0] == pytest.approx(2 * 12 * 64 * (128 + 2 * 32), rel=0.01)


@needs_5
def test_the_cost_and_the_memory_of_a_published_head():
    config = CHECKPOINTS["Qwen/Qwen3.5-27B"]["text_config"] | {"num_hidden_layers": 4}
    spec = Spec(STATIC, Checkpoint("model", config), "bfloat16", 32768, 32, 4)
    spec = replace(spec, paging=Paging(32, 1000, 512), speculation=Speculation("mtp", DRAFTS))
    plain = spec.after(NO_DRAFT_HEAD)
    # Each weight takes two bytes, and lies on one of four cores.
    cached = 5120 * (2 * 5120 + 2 * 4 * 256) / 2
    head = cached + 5120 * 3 * (24 * 256 + 17408) / 2
    cost = CostModel(spec)
    (decode,), (without,) = cost.decode([1000]), CostModel(plain).decode([1000])
    assert decode.streamed_bytes - without.streamed_bytes == pytest.approx(cached, rel=0.01)
    (draft,), logits = cost.draft([1000]), 5120 * 248320 / 2
    assert draft.streamed_bytes == pytest.approx(DRAFTS * (head + logits), rel=0.01)
    assert draft.layers == DRAFTS
    ours, theirs = Footprint.of(spec), Footprint.of(plain)
    assert ours.weights - theirs.weights == pytest.approx(head, rel=0.01)
    assert ours.cache - theirs.cache == 1001 * 32 * 2 * (2 * 256 + 5120 // 4)
    assert len(GraphShapes(spec.target).drafters()) == 6
    assert len(GraphShapes(spec.after(FEW_BUCKETS).target).drafters()) == 1
