"""plan, and its choice of buckets."""

import argparse
import itertools
import json
import re
import shlex

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import chart, published, sdk
from tests.support.architectures import ARCHITECTURES, NEWER_ARCHITECTURES
from tests.support.classifiers import classifier
from tests.support.engines import configure, variables
from tests.support.models import LLAMA_8B, Model
from vllm_neuron.cli import padding
from vllm_neuron.cli.compile import engine_arguments, resolved
from vllm_neuron.cli.plan import Goal, Request, choosing, line, reading
from vllm_neuron.cli.plan.choosing import HAS_PIPELINES
from vllm_neuron.cli.plan.options import Option, Sizer
from vllm_neuron.cli.plan.place import Place
from vllm_neuron.compat import versions
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.settings.precision import weight_type
from vllm_neuron.settings.resolve import spec_of

NEEDS_V1 = pytest.mark.skipif(sdk.IS_V0, reason="needs replicas and a paged cache")
NEEDS_PIPELINES = pytest.mark.skipif(not HAS_PIPELINES, reason="needs vLLM 0.16")
WIDE = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128}
SHORT_OF_MEMORY = {"preemption", "device_memory"}
USUAL = "--max-model-len", 4096, "--max-num-seqs", 8
MORE = "max_model_len", "conversations", "typical_conversations", "running", "tokens_per_second"
LESS = "first_token_ms", "token_ms"
MIXTRAL = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "vocab_size": 32000}


def llama(folder, **changes):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **LLAMA_8B}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.fixture
def llama_8b(tmp_path):
    return llama(tmp_path)


@pytest.fixture
def engine(run, monkeypatch, tmp_path_factory):
    """The VllmConfig of a printed command. The engine chooses the framework, as a user's would."""
    sdk.require(NXDI)
    cache = sdk.fresh_cache(tmp_path_factory.mktemp("engine"))

    def resolve(line):
        words = shlex.split(line)
        settings = list(itertools.takewhile(lambda word: "=" in word, words))
        with monkeypatch.context() as patch:
            for name, value in variables("neuron").items():
                patch.setenv(name, value)
            patch.delenv("VLLM_NEURON_FRAMEWORK")
            for each in settings:
                patch.setenv(*each.split("=", 1))
            patch.setenv("VLLM_CACHE_ROOT", cache)
            return resolved(words[len(settings) + 2 :])

    return resolve


def assert_same(config, chosen):
    spec = spec_of(config)
    footprint = Footprint.of(spec)
    engines = {
        "framework": spec.framework,
        "tensor_parallel_size": spec.tp,
        "layers_by_stage": spec.stages,
        "max_model_len": config.model_config.max_model_len,
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "num_blocks": spec.paging and config.cache_config.num_gpu_blocks_override,
        "block_size": spec.paging and config.cache_config.block_size,
        "divides_cache": spec.divides_cache,
        "weight_type": spec.overrides.get("quantization_dtype", weight_type(spec)),
        "weight_bytes_per_core": footprint.weights,
        "cache_bytes_per_core": footprint.cache,
        "graph_bytes_per_core": footprint.graphs,
    }
    assert engines == {name: chosen[name] for name in engines}


def beats(one, other):
    gains = [(one[name] or 0) - (other[name] or 0) for name in MORE]
    gains += [(other[name] or 0) - (one[name] or 0) for name in LESS]
    return min(gains) >= 0 and any(gains)


def few(*values):
    """Few values make many ties, and many rows that another beats."""
    return st.sampled_from(values)


ROWS = st.builds(
    Option,
    few(1, 2, 8),
    problem=few(None, None, None, "It does not fit."),
    **dict.fromkeys(("is_cut", "is_tight", "has_large_graphs"), st.booleans()),
    **dict.fromkeys((*MORE, *LESS), few(40, 50, 100)),
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(ROWS, max_size=6), few(None, 45, 60, 1), few(1, 45, 200))
def test_no_row_beats_the_chosen_one_in_every_column(rows, limit, typical):
    fitting = [each for each in rows if not each.problem]
    assert {name for name, _ in choosing.MERITS.values()} == {*MORE, *LESS}
    for goal in (Goal(name, limit) for name in (None, *choosing.GOALS)):
        chosen = choosing.best(rows, goal, typical)
        assert chosen in fitting if fitting else chosen is None
        assert not any(beats(vars(each), vars(chosen)) for each in fitting)
        if typical == 1 and any(map(goal.allows, fitting)):
            assert goal.allows(chosen)


@pytest.mark.parametrize(
    ("goal", "cores"),
    [(Goal(), 8), (Goal("throughput"), 2), (Goal("latency"), 24), (Goal(None, 40), 24)],
)
def test_without_a_goal_neither_length_nor_speed_is_given_away(goal, cores):
    rows = (2, 32768, 45, 900), (4, 131072, 90, 400), (8, 100000, 42, 143), (24, 131072, 38, 53)
    options = [
        Option(tp, max_model_len=length, token_ms=wait, tokens_per_second=rate)
        for tp, length, wait, rate in rows
    ]
    assert choosing.best(options, goal, 2304).tensor_parallel_size == cores


@pytest.mark.skipif(sdk.IS_V0, reason="vLLM 0.9.2 does not rerank here")
def test_a_reranker(run, tmp_path):
    plan = run("plan", classifier(tmp_path, "xlm-roberta").path, "--instance", "inf2.xlarge")
    assert plan["status"] == 0
    assert (plan["chosen"]["max_model_len"], plan["chosen"]["max_num_seqs"]) == (128, 64)


def test_sizes_and_the_floor(run, llama_8b):
    sizes = "--max-model-len", "8K", "--max-num-seqs", 8
    plan = run("plan", llama_8b, "--instance", "inf2.48xlarge", *sizes, twice=False)
    degrees = {each["tensor_parallel_size"]: each for each in plan["degrees"]}
    assert list(degrees) == [1, 2, 4, 8, 12, 24] and degrees[1]["problem"]
    # 8,030,261,248 parameters; keys and values of 32 layers and one head of 128.
    assert degrees[8]["weight_bytes_per_core"] == pytest.approx(8_030_261_248 * 2 / 8, rel=1e-3)
    assert degrees[8]["cached_tokens"] == 8192 * 8
    held = degrees[8]["conversations"] // degrees[8]["replicas"]
    assert held == (8 if sdk.IS_V0 else 16)  # NxDI's paged cache keeps as much again of prefixes.
    assert degrees[8]["cache_bytes_per_core"] == pytest.approx(2 * 32 * 128 * 2 * 8192 * held, 0.02)
    assert degrees[8]["floor_ms"] == pytest.approx((1.87 + 1) / 410 * 1e3, abs=0.05)
    assert plan["status"] == 0 and not any(beats(each, plan["chosen"]) for each in plan["degrees"])


@pytest.mark.parametrize(
    ("changes", "flags", "warnings"),
    [
        ({}, "inf2.xlarge", {"host_memory", "device_memory"}),
        ({"num_hidden_layers": 4}, "inf2.24xlarge --cores 4 --goal throughput", {"device_memory"}),
        ({"num_hidden_layers": 62}, "inf2.8xlarge -tp 2", {"cut", *SHORT_OF_MEMORY}),
        (
            {"num_hidden_layers": 80, **published.FP8},
            "inf2.8xlarge -tp 2",
            {"8_bits", *SHORT_OF_MEMORY},
        ),
        ({}, "inf2.8xlarge -tp 2 --max-model-len 32768 --max-num-seqs 16", SHORT_OF_MEMORY),
        (
            {"num_hidden_layers": 16, "num_key_value_heads": 1, "head_dim": 1024},
            "inf2.24xlarge -tp 12 --max-model-len 131072 --max-num-seqs 64",
            SHORT_OF_MEMORY,
        ),
    ],
    ids=["default", "replicas", "cut", "8-bit", "short-cache", "divided"],
)
@NEEDS_V1
def test_the_engine_makes_the_same_of_the_line(run, engine, tmp_path, changes, flags, warnings):
    plan = run("plan", llama(tmp_path, **changes), "--instance", *flags.split(), twice=False)
    assert plan["status"] == 0 and set(plan["warnings"]) - {"compiler_limit"} == warnings
    config = engine(plan["command"])
    assert_same(config, plan["chosen"])
    assert config.parallel_config.data_parallel_size == plan["chosen"]["replicas"]


@pytest.mark.parametrize(
    "flags",
    [
        "--max_model_len 12k --kv-cache-dtype fp8 --block-size 64 --max-num-batched-tokens 1K",
        "--enable-lora --max-loras 3 --max-lora-rank=32 --no-enable-prefix-caching --dtype half",
        "--runner pooling --gpu-memory-utilization 0.5 --max-model-len 2K --enforce-eager",
        "--hf-overrides.num_hidden_layers 3 --kv-cache-memory-bytes 100M -q neuron_quant",
        """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}' --port 8001""",
        """--override-neuron-config '{"seq_len": 2048, "batch_size": 2}' --max-num-seqs 4""",
        "--model-impl transformers --max-model-len 1024 --num-gpu-blocks-override 50 -dp 3",
    ],
    ids=lambda flags: flags.split()[0],
)
@NEEDS_V1
def test_a_pasted_line_is_planned_as_the_engine_resolves_it(run, engine, tmp_path, flags):
    folder = llama(tmp_path, num_hidden_layers=2, max_position_embeddings=16384)
    pasted = f"VLLM_NEURON_SAMPLING=host vllm serve {folder} -tp 2 {flags}"
    plan = run("plan", "--instance", "inf2.24xlarge", *shlex.split(pasted), twice=False)
    assert plan["degrees"] == [plan["chosen"]] and plan["command"].startswith("VLLM_NEURON_SAM")
    config = engine(plan["command"])
    assert_same(config, plan["chosen"])
    assert config.parallel_config.data_parallel_size == (3 if "-dp" in flags else 6)
    assert_same(
        engine(pasted if "--dtype" in flags else f"{pasted} --dtype bfloat16"), plan["chosen"]
    )


@pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
def test_a_tower_counts_unless_the_flags_allow_no_media(tmp_path):
    config = published.CHECKPOINTS["google/gemma-3-27b-it"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text("{}")

    def takes_media(*flags):
        return reading.read(line.parse([str(tmp_path), *flags])).spec.takes_media

    assert takes_media() and takes_media("--limit-mm-per-prompt", '{"image": 4}')
    assert not takes_media("--limit-mm-per-prompt.image", "0")
    assert not takes_media("--language-model-only")


def test_each_flag_of_vllm_serve_is_read_as_vllm_reads_it(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_NEURON_CPU_MODE", "1")
    engine_arguments([str(tmp_path)])  # It has vLLM choose this platform.
    from vllm.entrypoints.cli.serve import ServeSubcommand

    commands = versions.argument_parser()().add_subparsers(dest="subparser")
    ours = line._Parser()
    monkeypatch.setattr(line, "_Parser", lambda: ours)
    for action in ServeSubcommand().subparser_init(commands)._actions:
        choices = action.choices or next(
            (e.choices for e in ours._actions if e.dest == action.dest), 0
        )
        value = [] if action.nargs == 0 else [str(next(iter(choices or ()), 1))]
        value = ["{}"] if action.dest in (*line._GROUPS, "override_neuron_config") else value
        for flag in set(action.option_strings) - {"-h", "--help", "--config", "--model", "-O"}:
            parsed = line.parse(["m", flag, *value])
            (name, read), *others = (parsed.flags | parsed.server_flags).items()
            is_engines = action.dest in line.FIELDS or name in line.FIELDS
            assert not others and (name == action.dest or not is_engines), flag
            if name in line.FIELDS and action.type in (int, float):
                number = action.type(*value)
                assert read == ([number] if action.nargs in ("+", "*") else number), flag
            elif name in line.FIELDS and isinstance(action, argparse.BooleanOptionalAction):
                action(None, theirs := argparse.Namespace(), [], flag)
                assert read == getattr(theirs, name), flag
            elif name in line.FIELDS:
                assert isinstance(read, list) or action.nargs not in ("+", "*"), flag


def test_flags_may_come_from_a_file_and_be_shortened(tmp_path):
    (file := tmp_path / "flags.yaml").write_text("model: a/b\nmax-num-seqs: 4\nport: 81\n")
    parsed = line.parse(["--config", str(file), "--tensor-parallel", "2", "--max-model-len", "-1"])
    assert (parsed.model, parsed.server_flags) == ("a/b", {"port": "81"})
    assert parsed.flags == {"max_num_seqs": 4, "tensor_parallel_size": 2}


@pytest.mark.parametrize(
    ("where", "visible", "replicas", "chips"),
    [("inf2.24xlarge --cores 3-11", "4-11", 4, 4), ("trn1.32xlarge --cores 5", "0-3", 2, 4)],
)
@NEEDS_V1
def test_some_of_the_cores(run, tmp_path, where, visible, replicas, chips):
    folder = llama(tmp_path, num_hidden_layers=2)
    plan = run("plan", folder, "-tp", 2, *USUAL, "--instance", *where.split())
    assert plan["command"].startswith(f"NEURON_RT_VISIBLE_CORES={visible} vllm serve")
    assert plan["command"].endswith(f"--data-parallel-size {replicas}")
    assert "It leaves 1 of the" in plan["text"] and "and schedulerName" in plan["text"]
    server = chart.pods(chart.render(**plan["values"], schedulerName="ours"))["server"]
    assert chart.container(server)["resources"]["limits"] == {"aws.amazon.com/neuron": chips}


def test_a_group_on_trainium_begins_at_a_multiple_of_its_size():
    assert Place.of("trn1.32xlarge", "2-17").groups(8) == [range(8, 16)]
    assert Place.of("inf2.48xlarge", "2-17").groups(8) == [range(2, 10), range(10, 18)]
    assert Place.of("trn1.32xlarge", "2-9").degrees == [1, 2]


@NEEDS_V1
def test_the_chart_takes_the_values_and_serves_the_plan(run, engine, llama_8b):
    flags = "-tp", 8, *USUAL, "--api-key", "k", "--port", 81, "--enable-auto-tool-choice"
    flags += "--tool-call-parser", "hermes", "--hf-overrides", '{"num_hidden_layers": 40}'
    load = "--instance", "inf2.24xlarge", "--requests-per-second", 5
    plan = run("plan", "VLLM_NEURON_SAMPLING=host", llama_8b, *flags, *load)
    values = yaml.safe_load(plan["text"].split("for which the chart has its own.")[1])
    assert values == plan["values"] and "leave out api_key, port" in plan["text"]
    objects = chart.render(**values)
    assert chart.the(objects, "Deployment")["spec"]["replicas"] == plan["instances_needed"] > 1
    pods, weights = chart.pods(objects), 8 * plan["chosen"]["weight_bytes_per_core"] / 2**30
    words = chart.arguments_of(pods["server"])
    words = [each for each in words[words.index(str(llama_8b)) :] if "shutdown" not in each]
    assert_same(engine(f"VLLM_NEURON_SAMPLING=host vllm serve {shlex.join(words)}"), plan["chosen"])
    assert chart.variables_of(pods["server"])["VLLM_NEURON_SAMPLING"] == "host"
    server, job = (chart.container(pods[each])["resources"] for each in ("server", "compile"))
    claim = chart.the(objects, "PersistentVolumeClaim")["spec"]["resources"]["requests"]
    for size in server["requests"]["memory"], job["requests"]["memory"], claim["storage"]:
        assert weights < int(size.removesuffix("Gi")) < 5 * weights
    assert server["limits"] == {"aws.amazon.com/neuron": 6}


@NEEDS_V1
def test_speeds_are_for_the_conversations_that_fit(run, llama_8b):
    def chosen(*request):
        sizes = "-tp", 2, "--max-model-len", "32K", "--max-num-seqs", 32
        plan = run("plan", llama_8b, "--instance", "inf2.8xlarge", *sizes, *request, twice=False)
        return plan["chosen"]

    short, long = chosen("--input-tokens", 744), chosen("--input-tokens", "30k")
    tokens = long["num_blocks"] * long["block_size"]
    assert long["running"] == long["typical_conversations"] == tokens // 30256 < 4
    assert short["running"] == 32 and short["typical_conversations"] == (tokens - 32) // 1024
    # 7 billion weights multiply each token, on two cores of at most 95 TFLOP/s.
    assert 1 < long["first_token_ms"] / (2 * 7e9 * 30_000 / 190e9) < 10
    seconds = (long["first_token_ms"] + 255 * long["token_ms"] / long["running"]) / 1e3
    assert long["tokens_per_second"] == pytest.approx(256 / seconds, abs=0.6)
    warm = chosen("--input-tokens", "30k", "--cached-tokens", "29k")
    assert warm["first_token_ms"] < long["first_token_ms"] / 8
    assert warm["token_ms"] == long["token_ms"]


def test_a_line_with_buckets_is_sized_for_its_slot_cache(run, engine, llama_8b):
    (llama_8b / "sample").write_text("prompt_tokens\n100\n700\n")
    flags = "--instance", "inf2.8xlarge", *USUAL, "--lengths", llama_8b / "sample"
    plan = run("plan", llama_8b, *flags, twice=False)
    config = engine(plan["command"])
    assert_same(config, plan["chosen"])
    assert plan["chosen"]["num_blocks"] is None
    assert spec_of(config).prefill_buckets == plan["buckets"]["chosen"]
    (llama_8b / "sample").write_text("\n".join(map(str, ["prompt_tokens", *range(1, 4096, 64)])))
    assert "lower --buckets" in run("plan", llama_8b, *flags, "--buckets", 60, twice=False)["error"]


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "linear"},
        {"rope_type": "yarn"},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_the_longest_length_is_that_of_vllm(run, engine, tmp_path, scaling):
    scaling = scaling | {"factor": 4.0, "original_max_position_embeddings": 1024}
    folder = llama(
        tmp_path, num_hidden_layers=2, max_position_embeddings=2048, rope_scaling=scaling
    )
    flags = "--instance", "inf2.xlarge", "--max-model-len"
    error = run("plan", folder, *flags, 500_000, twice=False)["error"]
    longest = int(re.search(r"takes (\d+) tokens at most", error)[1])
    line = run("plan", folder, *flags, longest, twice=False)["command"]
    assert spec_of(engine(line)).max_len == longest
    with pytest.raises(ValueError, match="greater than the derived"):
        engine(line.replace(f"-len {longest}", f"-len {longest + 1}"))


@NEEDS_PIPELINES
def test_a_model_that_needs_several_hosts_gets_a_line_for_each(run, engine, tmp_path):
    folder = llama(tmp_path, **WIDE, num_hidden_layers=10)
    plan = run("plan", folder, "--instance", "inf2.8xlarge", *USUAL)
    assert "more cores" not in plan["text"]
    # A program that runs `command` on one instance must not be given one host's share.
    assert plan["status"] == 1 and "command" not in plan and "inf2.24xlarge" in plan["would_fit"]
    pipeline = plan["pipeline"]
    chosen, lines = pipeline["chosen"], pipeline["commands"]
    assert (chosen["hosts"], chosen["layers_by_stage"], len(lines)) == (3, [3, 4, 3], 3)
    assert not pipeline["warnings"]
    for rank, each in enumerate(lines):
        assert each in plan["text"] and each.startswith(f"VLLM_HOST_IP=$HOST_{rank} ")
        assert ("--headless" in each) == (rank > 0)
        config = engine(re.sub(r"\$HOST_\d", "127.0.0.1", each))
        assert_same(config, chosen)
        assert (config.parallel_config.nnodes, config.parallel_config.node_rank) == (3, rank)
    assert spec_of(engine(pipeline["compile_command"])) == spec_of(config)
    with pytest.raises(ValueError, match="The model needs"):
        engine(pipeline["compile_command"].replace("-parallel-size 3", "-parallel-size 2"))
    group = chart.the(chart.render(**pipeline["values"]), "LeaderWorkerSet")
    assert group["spec"]["leaderWorkerTemplate"]["size"] == 3
    pasted = run("plan", "--instance", "inf2.8xlarge", *shlex.split(lines[1]), twice=False)
    assert (pasted["status"], pasted["chosen"], pasted["commands"]) == (0, chosen, lines)


@NEEDS_PIPELINES
def test_hosts_with_little_memory_get_fewer_layers(run, tmp_path):
    folder = llama(tmp_path, **WIDE, num_hidden_layers=10)
    plan = run("plan", folder, "--instance", "inf2.xlarge", *USUAL, twice=False)
    chosen = plan["pipeline"]["chosen"]
    assert chosen["hosts"] > 3 and chosen["host_weight_bytes"] < 0.8 * 16 * 2**30


@NEEDS_PIPELINES
def test_stages_share_a_host_if_more_cores_would_only_repeat_the_cache(run, engine, tmp_path):
    """Each core of a stage holds the one key/value head, for that stage's layers only.

    That is so with a slot cache. The cores would divide a paged one.
    """
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 1024}
    folder = llama(tmp_path, num_hidden_layers=12, max_position_embeddings=2**19, **heads)
    flags = "--max-model-len", "384K", "--max-num-seqs", 1, "--no-enable-prefix-caching"
    flags += "--no-enable-chunked-prefill", "--input-tokens", 9
    plan = run("plan", folder, "--instance", "inf2.24xlarge", *flags)
    chosen = plan["chosen"]
    assert plan["status"] == 0 and all(each["lacks_memory"] for each in plan["degrees"][:3])
    assert (chosen["hosts"], chosen["pipeline_parallel_size"], chosen["replicas"]) == (1, 3, 1)
    assert "--nnodes" not in plan["command"] and plan["command"] in plan["text"]
    assert_same(engine(plan["command"]), chosen)


@pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
@pytest.mark.parametrize(
    ("name", "conversations", "values"),
    [  # The last counts what one conversation cannot do without, in units of 4 bytes.
        ("google/gemma-3-27b-it", 60, (10 * 32768 + 52 * 1024) * 16 * 128),
        ("Qwen/Qwen3.5-27B", 60, 16 * 32768 * 4 * 256 + 48 * 48 * 128 * 128),  # And its states.
        ("Qwen/Qwen3-30B-A3B", 60, 48 * 32768 * 4 * 128),
        ("Qwen/Qwen3-32B-FP8", 28, 64 * 32768 * 8 * 128),
    ],
)
def test_one_instance_holds_many_long_conversations(
    tmp_path, monkeypatch, name, conversations, values
):
    monkeypatch.delenv("VLLM_NEURON_FRAMEWORK", raising=False)
    (tmp_path / "config.json").write_text(json.dumps(published.CHECKPOINTS[name]))
    wanted = reading.read(line.Line(str(tmp_path), {"max_model_len": 32768, "max_num_seqs": 64}))
    option = Sizer(wanted, Request(2048, 0, 256)).sizes(24)
    assert option.conversations >= conversations and option.weight_type == "bfloat16"
    assert option.divides_cache and not option.has_few_buckets
    least = 0.8 if "Qwen3.5" in name else 0.9  # Its cache has snapshots too.
    assert least <= option.conversations * values * 4 / (24 * option.cache_bytes_per_core) <= 1


def test_a_cut_length_is_named_with_the_instances_that_need_no_cut(run, tmp_path):
    plan = run("plan", llama(tmp_path, num_hidden_layers=62), "--instance", "inf2.8xlarge")
    assert plan["chosen"]["max_model_len"] < 4096 and "cut from 4096" in plan["text"]
    assert "inf2.24xlarge" in plan["would_fit_whole"] and "pipeline" not in plan
    assert "inf2.8xlarge" not in plan["would_fit_whole"]


def test_when_nothing_fits_it_says_what_would(run, llama_8b):
    sizes = "--max-model-len", 131072, "--max-num-seqs", 1
    plan = run("plan", llama_8b, "--instance", "inf2.8xlarge", *sizes)
    assert plan["status"] == 1 and "Use --max-model-len" in plan["text"]
    assert "inf2.24xlarge" in plan["would_fit"] and "inf2.xlarge" not in plan["would_fit"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("-tp 1", "The model needs"), ("-tp 4", "form no group of 4"), ("-tp 8 -dp 5", "not for 5")],
)
@NEEDS_V1
def test_a_layout_that_cannot_be_is_told_the_degrees_that_can(run, llama_8b, flags, cause):
    plan = run("plan", llama_8b, "--instance", "trn1.32xlarge", *USUAL, *flags.split())
    assert plan["status"] == 1 and plan["would_fit_degrees"] == [2, 8, 32]
    assert cause in plan["text"] and "--tensor-parallel-size 2 or 8 or 32." in plan["text"]


@NEEDS_V1
def test_goals(run, tmp_path):
    folder = llama(tmp_path, num_hidden_layers=8)

    def plan(*flags):
        where = "--instance", "inf2.24xlarge", "--cores", 5, "--max-model-len", 4096
        return run("plan", folder, *where, *flags, twice=False)

    quick, busy = plan("--goal", "latency"), plan("--goal", "throughput")
    assert quick["chosen"]["token_ms"] == min(each["token_ms"] for each in quick["degrees"])
    assert busy["chosen"] == max(busy["degrees"], key=lambda each: each["tokens_per_second"])
    assert busy["chosen"]["replicas"] > quick["chosen"]["replicas"]
    assert "1 of the 5 cores idle" in quick["warnings"]["idle_cores"]
    assert "not measurements" in quick["estimate_basis"]
    # Only a smaller batch than the engine's own can meet this limit.
    limit = quick["chosen"]["token_ms"] - 0.2
    load = "--requests-per-second", 100, "--output-tokens", 500
    limited = plan("--goal", "throughput", "--max-token-ms", limit, *load)
    chosen, rate = limited["chosen"], limited["chosen"]["tokens_per_second"]
    assert chosen["token_ms"] <= limit and chosen["max_num_seqs"] < quick["chosen"]["max_num_seqs"]
    assert f"--max-num-seqs {chosen['max_num_seqs']} " in limited["command"]
    assert (limited["instances_needed"] - 1) * rate < 50_000 <= limited["instances_needed"] * rate
    missed = plan("--goal", "throughput", "--max-token-ms", 1)
    assert missed["status"] == 1 and missed["chosen"] == quick["chosen"]


def test_the_estimate_is_near_a_step_time_that_aws_published(run, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(published.CHECKPOINTS["meta-llama/Llama-3.1-70B-Instruct"])
    )
    flags = "--instance", "trn1.32xlarge", "-tp", 32, "--max-model-len", 1152, "--max-num-seqs", 1
    chosen = run("plan", tmp_path, *flags, twice=False)["chosen"]
    assert 24.48 / 1.5 < chosen["token_ms"] < 24.48 * 1.5
    assert 41 / 1.5 < chosen["tokens_per_second"] < 41 * 1.5


def test_a_step_of_few_tokens_reads_few_experts(run, tmp_path):
    def token_ms(picked):
        folder = llama(tmp_path, num_hidden_layers=4, num_experts_per_tok=picked, **MIXTRAL)
        flags = "--instance", "inf2.8xlarge", "-tp", 2, "--max-model-len", 512, "--max-num-seqs", 1
        return run("plan", folder, *flags, twice=False)["chosen"]["token_ms"]

    assert token_ms(1) < 0.6 * token_ms(8)  # A gathered expert is read more slowly.


def test_long_prompts_make_memory_tight_before_the_cache_does(run, tmp_path):
    flags = "--instance", "inf2.8xlarge", "--max-model-len", 131072, "--max-num-seqs", 1
    plan = run("plan", llama(tmp_path, num_hidden_layers=4), *flags, "-tp", 1, twice=False)
    one_core = plan["degrees"][0]
    assert one_core["is_tight"] and one_core["spare_bytes_per_core"] > 4 << 30


def test_a_decoder_with_pooling_modules_is_planned_as_an_embedding_model(run, tmp_path):
    folder = llama(tmp_path, num_hidden_layers=2)
    (folder / "modules.json").write_text("[]")
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 384, "do_lower_case": false}'
    )
    plan = run("plan", folder, "--instance", "inf2.xlarge")
    assert "served to embed" in plan["text"] and "static graphs" in plan["text"]
    assert (plan["chosen"]["max_model_len"], plan["chosen"]["token_ms"]) == (384, None)
    assert run("plan", folder, "--instance", "inf2.xlarge", "--max-token-ms", 9)["status"] == 2


@pytest.mark.skipif(not sdk.IN_CHILD, reason="needs transformers 5")
def test_each_published_checkpoint_is_of_a_tested_type_and_has_its_size():
    for config in published.CHECKPOINTS.values():
        model_type = config.get("text_config", config)["model_type"]
        assert model_type in ARCHITECTURES | NEWER_ARCHITECTURES
    # All cores together hold little more than the published number of parameters.
    for name, billions in ("openai/gpt-oss-120b", 116.8), ("deepseek-ai/DeepSeek-V2-Lite", 15.7):
        _, option = published.smallest(name)
        held = option["weight_bytes_per_core"] * option["tensor_parallel_size"]
        assert 1 <= held / (2e9 * billions) < 1.03


def test_a_quantized_checkpoint_is_held_in_8_bits_only_if_nothing_else_fits(run, llama_8b, log):
    def planned(*where, twice=False):
        return run("plan", llama_8b, *USUAL, "--instance", *where, twice=twice)

    llama(llama_8b, num_hidden_layers=80)
    assert planned("inf2.24xlarge", "--cores", 2)["status"] == 1
    llama(llama_8b, num_hidden_layers=80, **published.FP8)
    assert planned("inf2.24xlarge", "--cores", 4)["chosen"]["weight_type"] == "bfloat16"
    plan = planned("inf2.8xlarge", twice=True)
    assert "--quantization neuron_quant" in plan["command"] and "held as int8" in plan["text"]
    model = Model(llama_8b, torch.nn.Identity())
    sizes = {"tensor_parallel_size": 2, "skip_tokenizer_init": True}
    assert spec_of(configure(model, "static", **sizes)).quantization == "s8"
    assert "They are held as int8, in 9." in log.text


@pytest.mark.parametrize(
    ("config", "part"),
    [({"model_type": "jamba"}, "JambaMambaMixer"), ({"model_type": "vit"}, "text model")],
)
def test_a_model_that_no_instance_could_run_is_refused_in_one_sentence(run, tmp_path, config, part):
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = run("plan", tmp_path, "--instance", "trn1.32xlarge")
    assert part in plan["error"] and ". " not in plan["error"]
    if config["model_type"] == "jamba":  # Scripts read these keys. A ViT is not even sized.
        assert plan["status"] == 1 and plan["would_fit"] == []
        assert all(each["problem"] for each in plan["degrees"])


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--instance p5", "inf2.xlarge"),
        ("--lengths nowhere", "nowhere"),
        ("--multiple-of 64", "need --lengths"),
        ("--goal fast", "latency or throughput"),
        ("--cores 3", "within 0-1"),
        ("--cores 1-0", "within 0-1"),
        ("--input-tokens many", "such as 30k"),
        ("--input-tokens 4k --max-model-len 4k", "Lower --input-tokens"),
        ("--cached-tokens 3k", "below the 2048"),
        ("--max-model-length 4k", "Did you mean --max-model-len?"),
        ("--max-model-len long", "--max-model-len"),
        ("--max-num-seqs 0", "above 0"),
        ("--gpu-memory-utilization 90", "at most 1"),
        ("--dtype int8", "bfloat16"),
        ("--hf-overrides 3", "--hf-overrides"),
        ("--speculative-config.method ngram", "num_speculative_tokens"),
        ("--cpu-offload-gb 4", "not supported on Neuron"),
        ("--enable-lora --lora-modules sql", "NAME=PATH"),
        ("--lengths a --enable-prefix-caching", "needs a slot cache"),
        ("stray", "follows no flag"),
    ],
)
def test_bad_input(run, llama_8b, flags, remedy):
    plan = run("plan", llama_8b, "--instance", "inf2.xlarge", *flags.split(), twice=False)
    assert plan["status"] == 2 and remedy in plan["error"]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.dictionaries(st.integers(1, 24), st.integers(1, 50), min_size=1),
    st.integers(1, 4),
    st.sampled_from([1, 4]),
)
def test_the_buckets_are_the_optimum(counts, how_many, multiple):
    chosen = padding.optimal(counts, 24, how_many, multiple)
    every = itertools.combinations(range(multiple, 24, multiple), how_many - 1)
    assert padding.padding(counts, chosen) == min(
        padding.padding(counts, [*each, 24]) for each in every
    )
    assert len(chosen) <= how_many and chosen[-1] == 24


def test_log_normal_lengths_pad_a_quarter_less(run, llama_8b):
    sample = np.random.default_rng(0).lognormal(6.5, 0.8, 20_000).astype(int) + 1
    (llama_8b / "sample").write_text("prompt_tokens\n" + "\n".join(map(str, sample)))
    flags = "--instance", "inf2.24xlarge", "-tp", 4, *USUAL, "--lengths", llama_8b / "sample"
    plan = run("plan", llama_8b, *flags)
    buckets = plan["buckets"]
    assert buckets["chosen_padding"] <= 0.75 * buckets["default_padding"]
    assert (
        len(buckets["chosen"]) == len(buckets["default"])
        and buckets["too_long"] == (sample > 4096).sum()
    )
    assert plan["command"].startswith("NEURON_CONTEXT_LENGTH_BUCKETS=") and "##-" in plan["text"]


def test_it_says_which_column_it_read_and_what_it_skipped(run, llama_8b):
    (llama_8b / "sample").write_text("May\nid,Input Tokens\n1,100\n2,\n3,NA\n4,300\nTotal,400\n")
    flags = "--instance", "inf2.24xlarge", "-tp", 4, *USUAL, "--lengths", llama_8b / "sample"
    plan = run("plan", llama_8b, *flags)
    assert plan["lengths"] == {
        "column": "Input Tokens",
        "rows_read": 2,
        "rows_skipped": 4,
        "skipped": [
            {"reason": "above the table", "rows": 1, "first_line": 1},
            {"reason": "no length", "rows": 2, "first_line": 4},
            {"reason": "a total or an average", "rows": 1, "first_line": 7},
        ],
    }
    assert "Rows read from the column Input Tokens: 2. Skipped: 4." in plan["text"]
    assert "2 no length (first on line 4)" in plan["text"]


def test_the_compile_line_has_the_adapters_that_decide_the_tables(run, llama_8b):
    flags = "--max-model-len 256 --enable-lora --lora-modules a=/absent".split()
    text = run("plan", llama_8b, "--instance", "inf2.xlarge", *flags)["text"]
    assert re.search(r"vllm-neuron compile .*--lora-modules a=/absent", text)
