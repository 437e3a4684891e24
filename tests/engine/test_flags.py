"""Every engine flag of this vLLM works, has no effect here, or is refused early with a remedy."""

import argparse
import copy
import dataclasses
import json
import re
from collections import Counter

import pytest
from vllm import AsyncEngineArgs

from tests.support import sdk
from tests.support.engine_flags import BY_US, BY_VLLM, VALUES
from tests.support.engines import Request, configure, engine, params
from tests.support.models import prompt
from tests.support.pictures import with_processor
from tests.support.server import serve
from vllm_neuron.compat import releases, versions
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.settings import flags, ignored_flags
from vllm_neuron.settings.flag_names import flag_of
from vllm_neuron.settings.resolve import spec_of

FIELDS = {field.name: field for field in dataclasses.fields(AsyncEngineArgs)}
REMEDIES = flags.REFUSED | {name: remedy for name, (_, remedy) in flags.LIMITED.items()}
IDLE = sorted(FIELDS.keys() & ignored_flags.REASONS)
MEDIA_REMEDIES = flags.REFUSED_WITH_MEDIA | flags.REFUSED_WITH_VIDEO
FOR_IMAGES = sorted(FIELDS.keys() & MEDIA_REMEDIES)
NOTICE = "have no effect on Neuron"
# These flags are refused only with such a value, or beside such other flags.
REFUSED_AS = {
    "kv_offloading_backend": ("lmcache", "--kv-offloading-size", "1"),
    "attention_config": ['{"use_non_causal": true}'],
    "calculate_kv_scales": ["--kv-cache-dtype", "fp8"],
    "kv_cache_dtype_skip_layers": ["0", "--kv-cache-dtype", "fp8"],
}


def needs(name):
    return pytest.mark.skipif(name not in FIELDS, reason=f"this release has no {flag_of(name)}")


class CommandLine:
    """vLLM's own parser, which also checks that the values in this file are ones that it takes."""

    def __init__(self, model):
        self.model = model
        self.parser = AsyncEngineArgs.add_cli_args(versions.argument_parser()())
        self.actions = {action.dest: action for action in self.parser._actions}

    def parse(self, *words):
        namespace = self.parser.parse_args(["--model", self.model.path, *words])
        # vLLM edits some values in place, and those may be the parser's own defaults.
        return AsyncEngineArgs.from_cli_args(copy.deepcopy(namespace))

    def setting(self, name):
        """Returns the words that give an argument some value other than its default."""
        action = self.actions[name]
        if isinstance(action, argparse.BooleanOptionalAction):
            return [flag_of(f"no_{name}" if FIELDS[name].default is True else name)]
        if action.nargs == 0:
            return [flag_of(name)]
        choices = action.choices or re.findall(r"(?<=[{,])[\w-]+", str(action.metavar))
        others = [each for each in choices if each not in (action.default, None, "None", "auto")]
        number = 3 if action.default == 2 else 2
        return [flag_of(name), VALUES.get(name) or str(others[-1] if others else number)]

    def with_only(self, name, *words):
        if name in self.actions:
            return self.parse(*([flag_of(name), *words] if words else self.setting(name)))
        return AsyncEngineArgs(model=self.model.path, **{name: 2})  # Only Python can set it.


@pytest.fixture(scope="module")
def line(llama):
    return CommandLine(llama)


@pytest.fixture(scope="module")
def plain(line):
    return spec_of(line.parse().create_engine_config())


def test_every_flag_is_accounted_for():
    if sdk.VLLM not in releases.TESTED and versions.RELEASE < (0, 35):
        pytest.skip("only the tested releases, and newer ones, are classified")
    judged = {*REMEDIES, *MEDIA_REMEDIES, *ignored_flags.REASONS}
    unknown = sorted(set(FIELDS) - judged - {*BY_US, *BY_VLLM})
    assert not unknown, "Read where vLLM uses each. See tests/support/engine_flags.py."
    counts = Counter([*judged, *BY_US, *BY_VLLM])
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("name", sorted(FIELDS.keys() & REMEDIES.keys() - {"code_revision"}))
def test_a_refused_flag_gets_its_remedy_before_any_engine_starts(line, name):
    if name == "attention_config" and not hasattr(line.parse().attention_config, "use_non_causal"):
        pytest.skip("this release has no use_non_causal")
    with pytest.raises(UnsupportedError) as refusal:
        line.with_only(name, *REFUSED_AS.get(name, ())).create_engine_config()
    (cause,) = {each for each in refusal.value.causes if re.match(rf"{flag_of(name)}\s", each)}
    assert cause.endswith(f"is not supported on Neuron. {REMEDIES[name]}")


def test_code_revision_is_refused_only_where_it_would_choose_other_code(llama):
    asked = {"trust_remote_code": True, "code_revision": "v2"}
    assert configure(llama, **asked)  # A folder has no revisions.
    from_the_hub = asked | {"model": "an/id"}
    assert "make the two equal" in flags.unsupported(from_the_hub)["code_revision"]
    assert not flags.unsupported(from_the_hub | {"revision": "v2"})
    assert not flags.unsupported(from_the_hub | {"trust_remote_code": False})


@pytest.mark.parametrize("name", FOR_IMAGES)
def test_a_flag_for_images_asks_nothing_of_a_text_model(line, plain, name):
    assert spec_of(line.with_only(name).create_engine_config()) == plain


@pytest.mark.slow
@pytest.mark.parametrize("name", FOR_IMAGES)
def test_a_flag_for_images_is_refused_if_the_model_takes_them(models, name):
    with pytest.raises(ValueError, match=re.escape(MEDIA_REMEDIES[name])):
        configure(with_processor(models, "qwen2_5_vl")[0], **{name: "rate" not in name or 0.5})


@pytest.mark.parametrize("name", IDLE)
def test_a_flag_without_effect_changes_nothing_and_is_named(line, plain, log, name):
    arguments = line.with_only(name)
    assert spec_of(arguments.create_engine_config()) == plain
    is_set = getattr(arguments, name) != getattr(line.parse(), name)
    assert is_set or name == "use_v2_block_manager"  # That flag can only repeat its default.
    assert not is_set or re.search(rf"{NOTICE}.*{flag_of(name)}[,.]", log.text)


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, each) for name, values in ignored_flags.IDLE_VALUES.items() for each in values],
)
def test_a_value_without_effect_changes_nothing_and_is_named(llama, plain, log, name, value):
    assert spec_of(configure(llama, **{name: value})) == plain
    assert re.search(rf"{NOTICE}.*{flag_of(name)} {value}\.", log.text)


def test_weights_are_not_streamed_from_an_object_store():
    with pytest.raises(UnsupportedError, match="Copy them to a folder"):
        flags.refuse_object_store("s3://bucket/model")


def test_a_flag_is_refused_only_where_it_would_change_the_arithmetic(llama):
    assert configure(llama, enable_lora=True, dtype="float16", lora_dtype="float16")
    with pytest.raises(ValueError, match=r"--lora-dtype float16 .* which is bfloat16"):
        configure(llama, enable_lora=True, dtype="bfloat16", lora_dtype="float16")
    assert not flags.unsupported({"calculate_kv_scales": True})


def test_no_flag_is_named_that_the_user_did_not_set(llama, line, log):
    arguments = line.parse()
    if sdk.IS_V0:  # This default follows VLLM_USE_V1, which a process's first engine sets.
        arguments.compilation_config = type(arguments.compilation_config)()
    arguments.create_engine_config()
    configure(llama)
    with engine(llama):
        assert NOTICE not in log.text


def test_an_engine_answers_rightly_with_all_flags_without_effect(llama, line):
    words = [word for name in IDLE if name in line.actions for word in line.setting(name)]
    arguments = line.parse(*words)
    with engine(llama, **{name: getattr(arguments, name) for name in IDLE}) as running:
        running.assert_greedy(*running.run(Request(prompt(40)), Request(prompt(3), arrives=2)))


@pytest.mark.slow
def test_a_server_answers_rightly_with_all_flags_without_effect(llama, line, tmp_path):
    """vLLM's server reads some flags itself, before we can take them out."""
    words = [word for name in IDLE if name in line.actions for word in line.setting(name)]
    with serve(llama.path, "cpu", tmp_path, "--served-model-name", "m", *words) as server:
        assert server.complete(prompt(9), 4) == llama.greedy(prompt(9), 4)
        assert NOTICE in server.log


def test_an_engine_answers_rightly_with_vllms_scheduling_and_metrics_flags(llama):
    chosen = {
        "cache_aware_admission_threshold": 0.0,
        "cache_aware_admission_window": 4,
        "enable_logging_iteration_details": True,
        "enable_mfu_metrics": True,
        "kv_cache_metrics": True,
        "kv_cache_metrics_sample": 1.0,
        "long_prefill_token_threshold": 24,
        "long_prefill_token_threshold_adaptive": True,
        "prefill_schedule_interval": 2,
        "scheduler_reserve_full_isl": False,
        "stream_interval": 2,
        "watermark": 0.1,
    }
    if sdk.IS_V0:
        chosen |= {"max_num_partial_prefills": 2, "max_long_partial_prefills": 2}
    chosen = {name: value for name, value in chosen.items() if name in FIELDS}
    with engine(llama, enable_chunked_prefill=True, **chosen) as running:
        requests = [Request(prompt(n), arrives=n % 3) for n in (1, 40, 70, 71, 9, 130)]
        running.assert_greedy(*running.run(*requests))


@needs("max_num_active_seqs")
def test_vllm_admits_no_more_requests_than_there_are_slots(llama):
    with engine(llama, max_num_seqs=None, max_num_active_seqs=64) as running:
        running.assert_greedy(*running.run(*(Request(prompt(n), params(3)) for n in range(1, 12))))


@needs("max_num_scheduled_tokens")
def test_max_num_scheduled_tokens_limits_a_step(llama, plain):
    with engine(llama, max_num_scheduled_tokens=32) as running:
        running.assert_greedy(*running.run(Request(prompt(70)), Request(prompt(40))))
        assert max(sum(len(row.tokens) for row in call) for call in running.calls) == 32
    assert spec_of(configure(llama, max_num_scheduled_tokens=32)) == plain
    # Without chunks, a longer prompt would never be scheduled.
    whole = configure(llama, max_num_scheduled_tokens=32, enable_prefix_caching=False)
    assert whole.scheduler_config.max_num_scheduled_tokens > spec_of(whole).max_len


@needs("spec_method")
def test_the_short_speculation_flags(llama, line):
    for short, config in [
        (["--spec-model", llama.path], {"model": llama.path}),
        (["--spec-method", "ngram"], {"method": "ngram"}),
    ]:
        long = ["--speculative-config", json.dumps(config | {"num_speculative_tokens": 3})]
        ours = spec_of(line.parse(*short, "--spec-tokens", "3").create_engine_config())
        assert ours.lookahead == 3
        assert ours == spec_of(line.parse(*long).create_engine_config())


@pytest.mark.skipif(sdk.IS_V0, reason="vLLM 0.9.2 never exceeds a window that is disabled")
def test_a_sliding_window_is_disabled_only_within_its_length(models):
    model = models.get("mistral", sliding_window=32)
    assert spec_of(configure(model, disable_sliding_window=True)).max_len == 32
    stretched = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    with pytest.raises(ValueError, match=r"window of 32 tokens\. Remove the flag"):
        configure(model, disable_sliding_window=True, hf_overrides=stretched)
