"""The engine arguments that have nothing to act on here, and that change no answer.

A command line that was tuned for a GPU keeps them. They are taken out before vLLM sees them,
because it refuses several on any platform but a GPU, and one line of the log names them.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from vllm_neuron.settings.flag_names import flag_of

logger = logging.getLogger(__name__)

_BY_REASON = {
    "They tune CUDA graphs and torch.compile. Neuron's compiler builds the graphs here.": """
        compilation_config cuda_graph_sizes cudagraph_capture_sizes cudagraph_metrics enforce_eager
        jit_monitor_mode jit_monitor_verbose max_cudagraph_capture_size max_seq_len_to_capture
        optimization_level performance_mode
    """,
    "They choose or tune a GPU's kernels.": """
        allow_deprecated_quantization attention_backend attention_config disable_cascade_attn
        enable_flashinfer_autotune engram_config gdn_prefill_backend ir_op_priority
        kda_decode_backend kda_prefill_backend kernel_config kv_sharing_fast_prefill linear_backend
        moe_backend monokernel sparse_indexer_topk_backend use_fp64_gumbel
    """,
    "They tune how GPUs share work. One process drives all of an engine's or a stage's cores.": """
        dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
        disable_custom_all_reduce disable_nccl_for_dp_synchronization enable_batch_sharded_sampling
        enable_dbo enable_hc_sp ubatch_size
    """,
    "They place experts or the cache on GPUs. Here --tensor-parallel-size alone decides that.": """
        all2all_backend cp_kv_cache_interleave_size dcp_comm_backend dcp_kv_cache_interleave_size
        dcp_q_replicate decode_context_parallel_size enable_ep_weight_filter enable_eplb
        enable_expert_parallel eplb_config eplb_log_balancedness eplb_step_interval eplb_window_size
        expert_placement_strategy num_redundant_experts prefill_context_parallel_size
    """,
    "Replicas share no work here, so one that fails does not hold up the others' steps.": """
        enable_fault_tolerance fault_tolerance_config
    """,
    "They look for the CPUs beside a GPU. They do work together with --numa-bind-nodes.": """
        numa_bind numa_bind_cpus
    """,
    "They need a GPU's profiler or timers, but the profiler named torch works here.": """
        collect_detailed_traces enable_layerwise_nvtx_tracing profiler_config ray_workers_use_nsight
    """,
    "They tune how vLLM reads weights. The framework reads them here.": """
        ignore_patterns max_parallel_loading_workers model_loader_extra_config pt_load_map_location
        safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads
        shuffle_safetensors_files use_tqdm_on_load
    """,
    "Sleep frees all of the device's memory, and waking reads the weights again.": """
        enable_cumem_allocator enable_nccl_comm_suspend sleep_mode_backend
        sleep_mode_offload_cudagraph sleep_preserve_parameter_names
    """,
    "The cache has a fixed number of whole blocks, and none is swapped out or replayed.": """
        enable_extensible_kv_cache preemption_mode prefix_match_unit swa_bounded_replay swap_space
    """,
    "A recurrent layer keeps one float32 state for each sequence, and runs no GPU kernel.": """
        enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint mamba_backend
        mamba_block_size mamba_cache_dtype mamba_cache_mode mamba_cache_philox_rounds mamba_config
        mamba_prefill_backend mamba_ssm_cache_dtype mamba_ssu_algorithm replayssm_buffer_len
        use_replayssm
    """,
    "The host prepares at most one step ahead of the device.": """
        async_scheduling_depth multi_step_stream_outputs num_lookahead_slots num_scheduler_steps
    """,
    "They tune a GPU's table of LoRA adapters.": """
        fully_sharded_loras lora_split_k_reduction max_cpu_loras specialize_active_lora
    """,
    "An adapter is read in the layout that it has, or else is refused when it is loaded.": """
        enable_moe_shared_loras lora_extra_vocab_size max_lora_cls_labels
    """,
    "They tune how a GPU encodes and caches images. This backend does both in its own way.": """
        disable_mm_preprocessor_cache enable_multimodal_encoder_data_parallel encoder_cache_size
        mm_device_do_normalize mm_encoder_attn_backend mm_encoder_attn_dtype
        mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path
        mm_encoder_tp_mode mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type
        mm_processor_device mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc
        skip_mm_profiling
    """,
    "They only tune a feature whose own flag is refused.": """
        cpu_offload_params elastic_ep_max_dp_size max_prompt_adapter_token max_prompt_adapters
        offload_backend offload_num_in_group offload_params offload_prefetch_step
        video_pruning_method
    """,
    "vLLM itself no longer reads them.": """
        qlora_adapter_name_or_path tokenizer_pool_extra_config tokenizer_pool_size
        tokenizer_pool_type use_v2_block_manager
    """,
}
# Each argument maps to the reason why it has no effect.
REASONS = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}
# These values only choose a reader, or one of two copies of the same model. We read the copy in
# Hugging Face's format, and refuse a checkpoint that has none.
IDLE_VALUES = {
    "config_format": ("mistral",),
    "load_format": ("fastsafetensors", "instanttensor", "mistral", "npcache", "runai_streamer"),
}
# These keys of speculative_config tune how a GPU runs the draft, which changes no answer. Here it
# runs on the target's cores, and is built for the target's length.
IDLE_SPECULATIVE_KEYS = """
    attention_backend disable_by_batch_size disable_mqa_scorer disable_padded_drafter_batch
    draft_decode_context_parallel_size draft_enable_eplb draft_lm_head_quantization
    draft_sample_method draft_tensor_parallel_size enforce_eager kv_cache_dtype max_model_len
    moe_backend num_speculative_tokens_per_batch_size use_local_argmax_reduction
""".split()
# This key of additional_config carries the ignored flags to the worker's summary.
KEY = "neuron_ignored"


def member(settings: Any, name: str) -> Any:
    """Returns one setting of a group, which is a dictionary or one of vLLM's config objects."""
    return settings.get(name) if isinstance(settings, Mapping) else getattr(settings, name, None)


def among(user_args: Mapping[str, Any]) -> list[str]:
    """Returns those of the user's arguments that have no effect."""
    working = {"numa_bind", "numa_bind_cpus"} if user_args.get("numa_bind_nodes") else set()
    if member(user_args.get("profiler_config"), "profiler") == "torch":
        working.add("profiler_config")
    names = [name for name in user_args if name in REASONS and name not in working]
    return names + [name for name, values in IDLE_VALUES.items() if user_args.get(name) in values]


def announce(user_args: Mapping[str, Any]) -> list[str]:
    """Names in the log what has no effect among the user's arguments, and returns those names."""
    named = [
        flag_of(name) + f" {user_args[name]}" * (name in IDLE_VALUES)
        for name in sorted(among(user_args))
    ]
    keys = user_args.get("speculative_config") or ()
    named += [f"--speculative-config.{key}" for key in keys if key in IDLE_SPECULATIVE_KEYS]
    if named:
        listed = ", ".join(named)
        logger.info("These flags have no effect on Neuron, and change no answer: %s.", listed)
    return named
