"""Lists of pages, windows in cache groups, and caches that cores divide, against Hugging Face."""

import random
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.device.test_any_model import compiled
from tests.support import sdk
from tests.support.architectures import tiny
from tests.support.devices import NGRAM, make_spec, opened
from vllm_neuron import frameworks
from vllm_neuron.checks.conformance.checker import Checker
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import Lora, Paging
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.static.graph import builder, decode_buckets, shapes, weights
from vllm_neuron.frameworks.static.graph.attention import choice, layout, paged
from vllm_neuron.frameworks.static.graph.layer_caches import cache_layout
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.frameworks.static.runtime.devices import device_for
from vllm_neuron.frameworks.static.runtime.eager import Eager
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.layers import LayerCache
from vllm_neuron.model.locality import Locality

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="these are for transformers 4.57 and 5")
NULL, BLOCKS = 0, 120
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = {"num_hidden_layers": 4, "layer_types": [SLIDING, SLIDING, FULL, SLIDING]}


def newer(*values):
    return pytest.param(*values, marks=pytest.mark.skipif(not sdk.IN_CHILD, reason="needs 5"))


@pytest.fixture(autouse=True)
def short_pages(monkeypatch):
    monkeypatch.setattr(layout, "_PAGE", 8)
    monkeypatch.setattr(decode_buckets, "_SHORTEST", 32)


def with_groups(spec, block=4):
    groups = frameworks.get(STATIC).cache_groups(spec.target)
    return replace(spec, paging=Paging(block, BLOCKS, 64, groups))


@contextmanager
def traced(spec):
    """The form that is compiled, run on the host."""
    part = replace(spec, cpu=False).target
    module = builder.for_tracing(weights.fill(weights.empty_model(part), part), part)
    with closing(device_for(Eager(module), part, Plan(1))) as device:
        yield device


def fill(device, block, value):
    for state in device.runtime.states:
        for name, buffer in state.items():
            if ".kv" in name:
                buffer[block : block + 1].copy_(torch.full((1, *buffer.shape[1:]), value))


class Pool:
    """Hands out blocks as vLLM does. One that leaves a window goes to whichever group asks next."""

    def __init__(self, device, spec, model):
        self.checker, self.device, self.paging = (
            Checker(device, spec, model.hf),
            device,
            spec.paging,
        )
        self.free = random.Random(0).sample(range(1, BLOCKS), BLOCKS - 1)
        self.tables = [[[] for _ in spec.paging.groups] for _ in range(spec.slots)]
        self.freed = 0
        fill(device, NULL, torch.nan)

    def row(self, slot, count, start=None, outputs=None, is_chunk=False):
        row, size = self.checker.row(slot, count, start, outputs), self.paging.block_size
        row.prefix = self.checker.held.get(slot, [])[: row.start] if is_chunk else ()
        for table, locality in zip(self.tables[slot], self.paging.groups, strict=True):
            for at in range(locality.first_seen(row.start) // size):
                if table[at] != NULL:
                    fill(self.device, table[at], 1e4)
                    self.free.append(table[at])
                    table[at], self.freed = NULL, self.freed + 1
            table += [self.free.pop() for _ in range(len(table), -(-row.end // size))]
        row.blocks, *row.other_blocks = map(list, self.tables[slot])
        return row

    def converse(self):
        """One long conversation and two short ones, in chunks, decodes and rejected drafts."""
        run, row = self.checker.run, self.row
        run(row(2, 21), row(0, 3))
        run(row(2, 30, is_chunk=True), row(1, 9))
        run(row(2, 19, outputs=Outputs.ALL_LOGITS, is_chunk=True), row(0, 1))
        for _ in range(9):
            run(row(1, 1), row(2, 1), row(0, 1))
        run(row(2, 1))
        if self.checker.spec.speculation:
            run(*(row(slot, 4 - slot, outputs=Outputs.ALL_LOGITS) for slot in (0, 2, 1)))
            run(row(2, 4, len(self.checker.held[2]) - 1, Outputs.ALL_LOGITS))
        assert self.checker.compared > 50


@pytest.mark.parametrize("form", ["cpu", "paged", "dense"])
@pytest.mark.parametrize(
    ("model_type", "config", "groups"),
    [
        ("gemma2", GEMMA | {"sliding_window": 10}, 4),
        ("mistral", {"sliding_window": 10}, 1),
        ("llama4_text", {}, 2),
        newer("gpt_oss", {}, 2),
        newer("gemma4_text", {}, None),
    ],
)
def test_windows_read_no_block_that_they_have_freed(models, model_type, config, groups, form):
    model = models.get(model_type, **config) if config else tiny(models, model_type)
    spec = with_groups(make_spec(STATIC, model, max_len=96, slots=3, speculation=NGRAM))
    spec = spec.after(choice.DENSE_ATTENTION) if form == "dense" else spec
    assert groups in (None, len(spec.paging.groups))
    with opened(spec) if form == "cpu" else traced(spec) as device:
        pool = Pool(device, spec, model)
        pool.converse()
    assert pool.freed >= 10


def test_groups_share_their_buffers(models):
    model = models.get("gemma2", **GEMMA, sliding_window=10)
    spec = with_groups(make_spec(STATIC, model, max_len=96))
    one_group = replace(spec, paging=Paging(4, BLOCKS, 64))
    assert Footprint.of(one_group).cache == 4 * Footprint.of(spec).cache


def test_narrow_layers_share_a_wide_layers_buffer():
    """As in Gemma 4, whose layers with a window have more key heads than the others."""
    wide = LayerCache("attention", "", ((4, 8), (4, 8)), torch.float32, Locality(16))
    narrow = LayerCache("attention", "", ((1, 16), (1, 16)), torch.float32)
    caches = [wide, wide, narrow] * 2
    groups = layout.cache_groups(caches)
    made = layout.CacheLayout.of(caches, 4, groups)
    assert groups == (Locality(), *[Locality(16)] * 4)
    assert made.bytes_per_block == 4 * wide.bytes_per_token
    places = [(each.group, one.buffer, one.part) for each in made.layers for one in each.placements]
    assert len(set(places)) == 12


def test_a_decode_lists_only_live_pages(llama):
    spec = with_groups(make_spec(STATIC, llama, max_len=256, slots=8, cpu=False))
    rows = [Row(slot, 250 if slot == 0 else 7, [1], Outputs.TOKEN) for slot in range(8)]
    ((flat, _),) = shapes.GraphShapes(spec.target).decodes(rows)
    ((dense, _),) = shapes.GraphShapes(spec.after(choice.DENSE_ATTENTION).target).decodes(rows)
    assert (flat.batch * flat.context_len, dense.batch * dense.context_len) == (512, 2048)


def test_rows_that_outgrow_the_longest_list_take_two_calls(llama, monkeypatch):
    monkeypatch.setattr(decode_buckets, "_LONGEST_LIST", 64)
    spec = with_groups(make_spec(STATIC, llama, max_len=96, slots=3))
    with traced(spec) as device:
        Pool(device, spec, llama).converse()
        calls = sum(each[0] for name, each in device.graph_counts.items() if "decode" in name)
    assert calls > 11


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["cache", "scratch", "query"])
def test_one_rows_nan_reaches_no_other_row_of_a_decode(llama, where, value):
    spec = with_groups(make_spec(STATIC, llama, max_len=96, slots=4))
    with traced(spec) as device:
        pool = Pool(device, spec, llama)
        pool.checker.run(pool.row(0, 5), pool.row(1, 30), pool.row(2, 17))
        rows = [pool.row(slot, 1, outputs=Outputs.LOGITS) for slot in range(3)]
        if where == "query":
            attention = device.runtime.module.model.model.layers[-1].self_attn
            attention.q_proj.register_forward_hook(
                lambda *call: call[2][1].fill_(value) is None or None
            )
        else:
            fill(device, rows[1].blocks[2] if where == "cache" else BLOCKS, value)
        results = device.submit(rows)()
        pool.checker.check(rows[::2], results[::2])
    assert np.isfinite(results[1].logits).all() == (where == "scratch")


HEADS = {"num_attention_heads": 4, "hidden_size": 64}


@pytest.mark.parametrize(
    ("model_type", "config", "tp", "block", "sharers", "in_one_gather"),
    [
        ("llama", HEADS | {"num_key_value_heads": 1}, 2, 4, 2, False),
        # Three cores divide the positions of two heads, where one core would otherwise be idle.
        ("gemma2", GEMMA | HEADS | {"sliding_window": 10, "num_key_value_heads": 2}, 3, 6, 3, True),
        newer("gpt_oss", {}, 4, 4, 2, True),
        newer("deepseek_v3", {}, 2, 4, 2, False),
    ],
)
def test_cores_divide_a_cache_by_position(
    models, monkeypatch, model_type, config, tp, block, sharers, in_one_gather
):
    monkeypatch.setattr(paged, "_WORTH_A_COLLECTIVE", 2**30 * in_one_gather)
    model = models.get(model_type, **config) if config else tiny(models, model_type)
    spec = compiled(model, max_len=96, slots=3, tp=tp, speculation=NGRAM, divides_cache=True)
    spec = with_groups(spec, block).after("few buckets")
    assert {each.sharers for each in cache_layout(spec.target).layers} == {sharers}
    assert frameworks.get(STATIC).cache_sharers(spec.target) == sharers
    copied = Footprint.of(spec.after(choice.COPIED_CACHE)).cache
    assert copied == Footprint.of(spec).cache * (1.5 if tp == 3 else sharers)
    with opened(spec) as device:
        Pool(device, spec, model).converse()


def test_what_keeps_the_dense_backend(llama):
    usual = make_spec(STATIC, llama, cpu=False, lora=Lora(1, 4))
    own = replace(usual, model=Checkpoint("model", {"model_type": "xglm", "num_layers": 1}))
    specs = own, replace(usual, cpu=True), usual.after(choice.DENSE_ATTENTION), usual
    assert [choice.decodes_over_pages(each.target) for each in specs] == [False] * 3 + [True]
