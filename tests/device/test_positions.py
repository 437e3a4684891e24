"""Models that take a position from the length of transformers' cache, as static graphs."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from tests.support.architectures import LLAMA_4, tiny
from tests.support.devices import make_spec
from tests.support.models import prompt
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.frameworks.static.graph import builder, weights
from vllm_neuron.frameworks.static.graph.attention import llama4
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.frameworks.static.runtime.devices import device_for
from vllm_neuron.frameworks.static.runtime.eager import Eager

both_forms = pytest.mark.parametrize("cpu", [True, False], ids=["cpu-mode", "traced"])


def loaded(spec):
    return weights.fill(weights.empty_model(spec.target), spec.target)


def assembled(model, spec):
    return (
        builder.for_cpu(model, spec.target) if spec.cpu else builder.for_tracing(model, spec.target)
    )


@both_forms
def test_llama_4_scales_each_row_by_its_own_position(models, cpu):
    model = tiny(models, "llama4_text")
    spec = make_spec(STATIC, model, max_len=48, slots=3, cpu=cpu)
    # Before floor_scale, crossing it while decoding, and past three times it.
    sequences = [prompt(length) for length in (6, 14, 41)]
    with closing(device_for(Eager(assembled(loaded(spec), spec)), spec.target, Plan(1))) as device:
        device.submit(
            [Row(at, 0, each[:-4], Outputs.LOGITS) for at, each in enumerate(sequences)]
        )()
        for back in -4, -3, -2, -1:
            rows = [
                Row(slot, len(each) + back, [each[back]], Outputs.LOGITS)
                for slot, each in enumerate(sequences)
            ]
            for each, result in zip(sequences, device.submit(rows)(), strict=True):
                assert result.logits[0] == pytest.approx(model.logits(each)[back].numpy(), abs=1e-3)


@both_forms
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_probe_would_have_caught_llama_4(models, monkeypatch, cpu, dtype):
    monkeypatch.setattr(llama4, "patch", lambda model: None)
    model = models.get("llama4_text", **LLAMA_4 | {"floor_scale": 200, "attn_scale": 0.1})
    spec = make_spec(STATIC, model, cpu=cpu, dtype=dtype, max_len=200)
    with pytest.raises(UnsupportedError, match="max_model_len to 199 or less"):
        assembled(loaded(spec), spec)
    assert assembled(loaded(spec), replace(spec, max_len=199)).model


def scaled_by_position(model, is_scaled):
    """Have the head's input depend on a position that is counted from the cache's length."""
    lengths = []

    def note_length(_, args, kwargs):
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        lengths.append(0 if cache is None else cache.get_seq_length())

    def scale(_, args):
        factors = 1 + 0.01 * is_scaled(lengths[-1], torch.arange(args[0].shape[1]))
        return args[0] * factors[:, None], *args[1:]

    model.register_forward_pre_hook(note_length, with_kwargs=True)
    model.get_output_embeddings().register_forward_pre_hook(scale)
    return model


@pytest.mark.parametrize("model_type", ["llama", "gptj"])
@pytest.mark.parametrize(
    ("is_scaled", "first"),
    [
        (lambda past, index: past + index >= 255, 255),
        (lambda past, index: past + index == 131, 131),
        (lambda past, index: (past + index) % 64 == 20, 20),
        (lambda past, index: torch.tensor(past) + index == 77, 77),
        (lambda past, index: torch.full(index.shape, past > 0 and past + len(index) > 250), 190),
    ],
    ids=["last-position", "one-position", "periodic", "as-a-tensor", "python-branch"],
)
def test_any_use_of_the_caches_length_is_refused(models, model_type, is_scaled, first):
    spec = make_spec(STATIC, tiny(models, model_type))
    with pytest.raises(UnsupportedError, match=f"past {first} tokens: .* cache's length"):
        assembled(scaled_by_position(loaded(spec), is_scaled), spec)


def test_the_probe_does_not_grow_with_the_context(llama):
    spec = make_spec(STATIC, llama, max_len=131072, slots=1)
    model, tokens = loaded(spec), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: tokens.append(inputs[0].numel())
    )
    assembled(model, spec)
    assert sum(tokens) <= 20
