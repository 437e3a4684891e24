"""Experts, recurrent layers, latent attention, LongRoPE and 8-bit weights in the static graphs."""

import copy
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.device.test_any_model import compiled
from tests.support import memory, sdk
from tests.support.architectures import LATENT, tiny
from tests.support.devices import NGRAM, conforms, make_spec, opened
from tests.support.models import Model, prompt
from vllm_neuron.builds import key
from vllm_neuron.builds.loader import BuildLoader, LoadOptions
from vllm_neuron.checks import startup
from vllm_neuron.checks.conformance import adapters, generation, sampler
from vllm_neuron.checks.conformance.checker import Checker
from vllm_neuron.device.interface import Mode, Outputs, Row
from vllm_neuron.device.spec import FEW_BUCKETS, Lora, Speculation
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.static.graph import builder, weights
from vllm_neuron.frameworks.static.graph.layers import int8, moe, moe_weights, scans
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.frameworks.static.graph.parallel.shards import Heads
from vllm_neuron.frameworks.static.graph.shapes import GraphShapes
from vllm_neuron.frameworks.static.runtime.devices import device_for
from vllm_neuron.frameworks.static.runtime.eager import Eager
from vllm_neuron.frameworks.static.support import why_unsupported

pytestmark = pytest.mark.skipif(sdk.IS_V0, reason="these are for transformers 4.57 and 5")
needs_5 = pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
NEWER = "gpt_oss", "deepseek_v3", "gemma4_text", "nemotron_h", "qwen3_5_text", "qwen3_next", "lfm2"


def types(*older, newer=NEWER):
    return newer if sdk.IN_CHILD else older


def stacked_experts(models, method=moe.Method.FASTEST):
    model = copy.deepcopy(models.get("mixtral", num_local_experts=16, num_experts_per_tok=3).hf)
    moe_weights.make_static(model, method)
    return next(filter(moe.is_stacked, model.modules()))


@pytest.mark.parametrize("tokens", [1, 2, 65])
@pytest.mark.parametrize("choices", [3, 16], ids=["all-alike", "spread"])
@pytest.mark.parametrize("method", moe.Method)
@pytest.mark.parametrize("has_extras", [False, True], ids=["plain", "biases-norm-scales"])
@torch.no_grad()
def test_no_token_is_dropped_however_it_is_routed(models, tokens, choices, method, has_extras):
    torch.manual_seed(tokens)
    block = stacked_experts(models, method)
    hidden, shares, scales = torch.randn(tokens, 64), *torch.rand(2, tokens, 3)
    picks = 15 - torch.rand(tokens, choices).argsort()[:, :3]
    block.has_bias = block.has_post_expert_norm = has_extras
    block.gate_up_proj_bias, block.down_proj_bias = (
        torch.randn(16, width) * has_extras for width in (192, 64)
    )
    block.post_expert_norm = torch.nn.LayerNorm(64) if has_extras else torch.nn.Identity()
    with FlopCounterMode(display=False) as counter:
        ours = moe.mixed(block, hidden, picks, shares, scales if has_extras else None)
    inputs = hidden[:, None] * (scales if has_extras else torch.ones(tokens, 3))[..., None]
    first = torch.einsum("tkoi,tki->tko", block.gate_up_proj[picks], inputs)
    gate, up = (first + block.gate_up_proj_bias[picks]).chunk(2, -1)
    outputs = torch.einsum("tkoi,tki->tko", block.down_proj[picks], block.act_fn(gate) * up)
    outputs = block.post_expert_norm(outputs + block.down_proj_bias[picks])
    torch.testing.assert_close(ours, (outputs * shares[..., None]).sum(1), atol=1e-4, rtol=1e-4)
    # One token's 3 picks are under 26% of the 16 experts, and two tokens' are not.
    is_sparse = method is moe.Method.LOOP or (method is moe.Method.FASTEST and tokens == 1)
    computed = counter.get_total_flops() / 2 / (tokens * 3 * 64 * 96)
    assert computed == pytest.approx(3 if is_sparse else 16, rel=0.1)


@torch.no_grad()
def test_nan_in_a_token_or_in_an_expert_reaches_no_other(models):
    torch.manual_seed(0)
    block, hidden, shares = stacked_experts(models), torch.randn(100, 64), torch.rand(100, 3)
    picks = torch.rand(100, 15).argsort()[:, :3]
    sound = moe.forward(block, hidden, picks, shares)
    hidden[7], shares[7], picks[7] = torch.nan, torch.nan, 99
    block.gate_up_proj[15] = torch.inf  # As if it overflowed. No other token picks it.
    others = torch.arange(100) != 7
    torch.testing.assert_close(moe.forward(block, hidden, picks, shares)[others], sound[others])


@pytest.mark.parametrize(
    ("count", "slots", "batches"),
    [(4, 8, [8, 2]), (64, 8, [8, 2]), (16, 16, [16, 4, 1]), (64, 32, [32, 8, 1])],
)
def test_a_lone_row_gets_graphs_if_it_reads_far_fewer_experts(models, count, slots, batches):
    spec = compiled(models.get("mixtral", num_local_experts=count), slots=slots, max_len=256)
    assert [
        each.batch for each in GraphShapes(spec.target).graphs() if each.kind == "decode"
    ] == batches
    few = GraphShapes(replace(spec, max_len=1024, fallbacks={FEW_BUCKETS}).target).graphs()
    assert [each.tag for each in few] == [
        f"decode_{slots}x1_1024", "prefill_1x512_1024", "score_1x128_1024",
    ]  # fmt: skip


@pytest.mark.parametrize("is_delta_rule", [True, False])
def test_a_scan_in_chunks_equals_single_steps_when_keys_are_alike(is_delta_rule):
    torch.manual_seed(0)
    query, value = torch.randn(2, 6, 150, 8)
    key = torch.nn.functional.normalize(1 + 0.01 * torch.randn(6, 150, 8), dim=-1)
    decay, beta = -0.01 * torch.rand(6, 150, 1), 0.9 + 0.1 * torch.rand(6, 150, 1)
    inputs, first = [query, key, value, decay, beta], torch.randn(6, 8, 8)

    def scan(part, state):
        query, key, value, decay, beta = (each[:, part] for each in inputs)
        outputs, written = scans.scan(
            query, key, value, decay, beta if is_delta_rule else None, state
        )
        return outputs, scans.advanced(state[None], torch.cat([key, written, decay], 2)[None])[0]

    outputs, last = scan(slice(None), first)
    state = first
    for index in range(150):
        output, state = scan(slice(index, index + 1), state)
        torch.testing.assert_close(outputs[:, index : index + 1], output, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(last, state, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("groups", "size", "tp"), [(8, 5, 32), (10, 4, 8), (3, 3, 4), (4, 2, 2)])
def test_each_head_is_on_one_core_beside_its_group(groups, size, tp):
    heads, seen = Heads(groups, size, tp), []
    for rank in range(tp):
        own_groups = heads.by_group(1).take(torch.arange(1, groups + 1), 0, rank)
        own = heads.by_head(1).take(torch.arange(1, groups * size + 1), 0, rank)
        for group, members in zip(own_groups, own.view(len(own_groups), -1), strict=True):
            assert all((head - 1) // size + 1 == group for head in members if head)
        seen += own[own > 0].tolist()
    assert sorted(seen) == list(range(1, groups * size + 1))


@pytest.mark.parametrize("model_type", types("qwen2_moe", "llama4_text"))
def test_each_of_four_cores_holds_a_quarter(models, model_type):
    """Four cores are more than these have key heads, and do not divide all of their sizes."""
    model = tiny(models, model_type)
    with opened(spec := compiled(model, tp=4, max_len=160, slots=2)) as device:
        checker = Checker(device, spec, model.hf)
        checker.run(checker.row(0, 150, start=0), checker.row(1, 3, start=0))
        checker.run(checker.row(1, 1), checker.row(0, 1))
        graphs = device.runtime._graphs
        for tensors, state in zip(graphs.weights, graphs.states, strict=True):
            held = sum(each.nbytes for each in tensors.values())
            cache = sum(each.nbytes for name, each in state.items() if "cache." in name)
            assert held < 0.36 * 4 * sum(each.numel() for each in model.hf.state_dict().values())
            assert cache * 4 == device.capabilities.cache_bytes
            assert held + cache > 0.9 * memory.estimate(spec)


@needs_5
def test_attention_that_mixes_its_heads_is_not_split_by_them(models):
    model = models.get("diffllama", num_key_value_heads=4)
    with closing(BuildLoader(LoadOptions()).open(spec := compiled(model, tp=2))) as device:
        generation.staggered_batches(Checker(device, spec, model.hf))


@needs_5
def test_latent_attention_caches_only_the_latent(models):
    model = tiny(models, "deepseek_v2")
    with opened(spec := make_spec(STATIC, model, max_len=160, slots=1)) as device:
        checker = Checker(device, spec, model.hf)
        checker.run(checker.row(0, 140, start=0))
        checker.run(checker.row(0, 1))
        widths = [each[0, 0].numel() for each in device.runtime.module.cache.buffers()]
    assert widths == [LATENT["kv_lora_rank"], LATENT["qk_rope_head_dim"]] * 2


@needs_5
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3_next", {"paged": True, "speculation": NGRAM}),
        ("nemotron_h", {}),
        ("nemotron_h", {"paged": True, "speculation": NGRAM, "cpu": True}),
        ("lfm2", {"paged": True, "cpu": True}),
    ],
    ids=["delta-net", "mamba-slots", "mamba-cpu", "convolution-cpu"],
)
def test_a_recurrent_state_goes_through_chunks_snapshots_and_rejections(
    models, model_type, changes
):
    model, sizes = (
        tiny(models, model_type),
        {"max_len": 200, "prefill_buckets": [8, 72], "slots": 3},
    )
    spec = (
        make_spec(STATIC, model, **sizes, **changes)
        if "cpu" in changes
        else compiled(model, **sizes, **changes)
    )
    with opened(spec) as device:
        report = startup.check(device, spec)
        assert not (report.logits_fault or report.sampler_fault or report.mask_fault)
        assert max(report.differences.values()) < 1e-3
        checker = Checker(device, spec, model.hf)
        for case in *generation.CASES, *sampler.CASES * (model_type == "qwen3_next"):
            case(checker)
        with pytest.raises(RuntimeError, match="no recurrent state for position 1"):
            device.submit([checker.row(0, 1, start=1)])


@needs_5
def test_a_recurrent_draft_model_goes_back_over_its_rejected_drafts(models):
    model = tiny(models, "qwen3_5_text")
    own = Speculation("draft_model", 3, model.checkpoint, is_draft_recurrent=True)
    tokens, drafted = prompt(9), 0
    with opened(make_spec(STATIC, model, max_len=64, speculation=own)) as device:
        for accepted in 3, 0, 1, 2, 0:
            row = Row(2, drafted, tokens[drafted:], Outputs.TOKEN, mode=Mode.PROPOSE_DRAFTS)
            (result,) = device.submit([row])()
            assert result.tokens == model.greedy(tokens, 3)
            drafted = len(tokens) + min(accepted, 2)
            tokens = [*tokens, *result.tokens[:accepted], 7 + accepted]


@needs_5
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "deepseek_v3"])
def test_adapters_on_two_cores(models, model_type):
    model = tiny(models, model_type)
    conforms(compiled(model, tp=2, lora=Lora(2, 8)), model, adapters.CASES)


@pytest.mark.skipif(sdk.IN_CHILD, reason="needs transformers 4")
@pytest.mark.parametrize(
    ("model_type", "sizes", "part"),
    [
        ("gpt_oss", {"num_local_experts": 4}, "experts"),
        ("lfm2", {"full_attn_idxs": [1]}, "recurrent"),
    ],
)
def test_transformers_4_names_what_needs_5(models, model_type, sizes, part):
    spec = make_spec(STATIC, models.get(model_type, **sizes), cpu=False)
    assert f"needs transformers 5 for its {part}" in why_unsupported(spec.target)


@pytest.mark.skipif(sdk.IN_CHILD, reason="needs transformers 4")
def test_yarn_scales_deepseeks_softmax_under_transformers_4(models):
    sizes = {key: value for key, value in LATENT.items() if key != "rope_parameters"}
    rope = {key: value for key, value in LATENT["rope_parameters"].items() if key != "rope_theta"}
    model = models.get("deepseek_v2", **sizes, q_lora_rank=None, rope_scaling=rope)
    for layer in model.hf.model.layers:
        layer.self_attn.scaling = 0.29344  # (1 + 0.07 ln 8)² / √20, as transformers 5 has it.
    conforms(make_spec(STATIC, model, max_len=48), model, [generation.staggered_batches])


@pytest.mark.parametrize("is_cpu", [True, False])
def test_longrope_takes_its_long_factors_when_the_length_allows_for_them(models, is_cpu):
    rope = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    model = models.get("phi3", original_max_position_embeddings=32, rope_scaling=rope)
    for max_len, length in (32, 20), (64, 40):
        sizes = {"max_len": max_len, "slots": 1}
        with opened(
            make_spec(STATIC, model, **sizes) if is_cpu else compiled(model, **sizes)
        ) as device:
            tokens = prompt(length)
            device.submit([Row(0, 0, tokens[:10], Outputs.LOGITS)])()
            for start in range(10, length):
                (result,) = device.submit([Row(0, start, [tokens[start]], Outputs.LOGITS)])()
            assert result.logits[0] == pytest.approx(model.logits(tokens)[-1].numpy(), abs=1e-3)


def rounded(model):
    """The reference for 8-bit weights, which has them rounded and is otherwise unchanged."""
    hf = copy.deepcopy(model.hf)
    for name, dim in int8.input_dims(hf).items():
        weight = hf.get_parameter(name).data
        step = weight.abs().amax(dim, keepdim=True) / 127
        weight.copy_((weight / step).round() * step)
    return Model(model.path, hf)


@pytest.mark.parametrize("tp", [0, 2], ids=["cpu", "two-cores"])
@pytest.mark.parametrize("model_type", types("llama", "mixtral", newer=["gpt_oss", "qwen3_5_text"]))
def test_8_bit_weights_give_the_rounded_models_answers(models, model_type, tp):
    model = tiny(models, model_type)
    spec = compiled(model, tp=tp) if tp else make_spec(STATIC, model, max_len=64)
    with opened(narrow := replace(spec, quantization="s8")) as device:
        checker = Checker(device, narrow, rounded(model).hf)
        checker.tolerance = 2e-3
        generation.staggered_batches(checker)
    assert key.of_graphs(narrow.target, str).digest != key.of_graphs(spec.target, str).digest
    floats = sum(model.hf.get_parameter(each).nbytes for each in int8.input_dims(model.hf))
    assert memory.estimate(spec) - memory.estimate(narrow) > 0.68 * floats / max(tp, 1)


@pytest.mark.parametrize("model_type", types("qwen3_moe", newer=["qwen3_next", "granitemoehybrid"]))
def test_bfloat16(models, model_type):
    model = tiny(models, model_type)
    spec = make_spec(STATIC, model, max_len=48, dtype="bfloat16", cpu=False)
    module = builder.for_tracing(
        weights.fill(weights.empty_model(spec.target), spec.target), spec.target
    )
    with closing(device_for(Eager(module), spec.target, Plan(1))) as device:
        report = startup.check(device, spec)
    assert not (report.logits_fault or report.sampler_fault)
    assert len(report.differences) == 3 + device.capabilities.is_recurrent
