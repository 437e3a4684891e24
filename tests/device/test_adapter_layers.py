"""Adapters for the embedding, the head and routed experts give the logits of PEFT itself."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.device import test_stages
from tests.support import sdk
from tests.support.adapters import ENDS, EVERYTHING, STACKS, adapted, of_experts
from tests.support.architectures import NEWER_ARCHITECTURES, tiny
from tests.support.devices import make_spec, opened
from tests.support.models import Model, prompt, save
from vllm_neuron import frameworks
from vllm_neuron.checks import merging
from vllm_neuron.checks.conformance import adapters as adapter_cases
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import Lora
from vllm_neuron.errors import AdapterError
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.frameworks.static.checks import equivalence
from vllm_neuron.frameworks.static.graph.layers import int8
from vllm_neuron.frameworks.static.graph.layers.lora import AdapterTable
from vllm_neuron.frameworks.static.graph.parallel.sharding import Plan
from vllm_neuron.model.peft import adaptable, read_adapter

pytestmark = pytest.mark.filterwarnings("ignore")
needs_5 = pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
WEIGHTS = "adapter_model.safetensors"


def rewritten(adapter, folder, change, **settings):
    """Returns a copy of the adapter whose tensors have gone through ``change``."""
    shutil.copytree(adapter.path, folder)
    tensors = change(safetensors.torch.load_file(Path(adapter.path, WEIGHTS)))
    tensors = {name: each.contiguous().clone() for name, each in tensors.items()}
    safetensors.torch.save_file(tensors, folder / WEIGHTS)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return Model(folder, adapter.hf)


def read(model, adapter, kinds=EVERYTHING, ranks=(4, 4)):
    return read_adapter(adapter.path, adaptable(model.checkpoint, kinds), *ranks)


def assert_read_as_peft(model, adapter):
    merged, tokens = copy.deepcopy(model.hf), prompt(9)
    merging.merge(merged, read(model, adapter))
    expected = adapter.logits(tokens)
    torch.testing.assert_close(Model("", merged).logits(tokens), expected, atol=1e-3, rtol=0)
    assert not torch.allclose(model.logits(tokens), expected, atol=0.01)


def assert_served_as_peft(model, adapters, **changes):
    """The base model and each adapter share a prefill and a decode, and then one decodes alone."""
    if "cpu" in changes:
        sdk.require_model_builder()
    spec = make_spec(STATIC, model, max_len=16, slots=3, lora=Lora(2, 4, EVERYTHING), **changes)
    references, places = [adapters[0], model, adapters[1]], [3, None, 0]
    with opened(spec) as device:
        device.set_adapter(3, adapters[0].path)
        device.set_adapter(0, adapters[1].path)
        for slots, start, end in ((0, 1, 2), 0, 7), ((2, 0, 1), 7, 8), ((2,), 8, 9):
            rows = [
                Row(at, start, prompt(9, at)[start:end], Outputs.LOGITS, adapter=places[at])
                for at in slots
            ]
            for at, result in zip(slots, device.submit(rows)(), strict=True):
                expected = references[at].logits(prompt(9, at)[:end])[-1:]
                np.testing.assert_allclose(result.logits, expected, atol=1e-3)


TWO_CORES = {"cpu": False, "tp": 2}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma3_text", {}),
        ("llama", TWO_CORES),
        pytest.param("phi", TWO_CORES, marks=pytest.mark.slow),
    ],
)
def test_the_embedding_and_the_head(models, tmp_path, model_type, changes):
    """Gemma scales its embeddings, both it and this Llama are tied, and Phi's head has a bias."""
    model = tiny(models, model_type)
    first = adapted(model, tmp_path / "a", target_modules=[*ENDS, "q_proj"])
    second = adapted(model, tmp_path / "b", 1, r=4, target_modules=["lm_head"], use_rslora=True)
    assert_served_as_peft(model, [first, second], **changes)


def test_an_adapter_that_ties_its_head_to_its_embedding(models, tmp_path):
    model = tiny(models, "llama")
    adapter = adapted(model, tmp_path, target_modules=["embed_tokens"], ensure_weight_tying=True)
    assert_read_as_peft(model, adapter)


@pytest.mark.parametrize(
    ("model_type", "sizes", "changes"),
    [
        ("mixtral", {}, {}),
        # A decode gathers these experts, and a prefill computes them all.
        ("qwen3_moe", {"num_experts": 32}, TWO_CORES),
        pytest.param("gpt_oss", {"intermediate_size": 64}, {}, marks=needs_5),
        pytest.param("gpt_oss", {}, TWO_CORES, marks=[needs_5, pytest.mark.slow]),
        pytest.param("llama4_text", {}, TWO_CORES, marks=pytest.mark.slow),
    ],
)
def test_routed_experts(models, tmp_path, model_type, sizes, changes):
    model = tiny(models, model_type, **sizes)
    first = of_experts(model, tmp_path / "a", r=4, rank_pattern={"down_proj": 1, "w2": 1})
    if model_type in ("mixtral", "qwen3_moe"):  # This has the routers too.
        second = adapted(model, tmp_path / "b", 1, target_modules="all-linear")
        assert any(name.endswith(".gate") for name in read(model, second))
    else:
        second = of_experts(model, tmp_path / "b", 1, target_parameters=STACKS[:1])
    assert_served_as_peft(model, [first, second], **changes)


@pytest.mark.parametrize("changes", [{}, pytest.param(TWO_CORES, marks=pytest.mark.slow)])
def test_beside_8_bit_weights(models, tmp_path, changes):
    """These weights are exact in 8 bits, so that rounding hides nothing."""
    hf = copy.deepcopy(tiny(models, "qwen3_moe").hf)
    for name, dim in int8.input_dims(hf).items():
        weight = hf.get_parameter(name).data
        weight.copy_(torch.mul(*int8.quantize(weight, dim)))
    model = save(hf, tmp_path / "model")
    first = of_experts(model, tmp_path / "a")
    second = adapted(model, tmp_path / "b", 1, target_modules=[*ENDS, "gate", "o_proj"])
    assert_served_as_peft(model, [first, second], quantization="s8", **changes)


@pytest.mark.skipif(sdk.IS_V0, reason="pipelines need vLLM 0.16")
def test_random_adapters_in_a_pipeline(models):
    model = tiny(models, "qwen3_moe", tie_word_embeddings=True)
    lora = Lora(1, 4, EVERYTHING, max_expert_rank=2)
    spec = make_spec(STATIC, model, paged=True, max_len=32, slots=3, stages=[1, 1], lora=lora)
    test_stages.conforms(spec, model, adapter_cases.CASES)


OLDER = ["qwen2_moe", "olmoe", "llama4_text", "gpt2", "gpt_neox", "opt", "gemma", "granite"]


@pytest.mark.slow
@pytest.mark.parametrize("cpu", [True, False])
@pytest.mark.parametrize("model_type", NEWER_ARCHITECTURES if sdk.IN_CHILD else OLDER)
def test_every_table_is_applied(models, model_type, cpu):
    spec = make_spec(
        STATIC, tiny(models, model_type), cpu=cpu, lora=Lora(1, 4, EVERYTHING), max_len=48
    )
    equivalence.require(spec.target)


def apart(tensors, count, owner, roles):
    """Respells an adapter for stacked experts with a module for each, whose gate and up share A."""
    for name, tensor in tensors.items():
        stem, _, rest = name.partition(".mlp.experts.")
        own, side = roles[:2] if "base_layer" in rest else roles[2:], rest[-len("lora_A.weight") :]
        for expert in range(count):
            parts = tensor[:, expert::count].chunk(len(own))
            parts = [tensor.chunk(count)[expert]] * len(own) if "_A" in side else parts
            for role, part in zip(own, parts, strict=True):
                yield f"{stem}.{owner}.experts.{expert}.{role}.{side}", part


@needs_5
def test_an_adapter_from_transformers_4_on_stacked_experts(models, tmp_path):
    model, roles = tiny(models, "mixtral"), ["w1", "w3", "w2"]
    older = rewritten(
        of_experts(model, tmp_path / "stacked"),
        tmp_path / "apart",
        lambda tensors: dict(apart(tensors, 4, "block_sparse_moe", roles)),
        target_parameters=None,
        target_modules=roles,
    )
    assert_read_as_peft(model, older)


@needs_5
@pytest.mark.parametrize("targets", [STACKS, STACKS[:1], STACKS[1:]])
def test_stacks_that_an_earlier_peft_saved_the_other_way_round(models, tmp_path, targets):
    """This model's gate_up_proj is square, so only the version or the other stack shows the way."""

    def turned(tensors):
        for name in [name for name in tensors if "lora_A" in name]:
            down, up = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            yield name, up.unflatten(1, (-1, 4)).permute(2, 1, 0).flatten(0, 1)
            yield other, down.unflatten(0, (4, -1)).permute(2, 1, 0).flatten(1)

    model = tiny(models, "qwen3_moe")
    newer = of_experts(model, tmp_path / "new", target_parameters=targets)
    older = rewritten(newer, tmp_path / "old", lambda all: dict(turned(all)), peft_version="0.18.1")
    for adapter in newer, older:
        assert_read_as_peft(model, adapter)


@needs_5
def test_a_square_stack_that_could_face_either_way_is_refused(models, tmp_path):
    model = tiny(models, "gpt_oss", intermediate_size=64)
    adapter = of_experts(model, tmp_path / "new", target_parameters=STACKS[1:])
    with pytest.raises(AdapterError, match="only a square projection"):
        read(model, adapter)
    assert_read_as_peft(model, rewritten(adapter, tmp_path / "old", dict, peft_version=None))


def test_an_adapter_that_changes_whole_weights_is_refused(llama, tmp_path):
    retrained, longer = copy.deepcopy(llama.hf), copy.deepcopy(llama.hf)
    retrained.lm_head.weight.data[500] += 0.01
    longer.resize_token_embeddings(515, mean_resizing=False)
    cases = {
        "lm_head.weight that differs": {"hf": retrained, "target_modules": ENDS},
        "cannot add or remove tokens": {"hf": longer, "target_modules": ENDS},
        "uses modules_to_save": {"target_modules": ["q_proj"], "modules_to_save": ENDS},
    }
    for cause, settings in cases.items():
        with pytest.raises(AdapterError, match=f"{cause}.*merge_and_unload"):
            read(llama, adapted(llama, tmp_path / cause, **settings))
    rounded = copy.deepcopy(llama.hf).half()
    assert len(read(llama, adapted(llama, tmp_path / "half", hf=rounded, target_modules=ENDS))) == 2


def test_what_the_tables_cannot_hold_is_refused_with_a_remedy(models, llama, tmp_path):
    model = tiny(models, "qwen3_moe")
    adapter = of_experts(model, tmp_path / "a", r=4)
    with pytest.raises(AdapterError, match="--lora-target-modules all-linear experts,"):
        read(model, adapter, None)
    with pytest.raises(AdapterError, match=r"over max_expert_lora_rank \(2\)"):
        read(model, adapter, ranks=(4, 2))
    for other in llama, tiny(models, "qwen3_moe", num_experts=3):
        with pytest.raises(AdapterError, match=r"another base model|not for 3 experts"):
            read(other, adapter)
    huge = rewritten(adapter, tmp_path / "b", lambda all: {k: 1e6 * v for k, v in all.items()})
    spec = make_spec(STATIC, model, dtype="float16", lora=Lora(1, 4, EVERYTHING))
    with pytest.raises(AdapterError, match="overflow"):
        AdapterTable(spec.target, Plan(1)).rows(huge.path)


def test_the_kinds_that_get_tables(models):
    def kinds(*wanted):
        layers = adaptable(tiny(models, "qwen2_moe").checkpoint, list(wanted))
        return {layers.kinds[name] for name in layers}

    assert kinds() == kinds("all-linear") and not kinds() & {*ENDS, "experts"}
    assert kinds("qkv_proj", "gate_up_proj") == {f"{each}_proj" for each in ("gate", "up", *"qkv")}
    assert kinds("experts", "lm_head") == {"experts", "gate", "lm_head"}


def test_nxdi_declines_only_the_layers_that_it_lacks(llama):
    def objection(*kinds):
        spec = make_spec(NXDI, llama, lora=Lora(1, 8, list(kinds)))
        return frameworks.get(NXDI).why_unsupported(spec.target)

    assert objection(*EVERYTHING) == "it applies no LoRA adapters to embed_tokens or lm_head"
    assert objection("all-linear", "experts") is None
