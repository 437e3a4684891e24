"""Says why a Spec has its framework, cache and sizes, for the summary in the start-up log."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.compat import versions
from vllm_neuron.device.spec import Spec
from vllm_neuron.settings import aws_plugin, cache, environment, framework, paging, prebuilt
from vllm_neuron.settings.sizing import Decision

# This key of additional_config carries the reasons to the worker's process.
KEY = "neuron_reasons"


def explain(
    wanted: Spec, decision: Decision, user_args: Mapping[str, Any], names: list[str], longest: int
) -> dict[str, str]:
    """Returns a phrase for each choice that turned the Spec ``wanted`` into the decision's.

    ``names`` are the frameworks that could be chosen, and ``longest`` is the model's own limit.
    """
    sized, is_prebuilt = decision.spec, prebuilt.framework() is not None
    chosen = "as in NEURON_COMPILED_ARTIFACTS" if is_prebuilt else "as you set"
    reasons = {
        "framework": chosen if is_prebuilt else _framework(wanted, decision, user_args, names),
        "cores": chosen if "tensor_parallel_size" in user_args else "the default",
        "cache": _cache(sized, user_args, chosen),
    }
    if "max_model_len" in user_args:
        reasons["length"] = chosen
    elif why := decision.why_not_longer:
        reasons["length"] = f"{why}; the model takes {longest}, and --max-model-len chooses"
    else:
        reasons["length"] = "all that the model takes"
    if "max_num_seqs" in user_args:
        reasons["sequences"] = chosen
    else:
        usual = cache.with_default_slots(replace(sized, slots=wanted.slots), user_args).slots
        why = "cut to fit in memory" if sized.slots < usual else "the default"
        why = "as many as fit at a usual length" if sized.slots > usual else why
        reasons["sequences"] = f"{why}; --max-num-seqs chooses"
    return reasons


def _framework(
    wanted: Spec, decision: Decision, user_args: Mapping[str, Any], names: list[str]
) -> str:
    sized = decision.spec
    if sized.cpu:
        return "because VLLM_NEURON_CPU_MODE is set"
    if environment.FRAMEWORK.get():
        return "because VLLM_NEURON_FRAMEWORK names it"
    if user_args.get("model_impl") == "transformers":
        return "because of --model-impl transformers"
    if decision.why_static:
        return f"because {decision.why_static}"
    wanted = replace(wanted, quantization=sized.quantization)
    objections = {
        name: framework.why_unsupported(replace(wanted, framework=name))
        for name in names[: names.index(sized.framework)]
    }
    if not all(objections.values()):
        return "because override_neuron_config has settings that only it takes"
    if objections:
        causes = (f"{name} cannot run this ({objection})" for name, objection in objections.items())
        return "because " + " and ".join(causes)
    if not names[1:]:
        return "the only one that can be used"
    if user_args.get(aws_plugin.HAS_LIBRARY_KEYS):
        return "the first choice of those installed, for which override_neuron_config is written"
    return "the first choice of those installed, and no other is clearly better here"


def _cache(spec: Spec, user_args: Mapping[str, Any], chosen: str) -> str:
    if spec.paging:
        if "num_gpu_blocks_override" in user_args:
            return chosen
        return paging.why_this_size(spec, user_args)
    if user_args.get("enable_prefix_caching") is False:
        return f"because prefix caching is off, {chosen}"
    if objection := frameworks.describe(spec).why_no_paging:
        return f"because {objection}"
    if versions.IS_V0:
        return "the default on vLLM 0.9.2; --enable-prefix-caching chooses a paged one"
    return "because --block-size does not suit a paged one"
