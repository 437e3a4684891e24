"""A graph that returns only tokens still shows whether their logits were finite."""

import copy

import pytest
import torch

from tests.support import sdk
from tests.support.devices import make_spec, opened
from tests.support.models import prompt, save
from vllm_neuron.checks import startup
from vllm_neuron.device.interface import Mode, Outputs, Row
from vllm_neuron.device.spec import PLAIN_GRAPHS, Speculation
from vllm_neuron.frameworks.registry import NXDI

BAD = 1  # Neither a prompt nor padding has this token.
SMALL = {"max_len": 64, "slots": 2}
NO_LOGITS = {
    "sampling": "device",
    "overrides": {"output_logits": False} if sdk.FRAMEWORK == NXDI else {},
}


def overflowing(model, folder, tokens):
    """The model, but with NaN logits from any of these tokens on."""
    hf = copy.deepcopy(model.hf)
    hf.model.embed_tokens.weight.data[tokens] = torch.inf
    return save(hf, folder)


def assert_only_bad_rows_are_marked(device, llama, mode=Mode.PLAIN, token=7):
    def run(*rows):
        return device.submit([Row(*row, Outputs.TOKEN, mode=mode) for row in rows])()

    good, bad = run((0, 0, prompt(5)), (1, 0, [*prompt(4), BAD]))
    assert (good.is_finite, bad.is_finite) == (True, False)
    device.clear_cache()
    run((0, 0, prompt(5)), (1, 0, prompt(6)))
    bad, good = run((0, 5, [BAD]), (1, 6, [token]))
    assert (good.is_finite, bad.is_finite) == (True, False)
    assert good.tokens == llama.greedy([*prompt(6), token], max(len(good.tokens), 1))


@pytest.mark.parametrize(
    "changes", [{"tp": 2}, {"fallbacks": {PLAIN_GRAPHS}}], ids=["tp2", "plain"]
)
def test_a_librarys_sampler(llama, tmp_path, changes):
    if "plain_graphs" in changes:
        sdk.require(NXDI)
    model = overflowing(llama, tmp_path, BAD)
    with opened(make_spec(sdk.FRAMEWORK, model, **SMALL, **NO_LOGITS, **changes)) as device:
        assert not device.capabilities.returns_logits
        assert_only_bad_rows_are_marked(device, llama)


def test_a_fused_graph(llama, tmp_path):
    """Only the target's logits count. A draft's NaN neither fails a request nor changes it."""
    model = overflowing(llama, tmp_path / "target", BAD)
    draft = overflowing(llama, tmp_path / "draft", 8)
    speculation = Speculation("draft_model", 1, draft.checkpoint, fused=True)
    with opened(make_spec(sdk.FRAMEWORK, model, **SMALL, speculation=speculation)) as device:
        assert_only_bad_rows_are_marked(device, llama, Mode.DRAFT_AND_VERIFY)
        device.clear_cache()
        assert_only_bad_rows_are_marked(device, llama, Mode.DRAFT_AND_VERIFY, token=8)


def test_the_check_at_start_sees_it(llama, tmp_path):
    spec = make_spec(sdk.FRAMEWORK, overflowing(llama, tmp_path, slice(None)), **SMALL, **NO_LOGITS)
    with opened(spec) as device:
        assert startup.check(device, spec).logits_fault == "its outputs are not finite"
