"""The memory estimate is at least what the stand-in holds on each core, and little more.

Every test that opens a device checks the first half. These cases check both.
"""

from dataclasses import replace
from unittest import mock

import pytest

from tests.support import memory, sdk
from tests.support.devices import NGRAM, make_spec, opened
from tests.support.models import LLAMA_8B, eagle_pair
from vllm_neuron import frameworks
from vllm_neuron.device.spec import Lora, Spec, Speculation
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.nxdi import support
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.model.checkpoint import Checkpoint

TIED = {"tie_word_embeddings": True}
UNEVEN = {
    "vocab_size": 515,
    "hidden_size": 72,
    "intermediate_size": 98,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
EIGHT_BITS = {"quantization": "s8", "dtype": "bfloat16"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_close(spec):
    if sdk.IS_REAL:
        pytest.skip("only the stand-in counts memory")
    with memory.counting(spec) as estimates, opened(spec):
        held = max(estimates.by_rank())
    # TNX's inputs and outputs are counted generously, and they are a large part of a tiny model.
    margin = 1.15 if spec.framework == TNX else 1.05
    if spec.framework == TNX and spec.model.config["num_attention_heads"] % spec.tp:
        margin = 1.6  # With heads that the cores do not divide, the estimate for TNX is too high.
    if spec.framework == STATIC and spec.tp > 2:
        margin = 1.06  # Each core is counted with the sampler's tables for the whole vocabulary.
    assert held <= memory.estimate(spec) <= margin * held


@pytest.mark.parametrize(
    ("model_type", "sizes", "settings"),
    [
        ("llama", TIED, {"tp": 2, **EIGHT_BITS}),
        ("llama", UNEVEN, {"tp": 4, "slots": 3}),
        slow("llama", TIED, {"max_len": 128, "speculation": NGRAM}),
        slow("mixtral", {"num_local_experts": 4}, {"tp": 2, "dtype": "bfloat16"}),
    ],
)
def test_weights_and_cache(models, model_type, sizes, settings):
    model = models.get(model_type, **sizes)
    spec = make_spec(sdk.FRAMEWORK, model, **{"max_len": 100} | settings)
    assert_close(frameworks.with_own_settings(spec))


@pytest.mark.parametrize(
    ("tp", "rank", "paged"), [(4, 8, False), slow(2, 1, False), slow(1, 8, True)]
)
def test_adapters_on_nxdi(llama, tp, rank, paged):
    paged = paged and sdk.NAME != "nxdi-0.5"
    assert_close(make_spec(NXDI, llama, paged, max_len=100, tp=tp, slots=5, lora=Lora(2, rank)))


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_a_draft_model(llama, models, fused):
    draft = models.get("llama", num_hidden_layers=1).checkpoint
    speculation = Speculation("draft_model", 3, draft, fused)
    assert_close(make_spec(sdk.FRAMEWORK, llama, max_len=100, tp=2, speculation=speculation))


@pytest.mark.slow
def test_eagle(models):
    target, draft = eagle_pair(models)
    speculation = Speculation("eagle", 3, draft.checkpoint, fused=True)
    assert_close(make_spec(NXDI, target, max_len=100, tp=2, speculation=speculation))


@pytest.mark.parametrize(
    ("sizes", "tp", "paged"), [(TIED, 4, False), slow(UNEVEN, 2, True), slow(TIED, 1, False)]
)
def test_static_graphs_with_adapters(models, sizes, tp, paged):
    sdk.require_model_builder()
    spec = make_spec(STATIC, models.get("llama", **sizes), paged, max_len=40, lora=Lora(1, 8))
    assert_close(replace(spec, cpu=False, tp=tp))


def test_llama_8b_with_adapters_fills_a_core_before_any_cache():
    model = Checkpoint("", {"model_type": "llama", **LLAMA_8B})
    spec = Spec(NXDI, model, "bfloat16", 128, 32, tp=2, lora=Lora(4, 64))
    with mock.patch.object(support, "release", lambda: (0, 8)):
        footprint = Footprint.of(spec)
    assert footprint.weights / 2**30 == pytest.approx(7.48, abs=0.005)
    # The tables take 1.41 GiB, and the sequences' copies 6.75 as weights and again as state.
    assert footprint.adapters / 2**30 == pytest.approx(1.41 + 2 * 6.75, abs=0.005)
    # Release 0.5 has the tables alone: ten rows of 167,772,160 parameters over two cores.
    with mock.patch.object(support, "release", lambda: (0, 5)):
        assert Footprint.of(spec).adapters == 10 * 167_772_160


def test_tnx_keeps_its_embedding_on_the_host():
    spec = Spec(TNX, Checkpoint("", {"model_type": "llama", **LLAMA_8B}), "bfloat16", 128, 1, tp=2)
    saved = Footprint.of(replace(spec, framework=NXDI)).weights - Footprint.of(spec).weights
    assert saved == pytest.approx(128256 * 4096, rel=0.01)
