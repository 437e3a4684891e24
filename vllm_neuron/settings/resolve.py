"""Resolves a VllmConfig to a Spec, and makes vLLM's scheduler agree with it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from vllm_neuron import frameworks
from vllm_neuron.compat import versions
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import DoesNotFitError, Refusals, UnsupportedError
from vllm_neuron.model.architecture import is_recurrent
from vllm_neuron.model.weights import formats
from vllm_neuron.settings import (
    aws_plugin,
    cache_groups,
    chip,
    environment,
    features,
    flags,
    framework,
    generation,
    load_options,
    nnsight,
    offload,
    pipeline,
    pooling,
    prebuilt,
    precision,
    reasons,
    sentence_modules,
    sizing,
    speculation,
    step_tokens,
)
from vllm_neuron.settings.checkpoint import describe_target
from vllm_neuron.settings.media import modalities_in
from vllm_neuron.settings.overrides import gather
from vllm_neuron.towers.registry import for_processor

logger = logging.getLogger(__name__)

# These are keys of additional_config, which vLLM carries to the worker's process.
SPEC_KEY = "neuron_spec"
CUT_KEY = "neuron_cut"  # It says why the length is not the model's own, if we chose so.
_USER_ARGS_KEY = "neuron_given"
# The worker needs these engine arguments. They decide which fallbacks are allowed, and how the
# scheduler is configured after one.
_SENT_TO_WORKER = """
    max_num_seqs block_size num_gpu_blocks_override gpu_memory_utilization kv_cache_memory_bytes
    enable_prefix_caching enable_chunked_prefill max_num_batched_tokens async_scheduling
    long_prefill_token_threshold model_impl quantization override_neuron_config
    max_num_scheduled_tokens disable_chunked_mm_input disable_hybrid_kv_cache_manager
    prefix_cache_retention_interval
""".split()


def spec_of(config: Any) -> Spec:
    """Returns the Spec that :func:`resolve` stored in a VllmConfig."""
    return Spec.from_dict(config.additional_config[SPEC_KEY])


def user_args_of(config: Any) -> dict[str, Any]:
    """Returns those of the user's engine arguments that the worker needs in order to fall back."""
    return dict(config.additional_config[_USER_ARGS_KEY])


def follow_fallback(config: Any, spec: Spec) -> None:
    """Updates vLLM's configuration to match the Spec that a fallback has chosen.

    vLLM creates its scheduler in the worker's process, from this same object, after the model has
    loaded. So the scheduler never sees the first Spec.
    """
    config.additional_config[SPEC_KEY] = spec.to_dict()
    _apply(spec, config, user_args_of(config))


def prepare(user_args: dict[str, Any]) -> dict[str, Any]:
    """Checks the user's arguments before vLLM reads a model, and returns a completed copy.

    The copy has the merged overrides, and the settings of any build in NEURON_COMPILED_ARTIFACTS.
    """
    with Refusals() as refusals:
        refusals.add(*flags.unsupported(user_args).values())
        refusals.attempt(flags.refuse_variables)
        refusals.attempt(chip.refuse_unsafe_variables)
        refusals.attempt(pipeline.refuse_flags, user_args)
        refusals.attempt(load_options.read)
        refusals.attempt(framework.candidates, user_args.get("model_impl"))
        user_args, overrides = dict(user_args), gather(user_args)
        if user_args.get("quantization") in formats.FLAG_VALUES:  # It asks nothing of the device.
            user_args["stored_format"] = user_args.pop("quantization")
        if user_args.get("speculative_config"):
            user_args["speculative_config"] = speculation.with_method(user_args)
        if nnsight.is_describing():  # NNsight then asks for one core, whatever the user chose.
            user_args.pop("tensor_parallel_size", None)
        refusals.attempt(aws_plugin.translate, overrides, user_args)
        if user_args.get("max_model_len") == -1:  # In vLLM, -1 means "as long as fits".
            del user_args["max_model_len"]
        refusals.attempt(chip.refuse_later_chips, overrides)
        prebuilt.fill_flags(user_args)
    return user_args | {"override_neuron_config": overrides}


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Sizing runs small models, and vLLM may then fork its engine from this process.

    A process that is forked after OpenMP has started its threads hangs in its first large operator.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_on_one_thread()
def resolve(config: Any, user_args: Mapping[str, Any]) -> None:
    """Makes the Spec, stores it in the VllmConfig, and adjusts vLLM's settings to match it.

    ``user_args`` comes from :func:`prepare`. It holds only what the user chose, under EngineArgs'
    names.
    """
    with Refusals() as refusals:
        spec, longest = as_asked(config, user_args, refusals)
        names = framework.candidates(user_args.get("model_impl"))
        # NNsight makes this configuration with one core, however many the engine will have, so
        # the model must not be sized for it.
        if nnsight.is_describing():
            config.additional_config = {SPEC_KEY: spec.to_dict()}
            return
        spec = pipeline.with_stages(spec, pipeline.count(user_args))
        spec = refusals.attempt(offload.read, spec, config) or spec
        spec = refusals.attempt(speculation.read, spec, config, user_args) or spec
        wanted = nnsight.apply(spec, config, user_args)

        def share_cores(spec: Spec) -> list[str | int]:
            return chip.cores_by_replica(spec, config.parallel_config)

        decision = _sized(wanted, user_args, names, share_cores, longest)
        spec = decision.spec
        lacks_logits = spec.task.generates and not frameworks.returns_logits(spec)
        if lacks_logits and any(refusals.attempt(generation.suppressed, config.model_config) or ()):
            refusals.add(
                "The model's generation config suppresses some tokens, which graphs that return no "
                "logits cannot do. Compile with VLLM_NEURON_SAMPLING=exact, or pass "
                "--generation-config vllm to allow those tokens."
            )
        wants_prefixes = user_args.get("enable_prefix_caching") and prebuilt.CACHE not in user_args
        if wants_prefixes and not spec.snapshots and is_recurrent(spec.model):
            refusals.add(
                "--enable-prefix-caching cannot be honoured: no snapshot of the recurrent layers "
                "fits beside the cache. Remove the flag, or leave more memory with a lower "
                "--max-model-len or a higher --tensor-parallel-size."
            )
        chosen = prebuilt.as_chosen(user_args)
        refusals.attempt(cache_groups.require_possible, spec, user_args)
        if not cache_groups.may_free_blocks(user_args):  # The worker is not sent every cause.
            chosen = {**chosen, "disable_hybrid_kv_cache_manager": True}
        ours = {
            SPEC_KEY: spec.to_dict(),
            _USER_ARGS_KEY: {k: v for k, v in chosen.items() if k in _SENT_TO_WORKER},
            chip.CORES_KEY: share_cores(spec),
            nnsight.KEY: nnsight.is_starting.get(),
            reasons.KEY: reasons.explain(wanted, decision, user_args, names, longest),
        }
        config.additional_config = {**(config.additional_config or {}), **ours}
        _apply(spec, config, user_args)
        refusals.attempt(offload.require_possible, spec, config)
    if why := decision.why_not_longer:
        config.additional_config[CUT_KEY] = note = (
            f"The model takes {longest} tokens, and this server {spec.max_len}, because {why}. "
            "--max-model-len chooses the length."
        )
        logger.warning("%s", note)
    logger.info("Sized for max_model_len=%d and max_num_seqs=%d.", spec.max_len, spec.slots)


def _sized(
    wanted: Spec,
    user_args: Mapping[str, Any],
    names: list[str],
    check_cores: Callable[[Spec], object],
    longest: int,
) -> sizing.Decision:
    def size(spec: Spec, *more: Any) -> sizing.Decision:
        return precision.fitted(
            spec, lambda each: sizing.sized(each, user_args, names, not versions.IS_V0, *more)
        )

    try:
        return size(wanted, check_cores, longest)
    except DoesNotFitError as error:
        if wanted.cpu:
            raise
        raise DoesNotFitError(sizing.with_degree_that_fits(error, wanted, size)) from error


def as_asked(config: Any, user_args: Mapping[str, Any], refusals: Refusals) -> tuple[Spec, int]:
    """Returns the Spec before it has a framework or is sized, and the model's own longest length.

    A feature that is refused is left out, so that the checks of the others can go on.
    """
    model = config.model_config
    overrides = dict(user_args["override_neuron_config"])
    cpu = bool(environment.CPU_MODE.get())
    dtype = model_dtype = str(model.dtype).removeprefix("torch.")
    if cpu and "dtype" not in user_args and dtype != "float32":
        logger.info("CPU mode computes in float32, which most CPUs run faster than %s.", dtype)
        dtype = "float32"
    checkpoint = pooling.served(describe_target(model), model)
    checkpoint = replace(checkpoint, is_random=user_args.get("load_format") == "dummy")
    longest = pooling.longest(checkpoint, model.max_model_len)
    if "max_model_len" not in user_args and not checkpoint.task.generates:
        saved = sentence_modules.longest_text(model) or longest
        longest = min(longest, max([saved, *(environment.PREFILL_BUCKETS.get() or ())]))
    max_len, slots = sizing.first_sizes(user_args, longest)
    spec = Spec(
        framework="",
        model=checkpoint,
        dtype=dtype,
        max_len=max_len,
        slots=slots,
        tp=user_args.get("tensor_parallel_size", config.parallel_config.tensor_parallel_size),
        cpu=cpu,
        sampling=refusals.attempt(features.sampling_mode, overrides) or "exact",
        prefill_buckets=environment.PREFILL_BUCKETS.get(),
        decode_buckets=environment.DECODE_BUCKETS.get(),
        scoring_width=environment.SCORING_WIDTH.get() or 0,
        quantization=user_args.get("quantization") and (environment.QUANT_DTYPE.get() or "s8"),
        overrides=overrides,
        takes_media=not versions.IS_V0 and bool(model.is_multimodal_model),
        takes_prompt_embeds=bool(user_args.get("enable_prompt_embeds")),
    )
    spec = refusals.attempt(features.with_lora, spec, config, user_args) or spec
    if spec.takes_prompt_embeds and (versions.IS_V0 or not spec.task.generates):
        refusals.add(
            "--enable-prompt-embeds needs vLLM 0.13 or later, and a model that generates text."
        )
        spec = replace(spec, takes_prompt_embeds=False)
    if spec.takes_media:
        spec = replace(
            spec, model=for_processor(checkpoint, user_args.get("mm_processor_kwargs", {}))
        )
    if spec.task.generates and (suppressed := refusals.attempt(generation.suppressed, model)):
        spec = replace(spec, suppressed_tokens=suppressed.always)
    spec = refusals.attempt(features.with_cache_format, spec, user_args, model_dtype) or spec
    refusals.add(*flags.unsupported_for(spec, user_args, modalities_in(model)))
    refusals.attempt(formats.require_named, spec.model, user_args.get("stored_format"))
    if stored := spec.model.stored_format:
        logger.info("The weights are stored as %s, and are unpacked to %s.", stored["name"], dtype)
    return spec, longest


def _apply(spec: Spec, config: Any, user_args: Mapping[str, Any]) -> None:
    """Writes the Spec's sizes into vLLM's configuration, and selects our worker."""
    config.model_config.max_model_len = spec.max_len
    config.model_config.dtype = getattr(torch, spec.dtype)

    parallel = config.parallel_config
    if spec.stages:
        pipeline.keep_replicas_on_their_hosts(parallel)
        config.scheduler_config.scheduler_cls = "vllm_neuron.v1.scheduler.PipelineScheduler"
        config.scheduler_config.async_scheduling = False
    else:
        parallel.distributed_executor_backend = "uni"
    if parallel.worker_cls == "auto":
        parallel.worker_cls = f"vllm_neuron.{'v0' if versions.IS_V0 else 'v1'}.worker.NeuronWorker"

    paged_default = bool(spec.paging) and not versions.IS_V0
    kv = config.cache_config
    kv.block_size = spec.block_size
    kv.num_gpu_blocks_override = spec.num_blocks
    kv.enable_prefix_caching = user_args.get("enable_prefix_caching", paged_default)
    if hasattr(kv, "mamba_cache_mode"):  # The core keeps snapshots of states, and vLLM none.
        kv.mamba_block_size, kv.mamba_cache_mode = None, "none"
    # With a sliding window V0 would reuse blocks, which the graphs do not expect.
    kv.sliding_window = None
    if hasattr(kv, "prefix_cache_retention_interval"):
        # By default 0.35 caches few of a window's blocks, and a shared prefix then misses once.
        has_window = any(each.window for each in spec.cache_groups)
        interval = user_args.get("prefix_cache_retention_interval")
        # vLLM wants whole blocks, and the user may have left their size to us.
        interval = interval and -(-interval // spec.block_size) * spec.block_size
        kv.prefix_cache_retention_interval = interval if has_window else None

    is_chunked = step_tokens.is_chunked(spec, user_args)
    if versions.IS_V0:
        versions.fit_v0_scheduler(config, is_chunked)
    if not is_chunked and user_args.get("long_prefill_token_threshold"):
        raise UnsupportedError(
            "--long-prefill-token-threshold needs chunked prefill, which is off. Remove it."
        )
    budget, min_budget = step_tokens.budget(spec, user_args), step_tokens.fewest(spec, user_args)
    if budget != user_args.get("max_num_batched_tokens", budget):
        logger.info("max_num_batched_tokens is raised to %d, so that every step fits.", budget)
    versions.set_scheduler_limits(config.scheduler_config, spec, budget, is_chunked)
    if limit := user_args.get("max_num_scheduled_tokens"):
        config.scheduler_config.max_num_scheduled_tokens = min(max(limit, min_budget), budget)

    if not spec.task.generates and not versions.IS_V0:
        # A pooling request takes only one step, so there is nothing to overlap.
        config.scheduler_config.async_scheduling = False
    # Before 0.16, vLLM would refuse penalties and grammars with both drafts and async scheduling.
    overlaps_beside_drafts = spec.has_draft_head and versions.RELEASE >= (0, 16)
    if spec.speculation and not (versions.IS_V0 or overlaps_beside_drafts):
        if user_args.get("async_scheduling"):
            raise UnsupportedError(
                "Drafts are made from the last step's tokens, so --async-scheduling cannot go "
                "with this kind of speculation. Remove it."
            )
        config.scheduler_config.async_scheduling = False
