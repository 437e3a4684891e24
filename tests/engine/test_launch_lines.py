"""Launch lines for GPUs, at the published sizes, and the features that each ends up with.

They combine the flags that vLLM's recipes and the model cards give. Only --tensor-parallel-size is
for Neuron, since it counts cores of 16 GiB. What a GPU gives is read from the flags and from vLLM's
defaults, and was not run.
"""

import copy
import json
import os
import shlex
import shutil
from typing import NamedTuple
from unittest import mock

import pytest

from tests.support import heads, published
from tests.support.engines import Request, engine, variables
from tests.support.models import prompt, tokenizer
from vllm_neuron.cli.compile import engine_arguments, resolved
from vllm_neuron.compat import versions
from vllm_neuron.model.architecture import is_recurrent
from vllm_neuron.settings.media import modalities_in
from vllm_neuron.settings.resolve import CUT_KEY, spec_of

pytestmark = pytest.mark.skipif(
    versions.RELEASE < (0, 35), reason="the recipes are for today's vLLM and transformers"
)

IMAGES, VIDEO = ("image",), ("image", "video")


class Features(NamedTuple):
    length: int
    media: tuple = ()
    drafts: tuple = ()  # The method, and its number of tokens.
    caches_prefixes: bool = True
    cache_dtype: str | None = None
    reasoning: str = ""


def model(name, architecture, length, **text):
    """``text`` has further settings of the decoder."""
    config = copy.deepcopy(published.TOWERS.get(name) or published.CHECKPOINTS[name])
    config.get("text_config", config).update(text, max_position_embeddings=length)
    return config | {"architectures": [architecture], "dtype": "bfloat16"}


WHOLE, MTP = "ForConditionalGeneration", {"mtp_num_hidden_layers": 1}
MODELS = {
    "Llama-3.2-1B": model("meta-llama/Llama-3.2-1B", "LlamaForCausalLM", 131072),
    "Llama-3.1-8B": model("meta-llama/Llama-3.1-8B", "LlamaForCausalLM", 131072),
    "Llama-3.3-70B": model("meta-llama/Llama-3.1-70B-Instruct", "LlamaForCausalLM", 131072),
    "Llama-4-Scout": model("Llama 4", f"Llama4{WHOLE}", 262144),
    "Mixtral-8x7B": model("mistralai/Mixtral-8x7B-v0.1", "MixtralForCausalLM", 32768),
    "Devstral-2-24B": model(
        "mistralai/Devstral-Small-2-24B-Instruct-2512", f"Mistral3{WHOLE}", 262144
    ),
    "Qwen2.5-VL-7B": model(
        "Qwen2.5-VL", f"Qwen2_5_VL{WHOLE}", 128000,
        **published.text_config("qwen2_5_vl_text", 3584, 18944, 28, 28, 4),
    ),
    "Qwen3-8B": model("Qwen/Qwen3-8B", "Qwen3ForCausalLM", 40960),
    "Qwen3-32B-FP8": model("Qwen/Qwen3-32B-FP8", "Qwen3ForCausalLM", 40960),
    "Qwen3-Coder-30B": model("Qwen/Qwen3-30B-A3B", "Qwen3MoeForCausalLM", 262144),
    "Qwen3-Next-80B": model("Qwen/Qwen3-Next-80B-A3B-Thinking", "Qwen3NextForCausalLM", 262144),
    "Qwen3.5-27B": model("Qwen/Qwen3.5-27B", f"Qwen3_5{WHOLE}", 262144, **MTP),
    "Qwen3.5-35B": model("Qwen/Qwen3.5-35B-A3B", f"Qwen3_5Moe{WHOLE}", 262144, **MTP),
    "Qwen3.6-27B-NVFP4": model("nvidia/Qwen3.6-27B-NVFP4", f"Qwen3_5{WHOLE}", 262144, **MTP),
    "gemma-3-27b": model("google/gemma-3-27b-it", f"Gemma3{WHOLE}", 131072),
    "gemma-4-26B": model("Gemma 4 26B", f"Gemma4{WHOLE}", 262144),
    "gpt-oss-20b": model("openai/gpt-oss-20b", "GptOssForCausalLM", 131072),
    "gpt-oss-120b": model("openai/gpt-oss-120b", "GptOssForCausalLM", 131072),
    "DeepSeek-V2-Lite": model("deepseek-ai/DeepSeek-V2-Lite", "DeepseekV2ForCausalLM", 163840),
    "Nemotron-3-Nano": model(
        "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "NemotronHForCausalLM", 262144
    ),
    "granite-3.3-8b": model("ibm-granite/granite-3.3-8b-instruct", "GraniteForCausalLM", 131072),
    "Phi-4-mini": model("microsoft/Phi-4-mini-instruct", "Phi3ForCausalLM", 131072),
}  # fmt: skip

TOOLS = "--enable-auto-tool-choice --tool-call-parser"
MISTRALS = f"--config_format mistral --load_format mistral {TOOLS} mistral"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def drafts(method, tokens, **others):
    config = {"method": method, "num_speculative_tokens": tokens, **others}
    return f"--speculative-config '{json.dumps(config)}'"


# Each line has the features that it gives on a GPU.
LINES = {
    "Llama-3.2-1B": Features(131072),
    f"Llama-3.1-8B -tp 8 --kv-cache-dtype fp8 {TOOLS} llama3_json": Features(
        131072, cache_dtype="fp8"
    ),
    "Llama-3.1-8B -tp 8 --max-model-len 16384 --enable-prefix-caching "
    + drafts("eagle3", 3, model="HEAD", draft_tensor_parallel_size=1): Features(
        16384, drafts=("eagle3", 3)
    ),
    "Llama-3.3-70B -tp 32 --max-model-len 10240 --kv-cache-dtype fp8 --async-scheduling "
    "--no-enable-prefix-caching --max-num-batched-tokens 8192 "
    "-cc.pass_config.fuse_allreduce_rms=true": Features(
        10240, caches_prefixes=False, cache_dtype="fp8"
    ),
    "Llama-4-Scout -tp 32 --max-model-len 32000 --max-num-seqs 64 --max-num-batched-tokens 16384 "
    "--no-enable-prefix-caching": Features(32000, IMAGES, caches_prefixes=False),
    "Mixtral-8x7B -tp 32 --enable-expert-parallel --enable-eplb": Features(32768),
    f"Devstral-2-24B -tp 8 --max-model-len 65536 {MISTRALS}": Features(65536, IMAGES),
    f"Devstral-2-24B -tp 8 --max-model-len 65536 --tokenizer_mode mistral {MISTRALS}": Features(
        65536, IMAGES
    ),
    "Qwen2.5-VL-7B -tp 2 --max-model-len 16384 --mm-encoder-tp-mode data "
    """--limit-mm-per-prompt '{"image": 10, "video": 0}' --disable-chunked-mm-input """
    """--mm-processor-kwargs '{"max_pixels": 1003520}'""": Features(16384, IMAGES),
    f"Qwen3-8B -tp 2 --reasoning-parser qwen3 {TOOLS} hermes": Features(40960, reasoning="qwen3"),
    f"""Qwen3-8B -tp 8 --max-model-len 131072 --hf-overrides '{{"rope_scaling": """
    f"{json.dumps(YARN)}}}'": Features(131072),
    "Qwen3-8B -tp 8 " + drafts("ngram", 4, prompt_lookup_max=4): Features(
        40960, drafts=("ngram", 4)
    ),
    "Qwen3-32B-FP8 -tp 8 --max-model-len 9216 --max-num-seqs 135 --max-num-batched-tokens 4096 "
    "--gpu-memory-utilization 0.98 --block-size 256 --kv-cache-dtype fp8 --async-scheduling "
    "--no-enable-prefix-caching": Features(9216, caches_prefixes=False, cache_dtype="fp8"),
    "Qwen3-Coder-30B -tp 8 --max-model-len 32000 --enable-expert-parallel "
    f"{TOOLS} qwen3_coder": Features(32000),
    "Qwen3-Next-80B -tp 32 --max-model-len 32768 --no-enable-chunked-prefill "
    + drafts("qwen3_next_mtp", 2): Features(32768, drafts=("mtp", 2)),
    "Qwen3.5-27B -tp 12 --language-model-only --reasoning-parser qwen3 --enable-prefix-caching "
    f"{TOOLS} qwen3_coder": Features(262144, reasoning="qwen3"),
    "Qwen3.5-35B -tp 8 --reasoning-parser qwen3 " + drafts("mtp", 1): Features(
        262144, VIDEO, ("mtp", 1), reasoning="qwen3"
    ),
    "Qwen3.5-35B -tp 8 --max-model-len 262144 --enable-expert-parallel --kv-cache-dtype fp8 "
    "--mm-encoder-tp-mode data --mm-processor-cache-type shm": Features(
        262144, VIDEO, cache_dtype="fp8"
    ),
    "Qwen3.6-27B-NVFP4 -tp 8 --kv-cache-dtype fp8 --max-model-len 262144 --max-num-seqs 8 "
    "--max-num-batched-tokens 8192 --enable-chunked-prefill --async-scheduling "
    "--enable-prefix-caching --attention-backend flashinfer --load-format fastsafetensors "
    "--reasoning-parser qwen3 " + drafts("mtp", 3, moe_backend="triton"): Features(
        262144, VIDEO, ("mtp", 3), cache_dtype="fp8", reasoning="qwen3"
    ),
    "gemma-3-27b -tp 8 --max-model-len 32768": Features(32768, IMAGES),
    "gemma-4-26B -tp 8 --max-model-len 16384 --limit-mm-per-prompt.image 4 --async-scheduling "
    f"--reasoning-parser gemma4 {TOOLS} gemma4": Features(16384, VIDEO, reasoning="gemma4"),
    "gemma-4-26B -tp 8 --max-model-len 131072 --max-num-seqs 4 --language-model-only "
    "--kv-cache-dtype fp8 --load-format fastsafetensors": Features(131072, cache_dtype="fp8"),
    "gpt-oss-20b -tp 8 --no-enable-prefix-caching --max-cudagraph-capture-size 2048 "
    f"--max-num-batched-tokens 8192 --stream-interval 20 {TOOLS} openai": Features(
        131072, caches_prefixes=False, reasoning="openai_gptoss"
    ),
    "gpt-oss-120b -tp 32 --max-model-len 131072 --max-num-batched-tokens 10240 --max-num-seqs 128 "
    "--gpu-memory-utilization 0.85 --no-enable-prefix-caching": Features(
        131072, caches_prefixes=False, reasoning="openai_gptoss"
    ),
    "DeepSeek-V2-Lite -tp 8 --max-model-len 32768 --enable-expert-parallel -dcp 8": Features(32768),
    "Nemotron-3-Nano -tp 8 --max-model-len 262144 --max-num-seqs 8 --async-scheduling "
    f"--mamba-ssm-cache-dtype float32 {TOOLS} qwen3_coder": Features(262144),
    f"granite-3.3-8b -tp 8 --load-format runai_streamer {TOOLS} granite "
    """--model-loader-extra-config '{"concurrency": 16}'""": Features(131072),
    "Phi-4-mini --max-model-len 4000": Features(4000),
}  # fmt: skip
# A line with these words falls short of a GPU in this way.
SHORTFALLS = {"--tokenizer_mode mistral": {"media": ()}, "image 4": {"media": IMAGES}}
# The lines that begin so get less than the model's own length, and the log says so.
SHORTER = "Llama-3.2-1B", "Qwen3.5-35B -tp 8 --reasoning-parser"
IN_CI = "Qwen3-Coder-30B", "Phi-4-mini"


@pytest.fixture(scope="module")
def words():
    made = tokenizer()
    made.add_tokens(["<think>", "</think>", "<|channel>", "<channel|>", "<tool_call>"])
    return made


def lay_out(folder, config, words):
    words.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    if "vision_config" in config:
        (folder / "preprocessor_config.json").write_text("{}")
    return str(folder)


def eagle3_head(folder, target, llama):
    """It has the target's sizes. Only the names of its tensors are read."""
    shutil.copytree(heads.eagle3(llama).head_path, folder)
    config = target | {"num_hidden_layers": 1, "draft_vocab_size": 32000}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def features_of(config):
    spec = spec_of(config)
    keeps_states = bool(spec.snapshots) or not is_recurrent(spec.model)
    return Features(
        spec.max_len,
        tuple(modalities_in(config.model_config)),
        (spec.speculation.method, spec.speculation.tokens) if spec.speculation else (),
        config.cache_config.enable_prefix_caching and keeps_states,
        spec.cache_dtype,
        config.structured_outputs_config.reasoning_parser,
    )


def case(index, line):
    name = line.split()[0]
    return pytest.param(line, id=f"{index}-{name}", marks=[pytest.mark.slow] * (name not in IN_CI))


@pytest.mark.parametrize("line", [case(*each) for each in enumerate(LINES)])
def test_a_line_gives_the_features_that_it_gives_on_a_gpu(line, words, llama, tmp_path):
    from vllm.tool_parsers import ToolParserManager

    name, expected = line.split()[0], LINES[line]
    for phrase, changes in SHORTFALLS.items():
        expected = expected._replace(**changes) if phrase in line else expected
    if "HEAD" in line:
        line = line.replace("HEAD", eagle3_head(tmp_path / "head", MODELS[name], llama))
    flags = shlex.split(line)[1:]
    with mock.patch.dict(os.environ, variables("static") | {"VLLM_NEURON_FRAMEWORK": ""}):
        config = resolved([lay_out(tmp_path / name, MODELS[name], words), *flags])
    found = features_of(config)
    if line.startswith(SHORTER):
        assert 32768 <= found.length < expected.length and CUT_KEY in config.additional_config
        expected = expected._replace(length=found.length)
    assert found == expected
    if "--tool-call-parser" in flags:
        assert ToolParserManager.get_tool_parser(flags[flags.index("--tool-call-parser") + 1])


def answers_rightly(tiny, line):
    arguments = engine_arguments([tiny.path, *shlex.split(line)])
    plain = engine_arguments([tiny.path])
    given = {name: each for name, each in vars(arguments).items() if each != vars(plain)[name]}
    with engine(tiny, **given) as running:
        shared = prompt(200)
        later = Request(shared + prompt(9), arrives=12)
        running.assert_greedy(*running.run(Request(shared), Request(prompt(3), arrives=1), later))
        assert later.output.num_cached_tokens >= 160
        return running.spec


def test_a_line_for_experts_answers_rightly_from_a_folder_with_mistrals_files_too(models, tmp_path):
    tiny = copy.copy(models.get("mixtral"))
    tiny.path = str(shutil.copytree(tiny.path, tmp_path / "both"))
    (tmp_path / "both/consolidated.safetensors").write_text("It must not be read.")
    line = "--enable-expert-parallel --enable-eplb --config_format mistral --load_format mistral"
    answers_rightly(tiny, line)


@pytest.mark.slow
def test_a_line_for_a_hybrid_with_mtp_answers_rightly(models):
    line = "--language-model-only --enable-prefix-caching --async-scheduling -ep "
    line += "--load-format fastsafetensors " + drafts("qwen3_5_mtp", 2, moe_backend="triton")
    assert answers_rightly(heads.mtp(models, "qwen3_5_moe", is_good=True), line).lookahead == 2
