"""The room that the estimate leaves for loaded graphs, and the sizes that follow from it."""

from dataclasses import replace

import pytest

from tests.support import published, sdk
from tests.support.devices import NGRAM, make_spec, opened
from tests.support.models import LLAMA_8B
from vllm_neuron import frameworks
from vllm_neuron.device.spec import FEW_BUCKETS, Spec
from vllm_neuron.errors import DoesNotFitError
from vllm_neuron.frameworks.memory import loaded_graphs
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.memory.loaded_graphs import LOAD_LIMIT, Layers
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket
from vllm_neuron.machine.hardware import CORE_BYTES
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.settings import cache

GIB = 2**30
FULL = {"max_model_len": 32768, "max_num_seqs": 16}


def llama_8b(framework, max_len=4096, slots=8, tp=2, **config):
    model = Checkpoint("llama", {"model_type": "llama", **LLAMA_8B} | config)
    return Spec(framework, model, "bfloat16", max_len, slots, tp=tp)


def memory_estimate(spec):
    return frameworks.get(spec.framework).memory_estimate(spec.model, spec.target)


@pytest.mark.parametrize(("tokens", "least", "most"), [(256, 0.68, 0.81), (512, 0.96, 1.01)])
def test_the_estimate_is_near_what_was_measured_on_trn1(tokens, least, most):
    """foxl-ai/kiln loaded one decode and one prefill of 45 layers, in several configurations."""
    layers = Layers(dense=3, with_experts=42, heads=8, width=2 * 16384, experts_width=0)
    decode, prefill = Bucket("decode", 8, 1, 8448), Bucket("prefill", 1, tokens, 8448)
    assert layers.code_bytes(decode) / GIB == pytest.approx(0.09, abs=0.025)
    total = loaded_graphs.RUNTIME_BYTES + layers.code_bytes(decode) + layers.code_bytes(prefill)
    total += layers.scratchpad_bytes(prefill, 2, 0, 0)
    assert 0.9 * least < total / GIB < 1.1 * most


@pytest.mark.parametrize("framework", [NXDI, TNX, STATIC])
def test_fewer_layers_or_fewer_buckets_need_less(framework):
    spec = llama_8b(framework, num_hidden_layers=8)
    shallow, few = llama_8b(framework, num_hidden_layers=2), spec.after(FEW_BUCKETS)
    needs = [Footprint.of(each).graphs for each in (spec, shallow, few)]
    assert needs[0] > max(needs[1:]) and min(needs) > 0.43 * GIB


def test_static_graphs_hold_the_activations_of_every_expert():
    def scratchpad(experts):
        sizes = {"num_hidden_layers": 1, "num_local_experts": experts}
        spec = llama_8b(STATIC, model_type="mixtral", **sizes)
        assert memory_estimate(spec).layers.with_experts == 1
        return memory_estimate(spec).scratchpad(Bucket("prefill", 1, 512, 512), spec.target)

    assert scratchpad(16) - scratchpad(8) == 8 * 512 * (2 * 14336 // 2) * 2


def test_a_stage_and_the_host_pay_only_for_their_own_graphs():
    spec = llama_8b(STATIC, num_hidden_layers=4)
    assert memory_estimate(replace(spec, stages=[1, 3], stage=1)).layers.dense == 3
    assert Footprint.of(replace(spec, cpu=True, tp=1)).graphs == 0


def test_a_tied_head_is_a_second_tensor_on_a_core():
    spec = llama_8b(STATIC, tp=1, num_hidden_layers=1, tie_word_embeddings=True)
    on_core, on_host = (Footprint.of(replace(spec, cpu=cpu)).weights for cpu in (False, True))
    assert on_core - on_host == 128256 * 4096 * 2


@pytest.mark.skipif(sdk.IS_REAL, reason="only the stand-in logs each graph")
@pytest.mark.parametrize(
    "changes",
    [{"paged": True}, {"speculation": NGRAM}, {"fallbacks": {FEW_BUCKETS}}],
    ids=lambda changes: next(iter(changes)),
)
def test_a_librarys_graphs_are_all_counted(llama, tmp_path, monkeypatch, changes):
    if "paged" in changes:
        sdk.require(NXDI)
    monkeypatch.setenv("SDK_ON_CPU_GRAPH_LOG", str(log := tmp_path / "graphs"))
    spec = make_spec(sdk.FRAMEWORK, llama, max_len=300, **changes)
    with opened(spec, cache=tmp_path / "cache"):
        assert len(memory_estimate(spec).graphs(spec.target)) == len(log.read_text().splitlines())


def test_the_cache_gives_up_only_what_the_graphs_need_beyond_the_flags_share():
    spec = llama_8b(NXDI, 32768, 16)

    def footprint(share, **changes):
        given = FULL | {"gpu_memory_utilization": share}
        return Footprint.of(cache.size(replace(spec, **changes), given, True))

    def is_just_below(size, limit):
        return limit - 0.01 * GIB < size <= limit

    assert is_just_below(footprint(0.65).total, 0.65 * CORE_BYTES)
    assert is_just_below(footprint(0.9).with_graphs, LOAD_LIMIT)
    assert footprint(1.0) == footprint(0.9)
    assert footprint(0.9, fallbacks={FEW_BUCKETS}).cache > footprint(0.9).cache


def test_a_refusal_names_the_graphs():
    given = {"max_model_len": 8192, "max_num_seqs": 16, "gpu_memory_utilization": 1.0}
    with pytest.raises(DoesNotFitError, match=r"beside about \d.\d GiB of graphs.*max-num-seqs"):
        cache.size(llama_8b(TNX, 8192, 16), given, False)


@pytest.mark.parametrize("framework", [NXDI, TNX])
@pytest.mark.parametrize(
    ("is_70b", "tp", "max_len", "slots"),
    [(False, 2, 4096, 4), (False, 24, 8192, 8), (False, 32, 131072, 1), (True, 24, 1152, 4)],
)
def test_sizes_like_those_that_aws_publishes_fit(framework, is_70b, tp, max_len, slots):
    config = published.CHECKPOINTS["meta-llama/Llama-3.1-70B-Instruct"] if is_70b else {}
    spec = llama_8b(framework, max_len, slots, tp, **config)
    assert cache.size(spec, {"max_model_len": max_len, "max_num_seqs": slots}, False) == spec


def test_sizes_that_the_user_chose_cost_graphs_before_they_are_refused(log):
    spec = llama_8b(NXDI, 8192, 11)
    sized = cache.size(spec, {"max_model_len": 8192, "max_num_seqs": 11}, False)
    assert sized == spec.after(FEW_BUCKETS) and "As few graphs as possible" in log.text
