"""The cost model's counts, and its times against those that were published for hardware."""

from dataclasses import replace
from itertools import chain

import pytest
import torch
import transformers

from benchmarks import device_cost, published_steps, tower_padding
from benchmarks.device_limit import Limit
from tests.support.published import CHECKPOINTS, TOWERS, text_config
from vllm_neuron.device.spec import E4M3, Paging, Spec
from vllm_neuron.frameworks.cost import graphs
from vllm_neuron.frameworks.cost.graphs import GraphCounter
from vllm_neuron.frameworks.cost.model import CostModel
from vllm_neuron.frameworks.cost.rates import MEASURED, NOMINAL, Work
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.frameworks.static.graph.prepare import prepare, prepared_meta_model
from vllm_neuron.frameworks.static.graph.shapes import Graph, GraphShapes
from vllm_neuron.frameworks.static.memory import StaticEstimate
from vllm_neuron.model.architecture import meta_model, shared_meta_model
from vllm_neuron.model.checkpoint import Checkpoint

LLAMA = CHECKPOINTS["meta-llama/Llama-3.1-8B"]
LAYER_WEIGHTS = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
HEAD_WEIGHTS = 4096 * 128256
GEMMA = text_config("gemma3_text", 512, 1024, 8, 8, 4, head_dim=128, sliding_window=256)


def spec_of(config, tp=8, block=32, **changes):
    spec = Spec(STATIC, Checkpoint("model", config), "bfloat16", 32768, 32, tp)
    return replace(replace(spec, paging=Paging(block, 1, 512)), **changes)


def test_a_decode_reads_each_weight_and_each_listed_position_once():
    (work,) = CostModel(spec_of(LLAMA)).decode([1000] * 32)
    weights = (32 * LAYER_WEIGHTS + HEAD_WEIGHTS) / 8
    assert work.streamed_bytes == pytest.approx(2 * weights, rel=0.001)
    assert work.weight_flops == 2 * 32 * weights
    assert work.gathered_cache_bytes == 32 * (1024 + 1) * 32 * 2 * 128 * 2
    assert (work.layers, work.collectives) == (32, 2 * 32 + 1)
    assert work.sent_bytes == (2 * 2 * 32 + 1) * 32 * 4096 * 2 * 7 / 8


def test_8_bits_halve_what_is_read():
    (wide,) = CostModel(spec_of(LLAMA)).decode([1000])
    (narrow,) = CostModel(spec_of(LLAMA, quantization="s8", cache_dtype=E4M3)).decode([1000])
    assert narrow.gathered_cache_bytes == wide.gathered_cache_bytes / 2
    saved = wide.streamed_bytes - narrow.streamed_bytes
    assert saved == pytest.approx(32 * LAYER_WEIGHTS / 8, rel=0.01)
    assert narrow.weight_flops == wide.weight_flops


def test_a_lone_row_gathers_only_its_experts():
    config = CHECKPOINTS["Qwen/Qwen3-30B-A3B"] | {"num_hidden_layers": 2}
    cost, expert = CostModel(spec_of(config)), 3 * 2048 * 768 * 2 / 8
    (one,), (full,) = cost.decode([1000]), cost.decode([1000] * 32)
    assert one.gathered_weight_bytes == pytest.approx(2 * 8 * expert, rel=0.001)
    assert full.streamed_bytes - one.streamed_bytes == 2 * 128 * expert


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe"])
def test_the_meta_model_that_is_counted_has_the_tensors_of_the_one_that_runs(model_type):
    part = spec_of(text_config(model_type, 64, 32, 2, 4, 4, tie_word_embeddings=True)).target
    made = prepare(meta_model(part.model, torch.bfloat16), part)
    counted, real = (
        [
            (name, each.shape, each.dtype)
            for name, each in chain(m.named_parameters(), m.named_buffers())
        ]
        for m in (prepared_meta_model(part), made)
    )
    assert counted == real
    assert {each.dtype for each in shared_meta_model(part.model).parameters()} == {torch.float32}


@pytest.mark.parametrize("graph", [Graph("decode", 32, 1, 2048), Graph("prefill", 1, 128, 8192)])
def test_one_layer_of_each_kind_gives_the_count_of_all(graph, monkeypatch):
    part = spec_of(GEMMA, divides_cache=True).target
    counted = GraphCounter(part).count(graph)
    monkeypatch.setattr(graphs, "_kind_of", lambda layer: (id(layer),))
    assert GraphCounter(part).count(graph) == counted


def test_a_slot_cache_reads_the_longest_row_for_every_slot():
    lengths = [30000] + [1000] * 7
    library = CostModel(spec_of(LLAMA, framework=NXDI, paging=None))
    assert library.decode(lengths) == library.decode([30000])
    assert library.decode_ms(lengths) > 3 * CostModel(spec_of(LLAMA)).decode_ms(lengths)


def test_each_stage_waits_for_its_cores():
    assert MEASURED.ms(Work(cores=32, stages=3)) == pytest.approx(3 * 5.1)
    assert NOMINAL.ms(Work(streamed_bytes=410 << 30, cores=32, stages=3)) == 1000


def test_published_steps_that_were_not_fitted_are_within_a_factor_of_one_and_a_half():
    steps = [each for each in published_steps.AWS_LATER if "70B" not in each.model][::2]
    for step, estimate, _ in published_steps.estimates(TNX, steps):
        assert step.step_ms / 1.5 < estimate < step.step_ms * 1.5, step


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("meta-llama/Llama-3.1-8B", (1.3, 1.3, 1.3, 1.9)),
        pytest.param("Qwen/Qwen3-30B-A3B", (1.7, 1.7, 1.6, 3), marks=pytest.mark.slow),
    ],
)
def test_decodes_are_near_the_limit_at_the_nominal_rates(name, targets):
    spec = device_cost.sized(name, device_cost.LENGTH, device_cost.SLOTS)
    ratios = {load: ratio for load, _, ratio, *_ in device_cost.times(spec, Limit(spec.target))}
    for load, target in zip(("32 x 1k", "32 mixed", "1 x 1k", "Agents"), targets, strict=True):
        assert 1 <= ratios[load] <= target, load
    assert len(GraphShapes(spec.target).graphs()) <= 32


@pytest.mark.parametrize("config", [LLAMA, GEMMA], ids=["llama", "gemma"])
def test_the_memory_estimate_covers_what_the_longest_graphs_make(config):
    part = spec_of(config, tp=24, block=48, divides_cache=True, max_len=131072).target
    estimate, counter, listed = StaticEstimate(part), GraphCounter(part), GraphShapes(part).graphs()
    for kind in "decode", "prefill":
        of_kind = [each for each in estimate.graphs(part) if each.kind == kind]
        shortest, *_, longest = sorted(of_kind, key=lambda each: each.batch * each.context_len)
        counted = counter.count(Graph(*longest))
        grown = estimate.scratchpad(longest, part) - estimate.scratchpad(shortest, part)
        assert grown > 0.9 * counted.largest_bytes
        assert estimate.layers.instructions(longest) > counted.instructions
    assert len(listed) <= 32


def test_no_graph_exists_only_because_a_tile_is_rounded_to_blocks():
    listed = GraphShapes(spec_of(LLAMA, block=48, max_len=4096).target).graphs()
    assert all(each.context_len >= each.width for each in listed)


@pytest.mark.skipif(transformers.__version__ < "5", reason="needs transformers 5")
@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.slow] * ("ASR" not in each)) for each in TOWERS]
)
def test_padding_wastes_at_most_half_of_a_towers_time(name):
    assert 0.2 < tower_padding.most_wasted(tower_padding.counter_of(name)) <= 0.5
