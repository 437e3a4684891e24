"""NxDI at the lengths where it launches kernels, against Hugging Face.

These call the host directly, so that no fallback can hide a failure.
"""

import copy
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import sdk
from tests.support.devices import NGRAM, make_spec
from tests.support.models import prompt
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import Build, Part
from vllm_neuron.frameworks.local import LocalFactory
from vllm_neuron.frameworks.nxdi import kernels
from vllm_neuron.frameworks.registry import NXDI

LONG = {"max_position_embeddings": 32768, "num_attention_heads": 2, "num_key_value_heads": 1}
DECODED = 3


@contextmanager
def loaded(spec, folder):
    LocalFactory().build(spec.target, str(folder / "build"), str(folder / "work"))
    with closing(
        LocalFactory().load(spec, {Part.TARGET: Build(spec.target, str(folder / "build"))})
    ) as device:
        yield device


def long_spec(model, **changes):
    spec = make_spec(NXDI, model, slots=2, **changes)
    # The build has traced every bucket, and on a CPU the warm-up would take all of its time.
    return replace(spec, overrides=spec.overrides | {"skip_warmup": True})


def agrees(device, spec, model, length, chunk=None):
    """Prefills slot 1 and decodes up to ``length`` tokens."""
    tokens, prefilled = prompt(length), length - DECODED
    blocks = list(range(spec.paging.num_blocks - 1, 0, -1)) if spec.paging else []
    starts = [*range(0, prefilled, chunk or length), *range(prefilled, length)]
    ours = []
    for start, end in zip(starts, [*starts[1:], length], strict=True):
        row = Row(1, start, tokens[start:end], Outputs.LOGITS)
        if spec.paging:
            row.blocks = blocks[: -(-end // spec.paging.block_size)]
            row.prefix = tokens[:start] if start < prefilled else ()
        ours.append(device.submit([row])()[0].logits[-1])
    hf = copy.deepcopy(model.hf)
    hf.config._attn_implementation = "sdpa"  # The eager one holds every score at once.
    with torch.no_grad():
        exact = hf(torch.tensor([tokens]), use_cache=False, logits_to_keep=DECODED + 1).logits[0]
    np.testing.assert_allclose(ours[-DECODED - 1 :], exact, atol=5e-3)


@pytest.mark.parametrize(("changes", "bucket"), [({}, 4096), ({"speculation": NGRAM}, 4224)])
def test_slot_cache_at_4096(models, tmp_path, changes, bucket):
    model = models.get("llama", **LONG)
    spec = long_spec(model, max_len=4096, **changes)
    with loaded(spec, tmp_path) as device:
        agrees(device, spec, model, 4096)
        assert f"prefill {bucket}" in device.graph_counts


@pytest.mark.parametrize("length", [4200, pytest.param(32768, marks=pytest.mark.slow)])
def test_paged_cache_at_32768(models, tmp_path, length):
    model = models.get("llama", **LONG)
    spec = long_spec(model, max_len=32768, paged=True)
    with loaded(spec, tmp_path) as device:
        agrees(device, spec, model, length, chunk=4096)


@pytest.mark.parametrize(
    ("window", "max_len", "lengths"), [(4096, 10000, [10000]), (600, 1400, [700, 1400])]
)
def test_sliding_window(models, tmp_path, window, max_len, lengths):
    if sdk.NAME == "nxdi-0.5":
        pytest.skip("this release has no sliding window")
    model = models.get("mistral", sliding_window=window, **LONG)
    spec = long_spec(model, max_len=max_len)
    with loaded(spec, tmp_path) as device:
        for length in lengths:
            agrees(device, spec, model, length)


def test_buckets_that_the_window_kernel_takes_stay_as_they_are():
    """Builds that exist were compiled for them."""
    kept = [100, 384, 512, 1536, 2048, 8192]
    assert list(map(kernels.tiled, kept)) == kept
    assert list(map(kernels.tiled, [640, 1664, 2560, 10112])) == [1024, 2048, 4096, 10240]


def test_heads_too_wide_for_the_kernel(models, tmp_path):
    model = models.get("llama", head_dim=256, **LONG)
    spec = long_spec(model, max_len=4096)
    with loaded(spec, tmp_path) as device:
        agrees(device, spec, model, 20)


LLAMA4 = {"head_dim": 16, "intermediate_size_mlp": 80, "no_rope_layers": [1, 0]}


@pytest.mark.parametrize(("model_type", "changes"), [("mixtral", {}), ("llama4_text", LLAMA4)])
def test_experts_of_a_long_prompt(models, tmp_path, model_type, changes):
    """From 512 tokens the experts run in blocks, and from a hidden size of 512 in a kernel."""
    sizes = {"num_local_experts": 4, "hidden_size": 512, "initializer_range": 0.05}
    model = models.get(model_type, **sizes, **changes)
    spec = long_spec(model, max_len=512, tp=2, prefill_buckets=[512], decode_buckets=[512])
    with loaded(spec, tmp_path) as device:
        agrees(device, spec, model, 512)
