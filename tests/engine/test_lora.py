"""Each adapter equals its merged weights, in any batch, with no recompile."""

import functools
import itertools
import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import transformers
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

from tests.support import sdk
from tests.support.adapters import ENDS, EVERYTHING, of_experts
from tests.support.adapters import adapted as by_peft
from tests.support.architectures import tiny
from tests.support.engines import (
    PAGED,
    SLOT_CACHE,
    Request,
    configure,
    engine,
    only_on,
    params,
    variables,
)
from tests.support.models import prompt
from tests.support.pictures import drawn, with_processor
from vllm_neuron.cli.compile import engine_arguments
from vllm_neuron.device.spec import Lora
from vllm_neuron.frameworks.registry import NXDI, STATIC, TNX
from vllm_neuron.settings.resolve import spec_of

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "max_model_len": 160}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
BUILDS = {
    "cpu-paged": ("cpu", PAGED),
    "neuron-slots-tp2-ngram": (
        "neuron",
        SLOT_CACHE
        | {"tensor_parallel_size": 2, "speculative_config": NGRAM | {"prompt_lookup_min": 1}},
    ),
    "neuron-paged-tp4": ("neuron", PAGED | {"tensor_parallel_size": 4}),
}
_numbers = itertools.count(1)


@pytest.fixture(scope="module", params=BUILDS)
def adapted(request, llama):
    where, arguments = BUILDS[request.param]
    only_on(NXDI, where)
    if request.param.startswith("neuron-paged") and sdk.NAME == "nxdi-0.5":
        with pytest.raises(ValueError, match="paged graphs take no LoRA"):
            configure(llama, where, **LORA, **arguments)
        arguments = arguments | SLOT_CACHE | {"enable_chunked_prefill": False}
    with engine(llama, where, **LORA, **arguments) as running:
        yield running


@pytest.fixture(autouse=True)
def unloaded(request):
    yield
    if "adapted" in request.fixturenames:
        worker = request.getfixturevalue("adapted").worker
        for number in worker.list_loras():
            worker.remove_lora(number)


def lora(adapter, number=None):
    number = number or next(_numbers)
    return LoRARequest(f"adapter-{number}", number, str(getattr(adapter, "path", adapter)))


def using(request, tokens, count=8, **others):
    return Request(tokens, params(count), extra={"lora_request": request}, **others)


def test_adapters_and_the_base_model_share_a_batch(adapted, adapters):
    """Three adapters take turns on two rows. Common prompts must not hit each other's blocks."""
    models, loras = [None, *adapters], [None, *map(lora, adapters)]
    requests = [
        using(loras[i % 4], prompt(130) + prompt(i) if i < 8 else prompt(i), 5 + i, arrives=i)
        for i in range(12)
    ]
    for index, request in enumerate(adapted.run(*requests)):
        adapted.assert_greedy(request, model=models[index % 4])
    assert len({tuple(each.greedy(prompt(130), 5)) for each in (adapted.model, *adapters)}) == 4
    assert any(len({row.adapter for row in call}) == 3 for call in adapted.calls)
    assert adapted.worker.list_loras() == {each.lora_int_id for each in loras[1:]}


def test_prompt_logprobs_use_the_adapter(adapted, adapters):
    given = prompt(9)
    request = Request(
        given, params(1, prompt_logprobs=0), extra={"lora_request": lora(adapters[1])}
    )
    reported = zip(adapted.run(request)[0].output.prompt_logprobs[1:], given[1:], strict=True)
    expected = adapters[1].logits(given).log_softmax(-1)[range(8), given[1:]].tolist()
    assert [each[token].logprob for each, token in reported] == pytest.approx(expected, abs=1e-4)


def test_the_least_recently_used_leaves_and_a_pinned_one_stays(adapted, adapters, monkeypatch):
    worker, written = adapted.worker, []
    device = worker.model_runner.stepper.device
    write = device.set_adapter
    monkeypatch.setattr(
        device, "set_adapter", lambda row, path: (written.append(path), write(row, path))
    )
    a, b, c = map(lora, adapters)

    def loads(*loras):
        written.clear()
        for each in loras:
            adapted.run(using(each, prompt(4), 1))
        return [each for each in (a, b, c) if each.lora_path in written]

    assert worker.add_lora(a) and worker.add_lora(b) and not worker.add_lora(b)
    assert loads(b, a, c, a) == [c]
    assert worker.pin_lora(a.lora_int_id)
    assert loads(b, c, b, a) == [b, c]
    assert worker.remove_lora(a.lora_int_id) and not worker.remove_lora(a.lora_int_id)
    assert worker.list_loras() == {b.lora_int_id, c.lora_int_id}
    with pytest.raises(ValueError, match="not loaded"):
        worker.pin_lora(a.lora_int_id)


@pytest.mark.skipif(sdk.IN_CHILD, reason="this vLLM refuses a reused id itself")
def test_one_id_and_name_for_two_adapters(adapted, adapters):
    requests = adapted.run(
        *(using(lora(each, 900), prompt(135), arrives=9 * i) for i, each in enumerate(adapters[:2]))
    )
    for request, model in zip(requests, adapters, strict=False):
        adapted.assert_greedy(request, model=model)


def run_with_change(adapted, change, at, *requests):
    """Calls ``change`` after that many of the engine's steps."""
    core, steps = adapted.llm.llm_engine, itertools.count(1)
    step = core.step

    def step_then_change():
        outputs = step()
        if next(steps) == at:
            change()
        return outputs

    with mock.patch.object(core, "step", step_then_change):
        return adapted.run(*requests)


def test_a_request_keeps_the_weights_that_it_was_admitted_with(adapted, adapters, tmp_path):
    """Some of the requests still wait in the queue when their files are replaced."""
    folder = shutil.copytree(adapters[0].path, tmp_path / "adapter")
    same = lora(folder)
    old = [using(same, prompt(130), 12 - i) for i in range(6)]
    new = using(same, prompt(130), arrives=4)
    replace = functools.partial(shutil.copytree, adapters[1].path, folder, dirs_exist_ok=True)
    run_with_change(adapted, replace, 3, *old, new)
    adapted.assert_greedy(*old, model=adapters[0])
    adapted.assert_greedy(new, model=adapters[1])


@contextmanager
def failures_as_outputs():
    """V0's ``step`` raises for a failed request, unless it runs for ``LLM.generate``."""
    if not sdk.IS_V0:
        yield
        return
    from vllm_neuron.patches.v0_failures import _is_offline_batch

    token = _is_offline_batch.set(True)
    try:
        yield
    finally:
        _is_offline_batch.reset(token)


def test_an_adapter_that_overflows_fails_alone_and_the_replay_needs_no_files(
    adapted, adapters, tmp_path
):
    deleted = shutil.copytree(adapters[0].path, tmp_path / "deleted")
    huge = shutil.copytree(adapters[1].path, tmp_path / "huge") / "adapter_model.safetensors"
    save_file({name: each * 1e20 for name, each in load_file(huge).items()}, huge)
    plain, running = Request(prompt(7), params(12)), using(lora(deleted), prompt(9), 12)
    bad, later = using(lora(huge.parent), prompt(20), arrives=4), Request(prompt(21), arrives=9)
    with failures_as_outputs():
        run_with_change(adapted, lambda: shutil.rmtree(deleted), 2, plain, running, bad, later)
    adapted.assert_greedy(plain, later)
    adapted.assert_greedy(running, model=adapters[0])
    assert not bad.tokens and "not finite" in str(bad.completion.stop_reason)


def test_a_bad_adapter_fails_alone(adapted, adapters, llama, models, tmp_path):
    def edited(name, **changes):
        folder = shutil.copytree(adapters[0].path, tmp_path / name)
        config = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(config | changes))
        return folder

    cut = edited("cut") / "adapter_model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-100])
    causes = {
        "missing": tmp_path / "nowhere",
        "truncated": cut.parent,
        "another base model": models.get("llama", hidden_size=32).with_adapter("other", 0, r=2),
        "over max_lora_rank": llama.with_adapter("wide", 0, r=16),
        "use_dora": edited("dora", use_dora=True),
        "modules_to_save": edited("head", modules_to_save=["lm_head"]),
    }
    for cause, adapter in causes.items():
        with pytest.raises(Exception, match=cause):
            adapted.run(using(lora(adapter), prompt(3)))
        with pytest.raises(ValueError, match=cause):
            adapted.worker.add_lora(lora(adapter))
    assert adapted.worker.list_loras() == set()
    adapted.assert_greedy(*adapted.run(using(lora(adapters[0]), prompt(3))), model=adapters[0])


def test_adapters_from_the_override_keys(llama, adapters, tmp_path):
    first, second, third = (Path(each.path) for each in adapters)
    listing = {
        "lora-ckpt-dir": str(second.parent),
        "lora-ckpt-paths": {"b": second.name},
        "lora-ckpt-paths-cpu": {"c": third.name},
    }
    (tmp_path / "lora.json").write_text(json.dumps(listing))
    overrides = {
        "lora_modules": [{"name": "a", "path": first}],
        "lora_ckpt_json": tmp_path / "lora.json",
    }
    overrides = json.loads(json.dumps(overrides, default=str))
    with engine(llama, **LORA, additional_config={"override_neuron_config": overrides}) as running:
        requests = [using(LoRARequest(name, i + 1, " "), prompt(5)) for i, name in enumerate("abc")]
        for request, model in zip(running.run(*requests), adapters, strict=True):
            running.assert_greedy(request, model=model)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_that_is_named_at_start_gets_its_tables(llama, adapters):
    """NxDI has none for the embedding and the head, so static graphs take its place."""
    only_on(NXDI, "neuron")
    sdk.require_model_builder(in_process=False)
    ends = llama.with_adapter("ends", 4, r=2, target_modules=["embed_tokens", "lm_head"])

    def spec_for(*words):
        with mock.patch.dict(os.environ, variables("neuron")):
            del os.environ["VLLM_NEURON_FRAMEWORK"]
            flags = [llama.path, "--enable-lora", "--max-model-len", "64", *words]
            return spec_of(engine_arguments(flags).create_engine_config())

    plain = spec_for("--lora-modules", f"a={adapters[1].path}")
    assert (plain.framework, plain.lora_modules) == (NXDI, None)
    wider = spec_for("--lora-modules", f"a={adapters[1].path}", f"b={ends.path}")
    assert (wider.framework, wider.lora_modules) == (
        STATIC,
        ["all-linear", "embed_tokens", "lm_head"],
    )


@pytest.mark.skipif(not sdk.IN_CHILD, reason="only this vLLM has the flags")
def test_the_flags_that_ask_for_tables(llama):
    def asked(**flags):
        return spec_of(configure(llama, **LORA, **flags)).lora

    ends = {"enable_lora_embedding_modules": True}
    assert asked(**ends, max_expert_lora_rank=2) == Lora(2, 8, EVERYTHING, 2)
    assert asked(**ends, lora_target_modules=["qkv_proj"]) == Lora(2, 8, ["qkv_proj"])


EVERY_TABLE = LORA | {
    "additional_config": {"override_neuron_config": {"target_modules": EVERYTHING}}
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(sdk.IS_V0, reason="needs a paged cache")
def test_adapters_for_experts_and_for_the_head_through_an_engine(models, tmp_path):
    model, given = tiny(models, "mixtral"), prompt(20) * 2
    ends = by_peft(model, tmp_path / "ends", target_modules=ENDS)
    references = [of_experts(model, tmp_path / "experts"), model, ends]
    loras = [None if each is model else lora(each) for each in references]
    sizes = {"tensor_parallel_size": 2, "max_model_len": 64}
    drafts = {"speculative_config": NGRAM | {"prompt_lookup_min": 1}}
    with engine(model, "static", **EVERY_TABLE | PAGED | sizes | drafts) as running:
        scoring = params(6, prompt_logprobs=0)
        requests = running.run(*(Request(given, scoring, extra={"lora_request": e}) for e in loras))
        assert any(len({row.adapter for row in call}) == 3 for call in running.calls)
        for request, reference in zip(requests, references, strict=True):
            running.assert_greedy(request, model=reference)
            reported = zip(request.output.prompt_logprobs[1:], given[1:], strict=True)
            expected = reference.logits(given).log_softmax(-1)[range(39), given[1:]].tolist()
            assert [at[token].logprob for at, token in reported] == pytest.approx(
                expected, abs=1e-3
            )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(sdk.IS_V0, reason="images need vLLM 0.13 or later")
def test_an_adapter_for_the_embedding_leaves_an_images_vectors_alone(models, tmp_path):
    model, placeholder = with_processor(models, "qwen2_5_vl")
    adapter = by_peft(model, tmp_path, target_modules=ENDS)
    text, picture = f"the hen {placeholder} sat", drawn("circle", "red", (40, 24))
    with engine(model, limit_mm_per_prompt={"image": 1}, **EVERY_TABLE | PAGED) as running:
        given = {"prompt": text, "multi_modal_data": {"image": picture}}
        (output,) = running.llm.generate(given, params(1, logprobs=0), lora_request=lora(adapter))
    processor = transformers.AutoProcessor.from_pretrained(model.path)
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    inputs.pop("token_type_ids", None)
    best = adapter.hf(**inputs).logits[0, -1].log_softmax(-1).max().item()
    assert output.outputs[0].cumulative_logprob == pytest.approx(best, abs=1e-3)


def test_tnx_refuses_lora(llama):
    sdk.require(TNX)
    with pytest.raises(ValueError, match="no LoRA"):
        configure(llama, "neuron", enable_lora=True)
    with engine(llama, "neuron", max_model_len=64) as running:
        worker = running.worker
        for method in worker.add_lora, worker.remove_lora, worker.pin_lora:
            with pytest.raises(NotImplementedError):
                method(1)
        with pytest.raises(NotImplementedError):
            worker.list_loras()
