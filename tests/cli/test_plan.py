"""plan, its reader of lengths, and its choice of buckets."""

import gzip
import itertools
import json
import shlex
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import LLAMA_8B
from vllm_neuron.cli import lengths, padding


@pytest.fixture
def llama_8b(tmp_path):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **LLAMA_8B}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_sizes_and_the_floor(run, llama_8b):
    plan = run("plan", llama_8b, "--instance", "inf2.48xlarge", "--max-model-len", 8192)
    degrees = {each["tensor_parallel_size"]: each for each in plan["degrees"]}
    assert list(degrees) == [1, 2, 4, 8, 12, 24] and degrees[1]["problem"]
    # 8,030,261,248 parameters; keys and values of 32 layers and one head of 128.
    assert degrees[8]["weight_bytes_per_core"] == pytest.approx(8_030_261_248 * 2 / 8, rel=1e-3)
    assert degrees[8]["cache_bytes_per_core"] == 2 * 32 * 128 * 2 * 8192 * 8
    assert degrees[8]["floor_ms"] == pytest.approx((1.87 + 1) / 410 * 1e3, abs=0.01)
    assert plan["status"] == 0 and plan["command"] in plan["text"]


def test_the_engine_takes_the_line(run, llama_8b, monkeypatch):
    from tests.support.engines import variables
    from vllm_neuron.cli.serving import engine_arguments
    from vllm_neuron.settings.resolve import spec_of

    plan = run("plan", llama_8b, "--instance", "inf2.xlarge")
    assert "host memory" in plan["warning"]
    for name, value in variables("neuron").items():
        monkeypatch.setenv(name, value)
    spec = spec_of(engine_arguments(shlex.split(plan["command"])[2:]).create_engine_config())
    assert (spec.tp, spec.slots, spec.max_len) == (2, 8, 4096)


def test_when_nothing_fits_it_says_what_would(run, llama_8b):
    sizes = "--max-model-len", 32768, "--max-num-seqs", 16
    plan = run("plan", llama_8b, "--instance", "inf2.xlarge", *sizes)
    assert plan["status"] == 1 and "--max-num-seqs 3" in plan["text"]
    assert "inf2.24xlarge" in plan["would_fit"] and "inf2.8xlarge" not in plan["would_fit"]


def test_bad_input(run, llama_8b):
    assert "inf2.xlarge" in run("plan", llama_8b, "--instance", "p5")["error"]
    assert run("plan", llama_8b, "--instance", "inf2.xlarge", "--lengths", "nowhere")["status"] == 2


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


SAMPLES = {
    "bare": b"12\n1500\n\n12",
    "lone column": b"Anzahl\r12\r1500\r12\r",
    "title and total": b"Traffic, May\n\nid,Prompt Tokens,output_tokens\n"
    b'1,12,7\n2,"1,500",7\n3,12.0,7\n,,\nTotal,1524,21\n',
    "semicolons": "sep=;\nzeit;input_len\né;12,0\né;1.500\né;12\n".encode("cp1252"),
    "utf-16": "a\tContextTokens\r\n1\t12\r\n2\t1 500\r\n3\t 12 \r\n".encode("utf-16"),
    "prompts inside": b'\xef\xbb\xbfprompt,length\n"a,\n""b""",12\nc,1.5E+3\nprompt,length\nd,12\n'
    b"e,NA\n",
    "nested": b'{"usage": {"prompt_tokens": 12}}\n{"error": 1}\n'
    b'{"usage": {"prompt_tokens": "1500"}}\n\n{"usage": {"prompt_tokens": 12.0}}',
    "array": b'[\n {\n "length": 12\n },\n {"length": 1500}, {"length": 12}, {"length": null}]',
    "numbers": b"[12, 1500, 12]",
    "gzip": gzip.compress(b"tokens\n12\n1500\n12\n"),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_however_it_was_saved(tmp_path, name):
    (tmp_path / "sample").write_bytes(SAMPLES[name])
    assert lengths.read(tmp_path / "sample") == {12: 2, 1500: 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no prompt lengths"),
        (b"a,b\n1,2\n", "--column"),
        (b"12,345\n13,346\n", "--column"),
        (b"prompt_tokens,input_len\n1,2\n", "both prompt_tokens and input_len"),
        (b"length\n5\n-3\n", "line 3: '-3'"),
        (b"length\n5\n2.5\n", "line 3"),
        (b"length\n5\n#DIV/0!\n", "line 3"),
        (b"length,b\n1,500,7\n", "3 cells under 2"),
        (b'{"length": 5}\n{"length": 1.234}', "record 2"),
        (b'{"length": 5}\n{"length": ', "record 2 is not JSON"),
        (b'{"size": 5}', "--column"),
        (b"PK\x03\x04", "Save it as CSV"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, content, message):
    (tmp_path / "sample").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        lengths.read(tmp_path / "sample")


@pytest.mark.parametrize("row", ["{},{}\n", '{{"id": {}, "b": {}}}\n'])
def test_memory_does_not_grow_with_the_rows(tmp_path, row):
    rows = "".join(row.format(index, index % 100 + 1) for index in range(100_000))
    (tmp_path / "sample").write_text("id,b\n" * (row[1] == "}") + rows)
    tracemalloc.start()
    counts = lengths.read(tmp_path / "sample", "b")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert counts == Counter(dict.fromkeys(range(1, 101), 1000)) and peak < len(rows) / 2
