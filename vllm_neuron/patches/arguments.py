"""Records which engine arguments the user chose.

The platform gets only the finished VllmConfig, in which a choice looks the same as a default.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from vllm_neuron.compat import versions
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.patches import defaults, refusals, shutdown, streaming
from vllm_neuron.patches.wrapping import around, needed_by, set_to
from vllm_neuron.settings import flags, ignored_flags, overrides, pipeline, resolve

_given: ContextVar[dict[str, Any] | None] = ContextVar("vllm_neuron_given", default=None)


def given_for(config: Any) -> dict[str, Any]:
    """Returns the user's engine arguments.

    If the VllmConfig was built without EngineArgs, every value that we read counts as chosen.
    """
    if (given := _given.get()) is not None:
        return given
    model, scheduler, cache = config.model_config, config.scheduler_config, config.cache_config
    values = {
        "additional_config": config.additional_config,
        "override_neuron_config": getattr(model, "override_neuron_config", None),
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization,
        "max_model_len": model.max_model_len,
        "max_num_seqs": scheduler.max_num_seqs,
        "enable_prefix_caching": bool(cache.enable_prefix_caching),
        "gpu_memory_utilization": cache.gpu_memory_utilization,
        "kv_cache_dtype": cache.cache_dtype,
        "num_gpu_blocks_override": cache.num_gpu_blocks_override,
        "kv_transfer_config": config.kv_transfer_config,
    }
    if config.parallel_config.pipeline_parallel_size > 1:
        raise UnsupportedError("Make a pipeline's VllmConfig with EngineArgs.create_engine_config.")
    return resolve.prepare({name: value for name, value in values.items() if value is not None})


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def install() -> None:
    from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs

    @around(EngineArgs, "create_engine_config")
    def _(original: Any, args: Any, *rest: Any, **options: Any) -> Any:
        if isinstance(args, AsyncEngineArgs):  # Offline use skips the slow import of the routes.
            _patch_server()

        def create(args: Any) -> Any:
            flags.refuse_object_store(str(args.model))
            chosen = _chosen(args)
            changed = {name: each for name, each in chosen.items() if each != _default(args, name)}
            ignored = ignored_flags.announce(changed)
            args = _without(args, ignored_flags.among(chosen))
            given = resolve.prepare(_chosen(args))
            given["lora_modules"] = getattr(args, "lora_modules", {})  # spellings.py has added it.
            args = _for_vllm(args, given)
            args.additional_config[ignored_flags.KEY] = ignored
            with set_to(_given, given):
                return original(args, *rest, **options)

        if not (refused := flags.unsupported(_chosen(args))):
            return create(args)
        causes = list(dict.fromkeys(refused.values()))
        try:  # The user should also hear now of whatever would be refused without those flags.
            create(_without(args, refused))
        except Exception as error:
            causes += refusals.causes_of(error)
        raise UnsupportedError(*causes)


def given_so_far() -> dict[str, Any]:
    """Returns the user's own arguments, while vLLM makes the engine's configuration."""
    return _given.get(None) or {}


def _patch_server() -> None:
    streaming.install()
    shutdown.install()
    if not versions.IS_V0:
        from vllm_neuron.patches import routes, v1_failures

        routes.install()
        v1_failures.raise_causes()


def _chosen(args: Any) -> dict[str, Any]:
    chosen = {}
    for field in dataclasses.fields(args):
        value = getattr(args, field.name)
        # A default may be wrapped in a pydantic field.
        default = getattr(field.default, "default", field.default)
        is_default = defaults.is_marked(value) if field.name in defaults.NAMES else value == default
        if value is not None and not is_default and value not in ({}, []):
            chosen[field.name] = value
    return chosen


def _default(args: Any, name: str) -> Any:
    field = args.__dataclass_fields__[name]
    return field.default_factory() if field.default is dataclasses.MISSING else field.default


def _without(args: Any, names: Iterable[str]) -> Any:
    args = copy.copy(args)
    for name in names:
        setattr(args, name, _default(args, name))
    return args


def _for_vllm(args: Any, given: dict[str, Any]) -> Any:
    """Returns a copy of the arguments without those that vLLM would refuse before it asks us."""
    args = copy.copy(args)
    for name in defaults.NAMES:
        setattr(args, name, defaults.unmarked(getattr(args, name)))
    for name in overrides.AS_FLAGS.values():
        if name in given:
            setattr(args, name, given[name])
    args.additional_config = dict(args.additional_config or {})
    args.additional_config.pop(resolve.SPEC_KEY, None)
    args.distributed_executor_backend = pipeline.executor(given)
    if pipeline.hides_tensor_parallelism(given):
        args.tensor_parallel_size = 1
    if pipeline.count(given) > 1:
        args.async_scheduling = False
    if getattr(args, "device", None) == "neuron":
        args.device = "auto"
    args.quantization = None  # Only 0.9.2 knows the method neuron_quant.
    # vLLM would check this against a max_model_len that we have yet to lower.
    args.max_num_batched_tokens = None
    args.model_impl = "auto"
    args.enable_sleep_mode = False  # vLLM allows it only on a GPU, and we can always sleep.
    if versions.IS_V0:
        # This release refuses these flags for a text model, which is how it sees every model.
        args.limit_mm_per_prompt, args.mm_processor_kwargs = {}, None
        args.disable_mm_preprocessor_cache = False
    if hasattr(args, "swap_space"):
        # Nothing is swapped, but vLLM would check that the host has this much for every core.
        args.swap_space = 0
    if args.speculative_config:
        args.speculative_config = _speculative_config(dict(given["speculative_config"]))
    elif not versions.IS_V0 and args.async_scheduling is None:
        args.async_scheduling = True  # It is off by default in 0.13.
    return args


def _speculative_config(config: dict[str, Any]) -> dict[str, Any]:
    """Presents some methods as n-grams, for which vLLM's scheduler does nothing but expect drafts.

    Releases 0.13 and 0.14 refuse draft models. For a draft head, vLLM would look for a model class
    of its own, and cache fewer blocks because its heads read one token ahead.
    """
    method = config.get("method")
    is_refused = method == "draft_model" and (0, 13) <= versions.RELEASE < (0, 15)
    if is_refused or method == "mtp" or (method == "eagle3" and not versions.IS_V0):
        return {"method": "ngram", "num_speculative_tokens": config.get("num_speculative_tokens")}
    return {k: v for k, v in config.items() if k not in ignored_flags.IDLE_SPECULATIVE_KEYS}
