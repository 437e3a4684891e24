"""Our graphs survive what torch-xla and torch-neuronx do to them, which the stand-in imitates.

These build directly, so that no fallback can hide a failure.
"""

from contextlib import nullcontext

import pytest
import torch

from tests.support import sdk
from tests.support.architectures import tiny
from tests.support.devices import conforms, make_spec
from vllm_neuron.checks.conformance import exact, generation
from vllm_neuron.device.spec import PLAIN_GRAPHS
from vllm_neuron.frameworks.registry import NXDI, STATIC

pytestmark = pytest.mark.skipif(sdk.IS_REAL, reason="it needs the stand-in's tracer")
CASES = generation.staggered_batches, exact.exact_draws


def static(model, **changes):
    sdk.require_model_builder()
    return make_spec(STATIC, model, max_len=64, cpu=False, **changes)


def test_nxdis_graphs_with_the_exact_sampler_have_no_wrong_split(llama):
    assert conforms(make_spec(NXDI, llama, max_len=64, tp=2), llama, CASES).has_exact_sampler


@pytest.mark.parametrize("is_plain", [False, True], ids=["default", "plain"])
def test_a_tied_head_is_supplied_at_degree_1(models, is_plain):
    model = models.get("llama", tie_word_embeddings=True)
    conforms(static(model, fallbacks={PLAIN_GRAPHS} if is_plain else set()), model, CASES)


@pytest.mark.skipif(not sdk.IN_CHILD, reason="under transformers 4 the routers are our own")
@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3"])
def test_a_router_needs_no_sort_and_no_top_k_of_the_sdk(models, monkeypatch, model_type):
    """Mixtral's top-k is sorted, and DeepSeek's is not."""
    monkeypatch.setenv("SDK_ON_CPU_COMPILE_FAILS", "sampler")
    model = tiny(models, model_type)
    conforms(static(model, fallbacks={PLAIN_GRAPHS}), model, CASES[:1])


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x.split([2, 4], -1), "wrong values"),
        (lambda x: x.split([3, 3], 1), "wrong values"),
        (lambda x: x.T.split([3, 5], 1), "wrong values"),
        (lambda x: x.T.split([2, 4]), None),
        (lambda x: x[:1].split([2, 4], 1), None),
        (lambda x: x.split([6, 0], 1), None),
        (lambda x: x.split(4, 1), None),
        (lambda x: torch.topk(x, 2), None),
        (lambda x: torch.topk(x, 2, sorted=False), "a sort"),
        (lambda x: x.topk(2), "a sort"),
    ],
)
def test_the_stand_in_refuses_only_what_goes_wrong(function, error):
    """The verdicts on splits are those of torch-xla 2.9 with XLA_DISABLE_FUNCTIONALIZATION=1."""
    sdk.require_model_builder()
    from vllm_neuron.frameworks.static.runtime.nxd import ModelBuilder

    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    with pytest.raises(RuntimeError, match=error) if error else nullcontext():
        ModelBuilder(Module()).trace(torch.zeros(8, 6))
