"""An 8-bit cache applies the scales that a checkpoint stores, and saturates at its limit."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from tests.device.test_any_model import compiled
from tests.support import sdk
from tests.support.devices import make_spec, opened
from tests.support.models import Model, prompt
from tests.support.multimodal import multimodal
from tests.support.quantized import FORMATS, quantize, rewritten, tensors_of
from vllm_neuron import frameworks
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import PLAIN_GRAPHS
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.frameworks.validation import audit
from vllm_neuron.model.weights import cache_scales
from vllm_neuron.settings.checkpoint import read_checkpoint

SMALL = {"max_len": 64, "slots": 1}
HAS_SCALES = sdk.FRAMEWORK == NXDI and sdk.NAME != "nxdi-0.5"
ATTENTION = "model.layers.{}.self_attn."
NVFP4_CACHE = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "NVFP4"}}
TOKENS, PROMPT = prompt(24), 20


def resized(model, folder, keys, values, scales=None):
    """A model with the same answers, whose keys and values are larger by each layer's factor."""
    hf = copy.deepcopy(model.hf)
    for layer, key, value in zip(hf.model.layers, keys, values, strict=True):
        for name, factor in {"k": key, "q": 1 / key, "v": value, "o": 1 / value}.items():
            getattr(layer.self_attn, f"{name}_proj").weight.data *= factor
    return Model(rewritten(model, folder, hf.state_dict() | (scales or {})), hf)


def decoded(spec):
    """The logits of the tokens after the prompt, which read the cache."""
    blocks = [1, 2] if spec.paging else []
    rows = [Row(0, 0, TOKENS[:PROMPT], Outputs.LOGITS, blocks=blocks)]
    rows += [Row(0, at, [TOKENS[at]], Outputs.LOGITS, blocks=blocks) for at in range(PROMPT, 24)]
    with opened(spec) as device:
        return np.stack([device.submit([row])()[0].logits[0].copy() for row in rows][1:])


@torch.no_grad()
def rounding_every_key(model, dtype=torch.float8_e4m3fn, largest=240):
    """Hugging Face's logits if a token's own key and value are rounded too."""

    class Rounding(transformers.DynamicCache):
        def update(self, key, value, *more, **named):
            key, value = (each.clamp(-largest, largest).to(dtype).float() for each in (key, value))
            return super().update(key, value, *more, **named)

    return model.hf(torch.tensor([TOKENS]), past_key_values=Rounding()).logits[0, PROMPT:].numpy()


@torch.no_grad()
def with_a_saturating_cache(model):
    """Hugging Face's logits for those tokens, if the cache has the chip's E4M3 and no scales."""
    cache = transformers.DynamicCache()
    model.hf(input_ids=torch.tensor([TOKENS[:PROMPT]]), past_key_values=cache)
    logits = []
    for token in TOKENS[PROMPT:]:
        for tensor in (each for layer in range(len(cache)) for each in cache[layer]):
            # TNX's stand-in runs on XLA, which rounds to float16 on the way.
            wide = tensor.half() if sdk.FRAMEWORK == TNX else tensor
            tensor.copy_(wide.clamp(-240, 240).to(torch.float8_e4m3fn).float())
        logits.append(model.hf(torch.tensor([[token]]), past_key_values=cache).logits[0, 0])
    return torch.stack(logits).numpy()


def test_values_beyond_the_range_saturate(llama, tmp_path):
    model = resized(llama, tmp_path / "large", keys=[64, 128], values=[128, 64])
    ours = decoded(make_spec(sdk.FRAMEWORK, model, cache_dtype="fp8", **SMALL))
    assert ours == pytest.approx(with_a_saturating_cache(model), abs=0.02)
    assert np.abs(ours - with_a_saturating_cache(llama)).max() > 0.2  # Some did saturate.


@pytest.fixture(scope="module")
def scaled(llama, tmp_path_factory):
    """Without its scales, its cache would hold little but zeros and the largest code."""
    factors = {"k": [1024, 1 / 512], "v": [1 / 1024, 4096]}
    # As a quantizer would, these take the largest keys and values, of about 7, to about 448.
    scales = {
        f"{ATTENTION.format(layer)}{side}_scale": torch.tensor(factor / 64)
        for side, each in factors.items()
        for layer, factor in enumerate(each)
    }
    return resized(llama, tmp_path_factory.mktemp("scaled") / "model", *factors.values(), scales)


@pytest.mark.skipif(not HAS_SCALES, reason="needs NxDI 0.8 or later")
@pytest.mark.parametrize(
    "changes", [{"paged": True}, {"tp": 2, "fallbacks": {PLAIN_GRAPHS}}], ids=["paged", "slots-tp2"]
)
def test_stored_scales_are_applied(llama, scaled, changes):
    spec = make_spec(NXDI, scaled, cache_dtype="fp8", **SMALL, **changes)
    audit(spec)
    assert decoded(spec) == pytest.approx(with_a_saturating_cache(llama), abs=0.02)


@pytest.mark.parametrize(
    ("name", "dtype", "largest"),
    [("fp8", torch.float8_e4m3fn, 240), ("fp8_e5m2", torch.float8_e5m2, 57344)],
)
def test_static_graphs_saturate(llama, tmp_path, name, dtype, largest):
    factor = 2 ** int(np.log2(largest))
    model = resized(llama, tmp_path / "large", keys=[factor] * 2, values=[factor] * 2)
    spec = make_spec(STATIC, model, cache_dtype=name, **SMALL)
    assert decoded(spec) == pytest.approx(rounding_every_key(model, dtype, largest), abs=0.02)
    assert np.abs(decoded(spec) - rounding_every_key(llama, dtype, largest)).max() > 0.2
    wide = Footprint.of(replace(spec, cache_dtype=None)).cache
    assert Footprint.of(spec).cache == pytest.approx(wide / 4, rel=0.01)


@pytest.mark.parametrize("tp", [0, 4], ids=["cpu", "divided"])
def test_static_graphs_apply_stored_scales(llama, scaled, tp):
    settings = {"cache_dtype": "fp8", "paged": True, **SMALL}
    spec = make_spec(STATIC, scaled, **settings)
    if tp:
        spec = compiled(scaled, tp=tp, divides_cache=True, **settings)
    audit(spec)
    assert decoded(spec) == pytest.approx(rounding_every_key(llama), abs=0.02)


@pytest.mark.skipif(HAS_SCALES, reason="NxDI has scales from release 0.8")
def test_a_library_without_scales_refuses_the_flag(scaled):
    spec = make_spec(sdk.FRAMEWORK, scaled, **SMALL)
    audit(spec)
    with pytest.raises(UnsupportedError, match=r"stores scales.*Remove --kv-cache-dtype"):
        audit(replace(spec, cache_dtype="fp8"))


def stored(model, folder, scales, described=None, tensors=None):
    scales = {ATTENTION.format(1) + name: torch.tensor(each) for name, each in scales.items()}
    tensors = tensors or tensors_of(model.path)
    return read_checkpoint(str(rewritten(model, folder, tensors | scales, described)), None)


@pytest.mark.parametrize(
    ("scales", "values"),
    [
        ({"k_scale": 0.5, "v_scale": [4.0], "k_zero_point": 0.0}, 4),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 4.0}, 4),
        ({"attn.k_scale": 0.5, "attn.v_scale": 4.0}, 4),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 4.0}, 4),
        ({"k_scale": [0.25, 0.5], "v_scale": [4.0, 1.0]}, 4),
        ({"kv_scale": 0.5}, 0.5),
    ],
    ids=["attention", "modelopt", "vllm", "outputs", "by-head", "one-for-both"],
)
def test_each_spelling_is_read(llama, tmp_path, scales, values):
    checkpoint = stored(llama, tmp_path / "model", scales)
    assert cache_scales.read(checkpoint) == {(1, "k"): 0.5, (1, "v"): values}
    audit(replace(make_spec(sdk.FRAMEWORK, llama), model=checkpoint))
    assert cache_scales.read(replace(checkpoint, is_random=True)) == {}


def test_they_are_read_beside_quantized_weights(llama, tmp_path):
    tensors = quantize(tensors_of(llama.path), "fp8-tensor")[0]
    described = FORMATS["fp8-tensor"][1]
    checkpoint = stored(llama, tmp_path / "model", {"k_scale": 3.0}, described, tensors)
    assert checkpoint.stored_format and cache_scales.read(checkpoint)[1, "k"] == 3


def test_only_the_decoders_are_read(models, tmp_path):
    model = multimodal(models, "mistral3")
    tensors = tensors_of(model.path)
    for name in [name for name in tensors if name.endswith("k_proj.weight")]:
        scale = torch.tensor(3.0 if "language_model" in name else 5.0)
        tensors[name.replace("weight", "k_scale")] = scale
    checkpoint = read_checkpoint(str(rewritten(model, tmp_path / "model", tensors)), None)
    assert cache_scales.read(checkpoint) == {(0, "k"): 3, (1, "k"): 3}


@pytest.mark.parametrize(
    ("scales", "described", "cause"),
    [
        ({"k_scale": 0.0}, None, "k_scale is not a positive number"),
        ({"v_scale": torch.nan}, None, "v_scale is not a positive number"),
        ({"k_scale": 1.0, "k_zero_point": 3}, None, "k_zero_point is not zero"),
        ({"k_scale": 2.0}, NVFP4_CACHE, "in NVFP4"),
    ],
)
def test_scales_that_do_not_suit_are_refused(llama, tmp_path, scales, described, cause):
    checkpoint = stored(llama, tmp_path / "model", scales, described)
    with pytest.raises(UnsupportedError, match=f"{cause}. Remove --kv-cache-dtype"):
        audit(replace(make_spec(sdk.FRAMEWORK, llama, cache_dtype="fp8"), model=checkpoint))


@pytest.mark.skipif(not HAS_SCALES, reason="needs NxDI 0.8 or later")
@pytest.mark.parametrize("chosen", [{"direct_cast": True}, {"quant_dtype": "int8"}])
def test_nxdis_own_key_cannot_ask_for_a_bare_cast(llama, chosen):
    spec = make_spec(NXDI, llama, overrides={"kv_quant_config": chosen}, **SMALL)
    with pytest.raises(ValueError, match="Replace it with --kv-cache-dtype fp8"), opened(spec):
        pass


def test_tnxs_own_key_cannot_ask_for_whole_numbers(llama):
    spec = replace(make_spec(sdk.FRAMEWORK, llama), framework=TNX, overrides={"kv_cache_quant": {}})
    assert "whole numbers" in frameworks.get(TNX).why_unsupported(spec.target)
