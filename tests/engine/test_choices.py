"""What the user set counts as chosen, and neither a default of ours nor a guess takes its place."""

import os
import pickle
import shutil
from unittest import mock

import pytest
from vllm import LLM, EngineArgs

from tests.support import sdk
from tests.support.engines import configure, engine, params, variables
from tests.support.models import eagle3_pair, eagle_pair
from tests.support.pictures import drawn, with_processor
from vllm_neuron.builds import graph_code
from vllm_neuron.builds.manifest import Manifest
from vllm_neuron.compat import versions
from vllm_neuron.settings import speculation
from vllm_neuron.settings.resolve import spec_of, user_args_of


def from_flags(*flags):
    parser = EngineArgs.add_cli_args(versions.argument_parser()())
    namespace = pickle.loads(pickle.dumps(parser.parse_args(flags)))  # As for a second API server.
    return EngineArgs.from_cli_args(namespace).create_engine_config()


def test_one_core_contradicts_a_build_for_two(llama, tmp_path):
    fields = {
        "framework": sdk.FRAMEWORK, "graph_format": graph_code.digest(sdk.FRAMEWORK),
        "tensor_parallel_size": 2, "max_num_seqs": 2, "max_model_len": 128, "dtype": "float32",
    }  # fmt: skip
    (tmp_path / "model.pt").write_text("graphs")
    Manifest.seal(tmp_path, "graphs", llama.path, fields)
    environment = variables("neuron") | {"NEURON_COMPILED_ARTIFACTS": str(tmp_path)}
    with mock.patch.dict(os.environ, environment):
        assert spec_of(EngineArgs(model=llama.path).create_engine_config()).tp == 2
        assert spec_of(from_flags("--model", llama.path)).tp == 2
        for start in (
            lambda: EngineArgs(model=llama.path, tensor_parallel_size=1).create_engine_config(),
            lambda: from_flags("--model", llama.path, "-tp", "1"),
            lambda: LLM(llama.path, tensor_parallel_size=1),
        ):
            with pytest.raises(ValueError, match="tensor_parallel_size is 2 in the build and 1"):
                start()


def test_a_share_of_memory_counts_as_chosen_only_if_it_was_passed(llama):
    with engine(llama) as running:
        assert "gpu_memory_utilization" not in user_args_of(running.llm.llm_engine.vllm_config)
    share = EngineArgs.gpu_memory_utilization or 0.9
    chosen = user_args_of(configure(llama, gpu_memory_utilization=share))
    assert chosen["gpu_memory_utilization"] == share


def test_a_drafts_files_say_its_method(models, llama, tmp_path):
    def method(draft, name):
        folder = shutil.copytree(draft.path, tmp_path / name)
        return speculation.with_method({"speculative_config": {"model": f"{folder}/"}})["method"]

    assert method(eagle_pair(models)[1], "head") == "eagle"
    assert method(eagle3_pair(models)[1], "EAGLE-LLaMA3") == "eagle3"
    assert method(llama, "NeuralBeagle14-7B") == "draft_model"
    drafts = {"model": str(tmp_path / "NeuralBeagle14-7B"), "num_speculative_tokens": 2}
    spec = spec_of(configure(llama, speculative_config=drafts, enable_prefix_caching=True))
    assert spec.speculation.method == "draft_model" and spec.paging


@pytest.mark.skipif(sdk.IS_V0, reason="images need vLLM 0.13 or later")
def test_images_that_may_not_be_split_get_room_in_a_step(models):
    model, placeholder = with_processor(models, "qwen2_5_vl")
    request = {
        "prompt": f"the hen {placeholder} sat",
        "multi_modal_data": {"image": drawn("circle", "red", (200, 200))},
    }
    flags = {"disable_chunked_mm_input": True, "mm_processor_kwargs": {"max_pixels": 1 << 18}}
    with engine(model, max_model_len=1024, **flags) as running:
        (output,) = running.llm.generate(request, params(2))
    assert len(output.prompt_token_ids) > 512 and len(output.outputs[0].token_ids) == 2


@pytest.mark.skipif(not hasattr(EngineArgs, "max_num_active_seqs"), reason="a later vLLM has them")
def test_our_sizes_give_way_to_the_schedulers_limits(llama):
    config = configure(llama, max_num_active_seqs=20, max_num_scheduled_tokens=900)
    scheduler = config.scheduler_config
    assert (scheduler.max_num_active_seqs, scheduler.max_num_scheduled_tokens) == (20, 900)


def test_our_length_gives_way_to_the_users_buckets(models):
    model = models.get("llama", max_position_embeddings=16384)
    config = configure(model, env={"NEURON_TOKEN_GEN_BUCKETS": "1024,8192"})
    assert spec_of(config).max_len == 8192
