"""Chooses the framework that will run the model."""

from __future__ import annotations

import logging
from contextvars import ContextVar
from dataclasses import replace

from vllm_neuron import frameworks
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks import installed, remedies
from vllm_neuron.frameworks.registry import FRAMEWORKS, MAIN_SDK, STATIC
from vllm_neuron.machine import interpreter
from vllm_neuron.settings import environment, prebuilt
from vllm_neuron.towers.registry import modalities_of

logger = logging.getLogger(__name__)

# A plan is for another machine, which is taken to have the main SDK whatever is installed here.
is_planning = ContextVar("vllm_neuron_is_planning", default=False)


def _how_to_install() -> str:
    return (
        f"{remedies.install_sdk(environment.FRAMEWORK.get())}\n"
        "The Neuron packages on PyPI are placeholders. "
        "If the SDK has an environment of its own, name its python in VLLM_NEURON_PYTHON. "
        "To run with no Neuron package, set VLLM_NEURON_CPU_MODE=1."
    )


def candidates(model_impl: str | None = None) -> list[str]:
    """Returns the installed frameworks that the user's settings allow, best first."""
    named = environment.FRAMEWORK.get()
    if named and named not in FRAMEWORKS:
        raise UnsupportedError(
            f"VLLM_NEURON_FRAMEWORK={named} is unknown. It takes {', '.join(FRAMEWORKS)}. "
            + _how_to_install()
        )
    cpu_mode = environment.CPU_MODE.get()
    if cpu_mode or model_impl == "transformers":
        if named not in (None, STATIC):
            cause = "VLLM_NEURON_CPU_MODE=1" if cpu_mode else "--model-impl transformers"
            raise UnsupportedError(
                f"{cause} runs the {STATIC} framework, but VLLM_NEURON_FRAMEWORK is {named}. "
                "Unset one of them."
            )
        if cpu_mode:
            return [STATIC]
        named = STATIC
    built_by = prebuilt.framework()
    if named and built_by not in (None, named):
        raise UnsupportedError(
            f"NEURON_COMPILED_ARTIFACTS was built by {built_by}, not {named}. "
            "Use that framework, or name an empty folder to compile into."
        )
    named = named or built_by
    # With this value, vLLM forbids Hugging Face's model code, which the static framework runs.
    others = [name for name in FRAMEWORKS if name != STATIC or model_impl != "vllm"]
    if is_planning.get():
        return [named] if named else [name for name in others if FRAMEWORKS[name].sdk == MAIN_SDK]
    survey = installed.current()
    where = f" under {python} ({survey})" if (python := interpreter.chosen()) else ""
    if newer := survey.newer_stack():
        remedy = remedies.install_sdk()
        raise UnsupportedError(f"No Neuron framework is installed{where}: {newer}. {remedy}")
    if missing := [name for name in ("torch", "transformers") if name not in survey.versions]:
        raise UnsupportedError(
            f"{missing[0]} is not installed{where}. Install the Neuron SDK there."
        )
    usable = [name for name in survey.frameworks if name in ([named] if named else others)]
    if not usable:
        what = f"The framework {named} is not" if named else "No Neuron framework is"
        raise UnsupportedError(f"{what} installed{where}. {_how_to_install()}")
    if conflict := survey.conflict():
        raise UnsupportedError(f"{conflict}{where}. {installed.SEPARATE_ENVIRONMENT_HINT}")
    if not (
        with_this_transformers := [each for each in usable if each in survey.usable_frameworks]
    ):
        raise UnsupportedError(
            f"{usable[0]} needs transformers 4, and {survey.versions['transformers']} is "
            f"installed{where}. {installed.SEPARATE_ENVIRONMENT_HINT}"
        )
    return with_this_transformers


def choose(spec: Spec, names: list[str]) -> Spec:
    """Returns ``spec`` with the first framework in ``names`` that can run it correctly."""
    objections: list[str] = []
    for name in names:
        candidate = replace(spec, framework=name)
        objection = why_unsupported(candidate)
        if objection is None:
            if objections:
                logger.info("Choosing %s. %s", name, " ".join(objections))
            return candidate
        objections.append(f"{name} cannot run {spec.model.path}: {objection}.")
    if STATIC in names:  # That an AWS library lacks the model altogether is then beside the point.
        objections = [each for each in objections if "it has no text model" not in each]
    else:
        objections.append(f"Try VLLM_NEURON_FRAMEWORK={STATIC}, which runs most architectures.")
    raise UnsupportedError(" ".join(objections))


def why_unsupported(spec: Spec) -> str | None:
    """Returns why the Spec's framework cannot run the model or its draft, or None if it can."""
    if spec.stages and spec.framework != STATIC:
        return "it cannot split a model into a pipeline's stages"
    if spec.offload_bytes and spec.framework != STATIC:
        return "it cannot copy its cache to the host; remove --kv-offloading-size"
    if spec.takes_prompt_embeds and spec.framework != STATIC:
        return "it takes no prompt embeddings"
    if spec.takes_media and spec.framework != STATIC:
        if modalities_of(spec.model) == ["audio"]:
            return "it takes no audio"
        return "it takes no images"
    if spec.speculation and spec.framework != STATIC:
        if spec.asks_for_draft_head:
            return "it runs no MTP head"
        if spec.is_eagle and spec.lora:
            return "its EAGLE is one fused graph, and takes no LoRA"
        if spec.is_eagle and "speculators_model_type" in spec.draft.config:
            return "it cannot read an EAGLE-3 head in the speculators format"
    framework = frameworks.get(spec.framework)
    objection = framework.why_unsupported(spec.target)
    has_draft = spec.has_draft_model
    if not objection and has_draft and (of_draft := framework.why_unsupported(spec.for_draft())):
        return f"for the draft {spec.draft.path}, {of_draft}"
    return objection
