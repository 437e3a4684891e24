"""What a start learns of each bucket: whether a larger one is faster, and whether it is right."""

import itertools
import time
from dataclasses import replace

import pytest

from tests.device.test_classifiers import spec_for as pooling_spec
from tests.device.test_stages import pipeline
from tests.support import sdk
from tests.support.classifiers import classifier
from tests.support.devices import NGRAM, make_spec, opened
from tests.support.models import prompt
from vllm_neuron.checks import startup
from vllm_neuron.checks.conformance import generation
from vllm_neuron.checks.conformance.checker import Checker
from vllm_neuron.device.interface import Outputs, Row
from vllm_neuron.device.spec import PLAIN_GRAPHS, Speculation
from vllm_neuron.errors import DeviceLostError, GraphError
from vllm_neuron.frameworks.registry import NXDI, STATIC
from vllm_neuron.frameworks.runtime import bucket_choice
from vllm_neuron.frameworks.runtime.bucket_choice import Bucket, BucketChoice

pytestmark = pytest.mark.skipif(sdk.IS_REAL, reason="it needs the stand-in's faults")
SLOW, WRONG = "SDK_ON_CPU_SLOW_SHAPES", "SDK_ON_CPU_WRONG_SHAPES"
SHORT, LONG = Bucket("decode", 8, 1, 512), Bucket("decode", 8, 1, 2048)
SIZES = {"max_len": 256, "slots": 4, "decode_buckets": [128, 256]}


def timed(monkeypatch, milliseconds):
    """Each bucket's calls take the listed times, and then the last of them again and again."""
    clock = [0.0]
    times = {
        bucket: itertools.chain(each, itertools.repeat(each[-1]))
        for bucket, each in milliseconds.items()
    }

    def call(bucket):
        clock[0] += next(times[bucket]) / 1e3

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    choice = BucketChoice(milliseconds)
    choice.measure(lambda bucket: lambda: call(bucket))
    return choice


@pytest.mark.parametrize(
    ("short", "long", "chosen"),
    [
        ([21.6], [17.4], LONG),
        ([21.6], [900, 17.4], LONG),
        ([21.6], [17.4, 17.4, 17.4, 40, 17.4], LONG),
        ([900, 10], [17.4], SHORT),
        ([30, 30, 30, 30, 10, 30], [17.4], SHORT),
        ([21.6], [30, 17.4, 30], SHORT),
        ([18], [17.4], SHORT),
    ],
    ids=["cliff", "slow-first", "one-stall", "small-slow-first", "stalls", "luck", "near-tie"],
)
def test_a_larger_graph_must_win_clearly(monkeypatch, log, short, long, chosen):
    choice = timed(monkeypatch, {SHORT: short, LONG: long})
    assert choice.choose(SHORT, 8, 1, 100) == chosen
    assert ("took 21.6 ms" in log.text) == (chosen == LONG)


def test_a_call_gets_the_fastest_graph_that_holds_it(monkeypatch):
    few, other_kind = Bucket("decode", 2, 1, 1024), Bucket("prefill", 8, 128, 2048)
    choice = timed(monkeypatch, {few: [30], SHORT: [10], LONG: [20], other_kind: [1]})
    assert [choice.choose(few, 2, 1, context_len) for context_len in (512, 513)] == [SHORT, LONG]
    assert choice.choose(LONG, 3, 1, 513) == LONG


def test_the_smallest_graph_of_each_kind_runs_however_long_that_takes(monkeypatch):
    monkeypatch.setattr(bucket_choice, "SECONDS", -1)
    prefill, ran = Bucket("prefill", 1, 128, 128), []
    BucketChoice([LONG, SHORT, prefill]).measure(lambda bucket: lambda: ran.append(bucket))
    assert ran == [SHORT, prefill]


def test_a_graph_that_fails_is_named():
    def fail():
        raise RuntimeError("status=1004")

    with pytest.raises(GraphError, match=r"decode \(8 x 1 tokens, context 512\).*status=1004"):
        BucketChoice([SHORT]).measure(lambda bucket: fail)


@pytest.fixture
def faults(monkeypatch):
    sdk.require(NXDI)
    if sdk.NAME != "nxdi-0.5":
        sdk.require_model_builder()
        import vllm_neuron.frameworks.static.runtime.nxd  # noqa: F401  It must be the first to import NxD.
    import bucket_faults

    bucket_faults.install(monkeypatch.setattr)
    return monkeypatch.setenv


def spec_for(name, model, **changes):
    if name == "static":
        sdk.require_model_builder()
        return make_spec(STATIC, model, cpu=False, **SIZES | changes)
    return make_spec(NXDI, model, paged=name != "slots", **SIZES | changes)


def graphs_used(device, spec, model):
    """Runs a short prompt and a decode, which must equal Hugging Face's."""
    checker = Checker(device, spec, model.hf)
    checker.run(checker.row(1, 20, start=0))
    checker.run(checker.row(1, 1))
    return set(device.graph_counts.take())


def assert_only_the_largest_is_caught(device, spec, faults, cases):
    assert startup.check(device, spec).logits_fault is None
    for shapes, step in cases.items():
        faults(WRONG, shapes)
        fault = startup.check(device, spec).logits_fault
        assert fault and f"largest graph for {step} and" in fault


# A static decode has an input of 3 columns with a row for each page of 128 positions, and a static
# prefill one that lists blocks of 16. NxDI's second input is its mask.
def test_static_graphs(llama, faults, log):
    faults(SLOW, r"\d+x128 |4x1 .* 4x3 |1x1 ")
    with opened(spec := spec_for("static", llama)) as device:
        assert graphs_used(device, spec, llama) == {"prefill 256", "decode 256"}
    assert "decode (1 x 1 tokens, context 256) took 30.0 ms" in log.text
    assert "decode (4 x 1 tokens, context 256), which took 10.0 ms" in log.text


def test_the_largest_static_graphs_are_checked(llama, faults):
    with opened(spec := spec_for("static", llama, speculation=NGRAM)) as device:
        assert graphs_used(device, spec, llama) == {"prefill 128", "decode 256"}
        cases = {
            "1x256 ": "a prefill",
            r"4x1 .* 8x3 ": "a decode",
            r"4x4 .* 8x3 ": "2 tokens",
            r"1x128 1x128 1 1x128 \S+ 1x16 ": "5 tokens",
        }
        assert_only_the_largest_is_caught(device, spec, faults, cases)


def test_a_pipelines_stages(llama, faults):
    faults(SLOW, r"\d+x128 ")
    spec = spec_for("static", llama, stages=[1, 1])
    with pipeline(spec) as device:
        assert "prefill 256" in graphs_used(device, spec, llama)
        # Both stages have these shapes, so the fault also passes through the hidden states.
        assert_only_the_largest_is_caught(device, spec, faults, {r"4x1 .* 8x3 ": "a decode"})


def test_pooling(tmp_path, faults):
    sdk.require_model_builder()
    faults(SLOW, r"\d+x32 ")
    model = classifier(tmp_path, "llama", labels=3)
    spec = pooling_spec(model, cpu=False, max_len=128, slots=4, prefill_buckets=[32, 64])
    prompts = [prompt(length) for length in (9, 12, 5, 7)]
    with opened(spec) as device:
        rows = [Row(slot, 0, each, Outputs.POOLED) for slot, each in enumerate(prompts)]
        for tokens, result in zip(prompts, device.submit(rows)(), strict=True):
            assert result.pooled[0] == pytest.approx(model.logits(tokens).numpy(), abs=1e-4)
        assert device.graph_counts == {"embed 64": [1, 33, 4 * 64 - 33]}
        assert_only_the_largest_is_caught(device, spec, faults, {r"\d+x128 ": "a prompt"})


def paged_spec(model, **changes):
    spec = spec_for("paged", model, prefill_buckets=[64, 128], **changes)
    return replace(spec, overrides={"prefix_buckets": [128]})


@pytest.mark.parametrize("plain", [False, True])
def test_nxdi_with_a_paged_cache(llama, faults, plain):
    faults(SLOW, "1x64 |4x1 4x128 ")
    with opened(spec := paged_spec(llama, fallbacks={PLAIN_GRAPHS} if plain else set())) as device:
        assert graphs_used(device, spec, llama) == {"prefill 128", "decode 256"}
        checker = Checker(device, spec, llama.hf)
        checker.run(checker.row(0, 130, start=0))
        device.graph_counts.take()
        checker.run(checker.chunk(0, 5))
        assert set(device.graph_counts) == {"prefill 128"}


def test_the_largest_graphs_over_nxdis_paged_cache_are_checked(llama, faults):
    with opened(spec := paged_spec(llama)) as device:
        assert graphs_used(device, spec, llama) == {"prefill 64", "decode 128"}
        cases = {
            "1x128 1 ": "a prefill",
            "1x128 1x256 ": "a prefill after a prefix",
            "4x1 4x256 ": "a decode",
        }
        assert_only_the_largest_is_caught(device, spec, faults, cases)


@pytest.mark.slow
def test_the_child_times_its_graphs_again_after_a_restart(llama, tmp_path, monkeypatch):
    sdk.require(NXDI, in_process=True)
    # This interpreter installs the faults, and then runs the script that follows "-I -u".
    code = (
        "import runpy, sys, bucket_faults; bucket_faults.install(); del sys.argv[0]; "
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nshift 2\nexec {sdk.child_python()} -I -u -c "{code}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv(SLOW, "4x1 4x128 ")
    spec = spec_for("paged", llama)
    with opened(spec, python=str(python)) as device:
        assert "decode 256" in graphs_used(device, spec, llama)
        with pytest.raises(DeviceLostError):
            device.submit([Row(99, 0, [1], Outputs.LOGITS)])()
        assert "decode 256" in graphs_used(device, spec, llama)


def test_nxdi_with_a_slot_cache(llama, faults):
    faults(SLOW, r"1x128 |4x\d 4x128 ")
    with opened(spec := spec_for("slots", llama, max_len=250, speculation=NGRAM)) as device:
        assert graphs_used(device, spec, llama) == {"prefill 256", "decode 256"}
        generation.drafts_and_rejections(Checker(device, spec, llama.hf))
        assert set(device.graph_counts) == {"prefill 256", "decode 256"}


def test_the_largest_graphs_over_nxdis_slot_cache_are_checked(llama, faults):
    with opened(spec := spec_for("slots", llama, max_len=250, speculation=NGRAM)) as device:
        assert graphs_used(device, spec, llama) == {"prefill 128", "decode 128"}
        cases = {"1x256 ": "a prefill", "4x1 4x256 ": "a decode", "4x4 4x256 ": "2 tokens"}
        assert_only_the_largest_is_caught(device, spec, faults, cases)


def test_the_largest_fused_graph_is_checked(llama, faults):
    draft = Speculation("draft_model", 3, llama.perturbed("near", 0.01).checkpoint, fused=True)
    with opened(spec := spec_for("slots", llama, max_len=250, speculation=draft)) as device:
        counted = []
        take = device.graph_counts.take
        device.graph_counts.take = lambda: counted.extend(take())
        report = startup.check(device, spec)
    assert not (report.logits_fault or report.sampler_fault or report.mask_fault)
    assert {"fused-prefill 256", "fused-decode 256"} <= set(counted)


@pytest.mark.skipif(sdk.NAME == "nxdi-0.5", reason="this release has no sliding window")
def test_a_short_prompt_is_right_in_the_largest_graph_of_a_sliding_window(models, faults):
    model = models.get("mistral", sliding_window=128, max_position_embeddings=512)
    with opened(spec := make_spec(NXDI, model, max_len=384, slots=2)) as device:
        report = startup.check(device, spec)
    assert report.differences["the largest graph for a prefill and a small one"] < 1e-3
    assert not report.logits_fault
