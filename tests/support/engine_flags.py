"""What becomes of each engine argument of the tested releases of vLLM.

The package lists those that are refused (settings/flags.py) and those that have no effect
(settings/ignored_flags.py). The rest work, and are listed here. The lists are model-labelled, by
where vLLM's source reads each argument. An argument that only vLLM's GPU worker, loader or layers
read cannot work by vLLM's doing, because this backend replaces those.
"""

# This backend reads these, or the part of vLLM's configuration that they set.
BY_US = """
    additional_config async_scheduling block_size convert disable_async_output_proc download_dir
    dtype enable_chunked_prefill enable_lora enable_prefix_caching enable_prompt_embeds
    enable_sleep_mode gpu_memory_utilization hf_config_path hf_overrides hf_token kv_cache_dtype
    kv_cache_memory_bytes language_model_only limit_mm_per_prompt logits_processors logprobs_mode
    lora_target_modules max_lora_rank max_loras max_model_len max_num_active_seqs
    max_num_batched_tokens max_num_scheduled_tokens max_num_seqs model model_impl nnodes
    num_gpu_blocks_override override_neuron_config override_pooler_config pipeline_parallel_size
    pooler_config reasoning_config revision rope_scaling rope_theta runner scheduler_cls seed
    spec_method spec_model spec_tokens speculative_config task tensor_parallel_size
    trust_remote_code worker_cls disable_hybrid_kv_cache_manager prefix_cache_retention_interval
    kv_offloading_size lora_dtype
    enable_lora_embedding_modules enable_mixed_moe_lora_format max_expert_lora_rank
""".split()

# These parts of vLLM run here as they do beside a GPU. Each maps to the arguments that it reads.
_BY_VLLM = {
    "the scheduler": """
        cache_aware_admission_threshold cache_aware_admission_window disable_chunked_mm_input
        ec_events_config ec_manager_config kv_events_config long_prefill_token_threshold
        long_prefill_token_threshold_adaptive max_long_partial_prefills max_num_partial_prefills
        pp_microbatch_min_tokens prefill_schedule_interval prefix_caching_hash_algo
        scheduler_delay_factor scheduler_reserve_full_isl scheduling_policy watermark
        max_async_kv_loads_per_step max_num_inflight_kv_loads
    """,
    "the processing of requests and answers": """
        allowed_local_media_path allowed_media_domains config_format default_mm_loras
        disable_sliding_window enable_reasoning generation_config guided_decoding_backend
        guided_decoding_disable_additional_properties guided_decoding_disable_any_whitespace
        guided_decoding_disable_fallback interleave_mm_strings io_processor_plugin
        logits_processor_pattern max_logprobs max_num_queued_reqs max_num_queued_tokens
        media_io_kwargs mm_hasher_algorithm mm_processor_kwargs override_generation_config
        reasoning_parser reasoning_parser_plugin renderer_num_workers served_model_name
        skip_tokenizer_init stream_interval structured_outputs_config tokenizer tokenizer_mode
        tokenizer_revision tokens_only
    """,
    "the starting of processes": """
        _api_process_count _api_process_rank cpu_distributed_timeout_seconds data_parallel_address
        data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb
        data_parallel_hybrid_lb data_parallel_multi_port_external_lb data_parallel_rank
        data_parallel_rpc_port data_parallel_size data_parallel_size_local data_parallel_start_rank
        distributed_timeout_seconds dp_sync_interval enable_shm_tensor_arena
        fail_on_environ_validation master_addr master_port node_rank numa_bind_nodes
        shutdown_timeout watchdog_config worker_extension_cls
    """,
    "logs, metrics and traces": """
        aggregate_engine_logging custom_histogram_buckets disable_log_requests disable_log_stats
        enable_log_requests enable_logging_iteration_details enable_mfu_metrics
        enable_mm_processor_stats kv_cache_metrics kv_cache_metrics_sample log_level logging_config
        otlp_traces_endpoint per_request_spec_decode_metrics show_hidden_metrics_for_version
    """,
}
BY_VLLM = [name for names in _BY_VLLM.values() for name in names.split()]

# The words after a flag, where neither another of its choices nor the number 2 would do.
VALUES = {
    "attention_backend": "FLASHINFER",
    "attention_config": '{"flash_attn_version": 3}',
    "aux_output_config": '{"enable_return_routed_experts": true}',
    "collect_detailed_traces": "all",
    "compilation_config": '{"cudagraph_capture_sizes": [1, 2]}',
    "data_parallel_backend": "ray",
    "device": "cuda",
    "diffusion_config": '{"canvas_length": 8}',
    "distributed_executor_backend": "external_launcher",
    "ec_transfer_config": '{"ec_connector": "ECExampleConnector", "ec_role": "ec_producer"}',
    "engram_config": '{"cpu_offload": false}',
    "eplb_config": '{"window_size": 2}',
    "fault_tolerance_config": '{"engine_recovery_timeout_sec": 2}',
    "ir_op_priority": '{"rms_norm": ["native"]}',
    "kernel_config": '{"enable_flashinfer_autotune": false}',
    "kv_transfer_config": '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}',
    "load_format": "tensorizer",
    "mamba_backend": "flashinfer",
    "mamba_config": '{"enable_stochastic_rounding": true}',
    "mamba_prefill_backend": "flashinfer",
    "mm_encoder_attn_backend": "FLASH_ATTN",
    "model_class_overrides": '{"LlamaForCausalLM": "module:Class"}',
    "model_loader_extra_config": '{"concurrency": 2}',
    "optimization_level": "3",
    "preemption_mode": "swap",
    "profiler_config": '{"profiler": "cuda"}',
    "quantization": "bitsandbytes",
    "quantization_config": '{"linear": "fp8_per_tensor"}',
    "tokenizer_pool_extra_config": '{"size": 2}',
    "video_pruning_rate": "0.5",
    "watermark_config": '{"key": 2}',
    "weight_transfer_config": '{"backend": "nccl"}',
}
