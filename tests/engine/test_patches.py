"""Each patch names the releases that need it, and vLLM's own source must agree.

When a new release mends a fault, the patch's sign disappears there. Leave that release out of its
``needed_by``, and delete the patch once the releases that remain are no longer supported.
"""

import ast
import functools
from pathlib import Path

import pytest
import vllm

import vllm_neuron
from vllm_neuron.compat import versions
from vllm_neuron.compat.releases import TESTED

RELEASE = vllm.__version__.partition("+")[0]


@functools.cache
def source(pattern, definition=None):
    """The text of vLLM's matching files, or of one class or function in them."""
    texts = [file.read_text() for file in Path(vllm.__file__).parent.glob(pattern)]
    if definition:
        texts = [
            ast.unparse(node)
            for text in texts
            for node in ast.walk(ast.parse(text))
            if getattr(node, "name", None) == definition
        ]
    return "\n".join(texts)


def lacks(word, *where):
    return bool(source(*where)) and word not in source(*where)


def on_v1(sign):
    return lambda: not source("worker/model_runner_base.py") and sign()


PLATFORM, LAUNCHER, V0_ENGINE = (
    "platforms/interface.py",
    "entrypoints/**/launcher.py",
    "engine/*.py",
)
MODEL_CONFIG = "config.py" if RELEASE == "0.9.2" else "config/model.py"
WHISPER, SPEECH = "model_executor/models/whisper.py", "entrypoints/**/speech_to_text/**/*.py"
HAS_PIPELINES = HAS_SPEECH = versions.RELEASE >= (0, 16)
# For each patch, the sign in vLLM's source that the fault or the missing hook is still there.
SIGNS = {
    "arguments.install": lambda: lacks("args", PLATFORM, "check_and_update_config"),
    "spellings.accept_keywords": lambda: lacks("speculative_model:", "engine/arg_utils.py"),
    "both_engines._declare_variables": lambda: "def validate_environ" in source(PLATFORM),
    "both_engines._allow_padded_heads": lambda: (
        "must be divisible by tensor parallel" in source("config.py") + source("config/model.py")
    ),
    "both_engines._allow_any_architecture": lambda: (
        "are not supported for now" in source("model_executor/models/registry.py")
    ),
    "both_engines._convert_embedding_errors": lambda: lacks(
        "error", "outputs.py", "EmbeddingRequestOutput"
    ),
    "both_engines._score_failures_as_nan": lambda: lacks(
        "nan", "outputs.py", "ScoringRequestOutput"
    ),
    "hosts._stop_waiting_for_dead_workers": on_v1(
        lambda: lacks("cancel", "distributed/device_communicators/shm_broadcast.py", "recv")
    ),
    "hosts._sleep_while_waiting": on_v1(
        lambda: "sched_yield()" in source("distributed/device_communicators/shm_broadcast.py")
    ),
    "hosts._keep_more_steps_in_flight": on_v1(
        lambda: "batch_queue_size" in source("v1/engine/core.py", "step_with_batch_queue")
    ),
    "hosts._fail_on_later_hosts": on_v1(
        lambda: lacks("is_failed", "entrypoints/cli/serve.py", "run_headless")
    ),
    "media._load_no_processor": lambda: "multimodal" in source(MODEL_CONFIG, "ModelConfig"),
    "media._keep_covered_images": lambda: "strip_covered" in source("v1/core/sched/output.py"),
    "media._limit_media": on_v1(lambda: lacks("max_model_len", "multimodal/parse.py")),
    "speech._mend_prompts": lambda: HAS_SPEECH and lacks("is_multilingual", WHISPER),
    "speech._mend_segments": lambda: (
        HAS_SPEECH and lacks("duration", SPEECH, "_get_verbose_segments")
    ),
    "speech._check_files": lambda: HAS_SPEECH and "librosa.load(" in source(SPEECH),
    "speech._detect_language": lambda: HAS_SPEECH and lacks("_detect_language", SPEECH),
    "speech._begin_with_previous_text": lambda: HAS_SPEECH and "<|prev|>" in source(WHISPER),
    "api_key._guard_every_route": lambda: "url_path.startswith(" in source("entrypoints/**/*.py"),
    "api_key._refuse_other_front_ends": lambda: '"grpc"' in source("entrypoints/cli/serve.py"),
    "ports.bind_torchs_stores": lambda: lacks(
        "listen", "distributed/parallel_state.py", "init_distributed_environment"
    ),
    "ports._bind_vllms_stores": lambda: bool(source("distributed/utils.py", "create_tcp_store")),
    "ports._start_workers_on_loopback": lambda: lacks("GLOO_SOCKET", "**/uniproc_executor.py"),
    "ports._start_replicas_on_loopback": on_v1(lambda: lacks("GLOO_SOCKET", "v1/engine/utils.py")),
    "media._refuse_media": lambda: lacks("chat", PLATFORM, "validate_request"),
    "model_config._hide_quantization": lambda: bool(source(MODEL_CONFIG, "_verify_quantization")),
    "model_config._follow_overrides": lambda: lacks(
        "hf_overrides", MODEL_CONFIG, "get_and_verify_max_len"
    ),
    "model_config._explain_unreadable": lambda: lacks(
        "except", "engine/arg_utils.py", "create_model_config"
    ),
    "model_config._read_sentence_modules": lambda: lacks(
        "Dense", "transformers_utils/config.py", "get_pooling_config"
    ),
    "lengths.install": lambda: "maximum context length" in source("[er]*/**/*.py"),
    "startup_log.install": lambda: "Using max model len" in source(MODEL_CONFIG),
    "streaming.install": lambda: lacks("anext", "entrypoints/openai/**/api_*.py"),
    "shutdown._fail_if_engine_died": lambda: lacks("raise", LAUNCHER, "terminate_if_errored"),
    "ray_executor.install": lambda: (
        HAS_PIPELINES and "cannot have more than 1" in source("v1/executor/ray_utils.py")
    ),
    "ray_executor._spawn_engine_beside_ray": lambda: (
        HAS_PIPELINES and lacks("is_ray_initialized", "utils/system_utils.py", "_maybe_force_spawn")
    ),
    "ray_executor._adapt_queues": lambda: lacks("NEURON", "v1/executor/ray_executor_v2.py"),
    "ray_executor._adapt_compiled_graph": lambda: (
        HAS_PIPELINES and lacks("register_failure_callback", "v1/executor/ray_executor.py")
    ),
    "refusals.install": lambda: lacks("excepthook", "entrypoints/cli/main.py"),
    "routes.install": lambda: '"/scale_elastic_ep"' in source("entrypoints/**/api_*.py"),
    "shutdown._answer_open_requests": lambda: lacks("shutdown_timeout", LAUNCHER),
    "v0._admit_requests": lambda: lacks("validate_request", V0_ENGINE, "_add_processed_request"),
    "v0._count_every_steps_drafts": lambda: (
        "local_interval_elapsed" in source("engine/metrics.py", "PrometheusStatLogger")
    ),
    "v0._hash_adapter_versions": lambda: "lora_int_id" in source("sequence.py", "extra_hash"),
    "v0._keep_ids_apart": lambda: "_parallel_sample_" in source("sequence.py"),
    "v0_failures.install": lambda: "InputProcessingError" in source("worker/model_runner_base.py"),
    "v1._admit_requests": on_v1(lambda: lacks("lora_request", PLATFORM, "validate_request")),
    "v1._snapshot_adapters": on_v1(lambda: ".lora_name" in source("v1/core/kv_cache_utils.py")),
    "v1._identify_media": on_v1(lambda: ".identifier" in source("v1/core/kv_cache_utils.py")),
    "v1._stop_inside_drafts": on_v1(
        lambda: lacks("_trim_surplus_tokens", "v1/engine/output_processor.py")
    ),
    "v1._overlap_beside_draft_heads": lambda: "EagleModelTypes" in source("config/vllm.py"),
    "v1._record_our_stats": on_v1(lambda: lacks("logger_plugin", "v1/engine/llm_engine.py")),
    "v1._finish_steps_on_demand": on_v1(
        lambda: "async_output_thread" in source("v1/executor/uniproc_executor.py")
    ),
    "v1._take_drafts_in_process": on_v1(
        lambda: lacks("post_step", "v1/engine/core_client.py", "InprocClient")
    ),
    "v1_failures.keep_embedding_errors": on_v1(
        lambda: lacks("stop_reason", "outputs.py", "PoolingRequestOutput")
    ),
    "v1_failures.raise_causes": on_v1(
        lambda: '"Internal server error"' in source("entrypoints/**/serving*.py")
    ),
}


def declared():
    """Read from the source, since the patches of the other engine cannot be imported."""
    return {
        f"{file.stem}.{node.name}": [ast.literal_eval(each) for each in decorator.args]
        for file in Path(vllm_neuron.__file__).with_name("patches").glob("*.py")
        for node in ast.parse(file.read_text()).body
        for decorator in getattr(node, "decorator_list", ())
        if ast.unparse(decorator).startswith("needed_by(")
    }


def test_every_patch_has_a_sign():
    assert set(declared()) == set(SIGNS)
    for file in Path(vllm_neuron.__file__).with_name("patches").glob("*.py"):
        assert "around(" not in file.read_text() or "needed_by(" in file.read_text(), file


@pytest.mark.parametrize("patch", SIGNS)
def test_a_patch_names_the_releases_that_need_it(patch):
    releases = declared()[patch]
    assert set(releases) & set(TESTED), "No supported release needs this patch. Delete it."
    assert SIGNS[patch]() == (RELEASE in releases)
