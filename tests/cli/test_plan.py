"""plan, and its choice of buckets."""

import itertools
import json
import re
import shlex

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import published, sdk
from tests.support.architectures import ARCHITECTURES, NEWER_ARCHITECTURES
from tests.support.classifiers import classifier
from tests.support.engines import configure, variables
from tests.support.models import LLAMA_8B, Model
from vllm_neuron.cli import padding
from vllm_neuron.cli.compile import resolved
from vllm_neuron.cli.plan import choosing, reading
from vllm_neuron.cli.plan import plan as make_plan
from vllm_neuron.cli.plan.choosing import HAS_PIPELINES
from vllm_neuron.cli.plan.options import Option, Sizer
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.registry import NXDI
from vllm_neuron.machine.instances import INSTANCES
from vllm_neuron.settings.precision import weight_type
from vllm_neuron.settings.resolve import spec_of

NEEDS_V1 = pytest.mark.skipif(sdk.IS_V0, reason="needs replicas and a paged cache")
NEEDS_PIPELINES = pytest.mark.skipif(not HAS_PIPELINES, reason="needs vLLM 0.16")
WIDE = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128}
SHORT_OF_MEMORY = {"preemption", "device_memory"}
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
            for name, value in [*variables("neuron").items(), *(x.split("=") for x in settings)]:
                patch.setenv(name, value)
            patch.delenv("VLLM_NEURON_FRAMEWORK")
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


def test_a_reranker(run, tmp_path):
    plan = run("plan", classifier(tmp_path, "xlm-roberta").path, "--instance", "inf2.xlarge")
    assert plan["status"] == 0
    assert (plan["chosen"]["max_model_len"], plan["chosen"]["max_num_seqs"]) == (128, 64)


def test_sizes_and_the_floor(run, llama_8b):
    plan = run("plan", llama_8b, "--instance", "inf2.48xlarge", "--max-model-len", 8192)
    degrees = {each["tensor_parallel_size"]: each for each in plan["degrees"]}
    assert list(degrees) == [1, 2, 4, 8, 12, 24] and degrees[1]["problem"]
    # 8,030,261,248 parameters; keys and values of 32 layers and one head of 128.
    assert degrees[8]["weight_bytes_per_core"] == pytest.approx(8_030_261_248 * 2 / 8, rel=1e-3)
    assert degrees[8]["cached_tokens"] == 8192 * 8
    held = degrees[8]["conversations"] // degrees[8]["replicas"]
    assert held == (8 if sdk.IS_V0 else 16)  # NxDI's paged cache keeps as much again of prefixes.
    assert degrees[8]["cache_bytes_per_core"] == pytest.approx(2 * 32 * 128 * 2 * 8192 * held, 0.02)
    assert degrees[8]["floor_ms"] == pytest.approx((1.87 + 1) / 410 * 1e3, abs=0.05)
    assert plan["status"] == 0 and plan["command"] in plan["text"]


@pytest.mark.parametrize(
    ("changes", "flags", "warnings"),
    [
        ({}, "inf2.xlarge", {"host_memory"}),
        ({}, "inf2.24xlarge --goal throughput", set()),
        ({"num_hidden_layers": 62}, "inf2.8xlarge", {"cut", *SHORT_OF_MEMORY}),
        ({"num_hidden_layers": 80, **published.FP8}, "inf2.8xlarge", {"8_bits", *SHORT_OF_MEMORY}),
        ({}, "inf2.8xlarge --max-model-len 32768 --max-num-seqs 16", SHORT_OF_MEMORY),
        (
            {"num_hidden_layers": 16, "num_key_value_heads": 1, "head_dim": 1024},
            "inf2.24xlarge --max-model-len 131072 --max-num-seqs 64",
            SHORT_OF_MEMORY,
        ),
    ],
    ids=["default", "replicas", "cut", "8-bit", "short-cache", "divided"],
)
@NEEDS_V1
def test_the_engine_makes_the_same_of_the_line(run, engine, tmp_path, changes, flags, warnings):
    plan = run("plan", llama(tmp_path, **changes), "--instance", *flags.split(), twice=False)
    assert plan["status"] == 0 and set(plan["warnings"]) == warnings
    config = engine(plan["command"])
    assert_same(config, plan["chosen"])
    assert config.parallel_config.data_parallel_size == plan["chosen"]["replicas"]


def test_a_line_with_buckets_is_sized_for_its_slot_cache(run, engine, llama_8b):
    (llama_8b / "sample").write_text("prompt_tokens\n100\n700\n")
    flags = "--instance", "inf2.8xlarge", "--lengths", llama_8b / "sample"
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
    plan = run("plan", llama(tmp_path, **WIDE, num_hidden_layers=10), "--instance", "inf2.8xlarge")
    # A program that runs `command` on one instance must not be given one host's share.
    assert plan["status"] == 1 and "command" not in plan and "inf2.24xlarge" in plan["would_fit"]
    pipeline = plan["pipeline"]
    chosen, lines = pipeline["chosen"], pipeline["commands"]
    assert (chosen["hosts"], chosen["layers_by_stage"], len(lines)) == (3, [3, 4, 3], 3)
    assert not pipeline["warnings"]
    for rank, line in enumerate(lines):
        assert line in plan["text"] and line.startswith(f"VLLM_HOST_IP=$HOST_{rank} ")
        assert ("--headless" in line) == (rank > 0)
        config = engine(re.sub(r"\$HOST_\d", "127.0.0.1", line))
        assert_same(config, chosen)
        assert (config.parallel_config.nnodes, config.parallel_config.node_rank) == (3, rank)
    assert spec_of(engine(pipeline["compile_command"])) == spec_of(config)
    with pytest.raises(ValueError, match="The model needs"):
        engine(pipeline["compile_command"].replace("-parallel-size 3", "-parallel-size 2"))


@NEEDS_PIPELINES
def test_hosts_with_little_memory_get_fewer_layers(run, tmp_path):
    folder = llama(tmp_path, **WIDE, num_hidden_layers=10)
    chosen = run("plan", folder, "--instance", "inf2.xlarge", twice=False)["pipeline"]["chosen"]
    assert chosen["hosts"] > 3 and chosen["host_weight_bytes"] < 0.8 * 16 * 2**30


@NEEDS_PIPELINES
def test_stages_share_a_host_if_more_cores_would_only_repeat_the_cache(engine, tmp_path):
    """Each core of a stage holds the one key/value head, for that stage's layers only.

    That is so with a slot cache. The cores would divide a paged one.
    """
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 1024}
    folder = llama(tmp_path, num_hidden_layers=12, max_position_embeddings=2**19, **heads)
    flags = {"max_model_len": 3 << 17, "max_num_seqs": 1, "enable_prefix_caching": False}
    report = make_plan(str(folder), "inf2.24xlarge", flags, None)
    plan, chosen = report.data, report.data["chosen"]
    assert report.ok and all(each["lacks_memory"] for each in plan["degrees"][:3])
    assert (chosen["hosts"], chosen["pipeline_parallel_size"], chosen["replicas"]) == (1, 3, 1)
    assert "--nnodes" not in plan["command"] and plan["command"] in report.parts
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
    wanted = reading.read(str(tmp_path), {"max_model_len": 32768, "max_num_seqs": 64})
    option = Sizer(wanted).option(INSTANCES["inf2.48xlarge"], 24)
    assert option.conversations >= conversations and option.weight_type == "bfloat16"
    assert option.divides_cache and not option.has_few_buckets
    least = 0.8 if "Qwen3.5" in name else 0.9  # Its cache has snapshots too.
    assert least <= option.conversations * values * 4 / (24 * option.cache_bytes_per_core) <= 1


@pytest.mark.parametrize(("in_replicas", "cores"), [(69, 24), (75, 8)])
def test_a_divided_cache_must_hold_more_than_replicas_would(in_replicas, cores):
    def option(tp, conversations, **others):
        tokens = min(conversations * tp // 24, 64) * 32768
        sizes = {"max_model_len": 32768, "max_num_seqs": 64, "cached_tokens": tokens}
        return Option(tp, conversations=conversations, replicas=24 // tp, **sizes, **others)

    options = [option(8, in_replicas), option(24, 74, divides_cache=True)]
    best = choosing.best(None, INSTANCES["inf2.48xlarge"], options, choosing.Goal())
    assert best.tensor_parallel_size == cores


def test_a_cut_length_is_named_with_the_instances_that_need_no_cut(run, tmp_path):
    plan = run("plan", llama(tmp_path, num_hidden_layers=62), "--instance", "inf2.8xlarge")
    assert plan["chosen"]["max_model_len"] < 4096 and "cut from 4096" in plan["text"]
    assert "inf2.24xlarge" in plan["would_fit_whole"] and "pipeline" not in plan


def test_when_nothing_fits_it_says_what_would(run, llama_8b):
    sizes = "--max-model-len", 131072, "--max-num-seqs", 1
    plan = run("plan", llama_8b, "--instance", "inf2.8xlarge", *sizes)
    assert plan["status"] == 1 and "Use --max-model-len" in plan["text"]
    assert "inf2.24xlarge" in plan["would_fit"] and "inf2.xlarge" not in plan["would_fit"]


@NEEDS_V1
def test_goals(run, tmp_path):
    folder = llama(tmp_path, num_hidden_layers=8)

    def plan(*flags):
        return run("plan", folder, "--instance", "inf2.24xlarge", *flags, twice=False)

    quick, busy = plan("--goal", "latency"), plan("--goal", "throughput", "--max-num-seqs", 8)
    assert quick["chosen"]["token_ms"] == min(each["token_ms"] for each in quick["degrees"])
    assert busy["chosen"] == max(busy["degrees"], key=lambda each: each["tokens_per_second"])
    assert busy["chosen"]["replicas"] > quick["chosen"]["replicas"]
    assert "4 of the 12 cores idle" in quick["warnings"]["idle_cores"]
    assert "not measurements" in quick["estimate_basis"]
    # Both ends of the table's range are ruled out: one by the limit, and one by the goal.
    limit = (quick["chosen"]["token_ms"] + busy["chosen"]["token_ms"]) / 2
    load = "--requests-per-second", 100, "--output-tokens", 500
    between = plan("--goal", "throughput", "--max-token-ms", limit, *load)
    rate = between["chosen"]["tokens_per_second"]
    assert between["chosen"]["token_ms"] <= limit and rate > quick["chosen"]["tokens_per_second"]
    assert (between["instances_needed"] - 1) * rate < 50_000 <= between["instances_needed"] * rate
    missed = plan("--goal", "throughput", "--max-token-ms", 1)
    assert missed["status"] == 1 and missed["chosen"] == quick["chosen"]


def test_the_estimate_is_near_a_step_time_that_aws_published(run, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(published.CHECKPOINTS["meta-llama/Llama-3.1-70B-Instruct"])
    )
    flags = "--instance", "trn1.32xlarge", "--max-model-len", 1152, "--max-num-seqs", 1
    chosen = run("plan", tmp_path, *flags, twice=False)["chosen"]
    assert 24.48 / 1.5 < chosen["token_ms"] < 24.48 * 1.5
    assert 41 / 1.5 < chosen["tokens_per_second"] < 41 * 1.5


def test_a_step_of_few_tokens_reads_few_experts(run, tmp_path):
    def token_ms(picked):
        folder = llama(tmp_path, num_hidden_layers=4, num_experts_per_tok=picked, **MIXTRAL)
        flags = "--instance", "inf2.8xlarge", "--max-num-seqs", 1
        return run("plan", folder, *flags, twice=False)["chosen"]["token_ms"]

    assert token_ms(1) < 0.6 * token_ms(8)  # A gathered expert is read more slowly.


def test_long_prompts_make_memory_tight_before_the_cache_does(run, tmp_path):
    flags = "--instance", "inf2.8xlarge", "--max-model-len", 131072, "--max-num-seqs", 1
    plan = run("plan", llama(tmp_path, num_hidden_layers=4), *flags, twice=False)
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
    file = llama_8b / "config.json"
    config = json.loads(file.read_text()) | {"num_hidden_layers": 80}
    file.write_text(json.dumps(config))
    assert run("plan", llama_8b, "--instance", "inf2.8xlarge")["status"] == 1
    file.write_text(json.dumps(config | published.FP8))
    assert (
        run("plan", llama_8b, "--instance", "inf2.24xlarge")["chosen"]["weight_type"] == "bfloat16"
    )
    plan = run("plan", llama_8b, "--instance", "inf2.8xlarge")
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


def test_bad_input(run, llama_8b):
    assert "inf2.xlarge" in run("plan", llama_8b, "--instance", "p5")["error"]
    assert run("plan", llama_8b, "--instance", "inf2.xlarge", "--lengths", "nowhere")["status"] == 2
    unused = run("plan", llama_8b, "--instance", "inf2.xlarge", "--multiple-of", 64)
    assert "need --lengths" in unused["error"]
    for flags, remedy in ("--goal fast", "latency or throughput"), ("--output-tokens 9", "needs"):
        assert remedy in run("plan", llama_8b, "--instance", "inf2.xlarge", *flags.split())["error"]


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
    plan = run("plan", llama_8b, "--instance", "inf2.24xlarge", "--lengths", llama_8b / "sample")
    buckets = plan["buckets"]
    assert buckets["chosen_padding"] <= 0.75 * buckets["default_padding"]
    assert (
        len(buckets["chosen"]) == len(buckets["default"])
        and buckets["too_long"] == (sample > 4096).sum()
    )
    assert plan["command"].startswith("NEURON_CONTEXT_LENGTH_BUCKETS=") and "##-" in plan["text"]


def test_it_says_which_column_it_read_and_what_it_skipped(run, llama_8b):
    (llama_8b / "sample").write_text("May\nid,Input Tokens\n1,100\n2,\n3,NA\n4,300\nTotal,400\n")
    plan = run("plan", llama_8b, "--instance", "inf2.24xlarge", "--lengths", llama_8b / "sample")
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
