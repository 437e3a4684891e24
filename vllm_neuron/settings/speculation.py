"""Reads the settings of speculation, and decides whether it can run and whether it is fused."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.device.spec import Part, Spec, Speculation
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.protocol import NOTHING_TO_FUSE
from vllm_neuron.model.architecture import is_recurrent
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.weights import head_weights
from vllm_neuron.model.weights.files import Weights
from vllm_neuron.settings import cache, ignored_flags, memory_budget
from vllm_neuron.settings.checkpoint import download, read_checkpoint, read_config

logger = logging.getLogger(__name__)

_SPECULATIVE_KEYS = [
    *"method model num_speculative_tokens prompt_lookup_max prompt_lookup_min revision".split(),
    *ignored_flags.IDLE_SPECULATIVE_KEYS,
]
# An EAGLE head has one layer, or a few. A deeper draft is not downloaded just to be looked at.
_DEEPEST_EAGLE = 4


def with_method(user_args: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the user's speculative_config, with the method that its draft model needs."""
    config = dict(user_args["speculative_config"])
    if not config.get("method") and config.get("model") not in (None, "ngram", "[ngram]"):
        try:
            config["method"] = _method(str(config["model"]), config.get("revision"), user_args)
        except UnsupportedError:  # The draft is refused later, together with any other faults.
            config["method"] = "draft_model"
    if str(config.get("method")).endswith("mtp"):  # vLLM once had a name for each family's head.
        config["method"] = "mtp"
        config["num_speculative_tokens"] = config.get("num_speculative_tokens", 1)
    elif config.get("method") == "eagle3" and "num_speculative_tokens" not in config:
        # A head in the speculators format says how many drafts it was made for.
        with suppress(LookupError, TypeError, UnsupportedError):
            saved = read_config(config["model"], config.get("revision"), user_args.get("hf_token"))
            proposal = saved["speculators_config"]["proposal_methods"][0]
            config["num_speculative_tokens"] = proposal["speculative_tokens"]
    return config


def _method(path: str, revision: str | None, user_args: Mapping[str, Any]) -> str:
    """An EAGLE head has the config.json of a plain model, so its tensors must tell."""
    token = user_args.get("hf_token")
    config = read_config(path, revision, token)
    if "draft_vocab_size" in config:
        return "eagle3"
    if config.get("num_hidden_layers", _DEEPEST_EAGLE + 1) > _DEEPEST_EAGLE:
        return "draft_model"
    draft = download(Checkpoint(path, config, revision), user_args.get("download_dir"), token)
    modules = {name.removeprefix("model.").partition(".")[0] for name in Weights(draft.path)}
    return "eagle3" if "midlayer" in modules else "eagle" if "fc" in modules else "draft_model"


def read(spec: Spec, config: Any, user_args: Mapping[str, Any]) -> Spec:
    """Returns the Spec with its Speculation set, and without the overrides that describe it."""
    overrides, resolved = dict(spec.overrides), config.speculative_config
    eagle = overrides.pop("enable_eagle_speculation", False)
    length = overrides.pop("speculation_length", None)
    overrides.pop("trace_tokengen_model", None)  # NxDI no longer reads it, and derives its value.
    fused = overrides.pop("enable_fused_speculation", None)
    if resolved is None:
        if eagle or length or fused or overrides.get("is_eagle3"):
            raise UnsupportedError(
                "override_neuron_config has speculation keys. Pass --speculative-config too."
            )
        return replace(spec, overrides=overrides)
    asked = user_args.get("speculative_config") or {}
    _refuse_unsupported(spec, asked, length, resolved.num_speculative_tokens)
    method = asked.get("method") or resolved.method
    if overrides.pop("is_eagle3", False):
        method = "eagle3"
    elif eagle and method != "eagle3":
        method = "eagle"
    if (method == "eagle" and spec.lora) or (method in ("eagle", "eagle3") and fused is False):
        raise UnsupportedError(
            "EAGLE is one fused graph, and takes no LoRA. Use a draft model or ngram."
        )
    tokens = resolved.num_speculative_tokens
    if method in ("ngram", "[ngram]"):
        lookup = resolved.prompt_lookup_min, resolved.prompt_lookup_max
        speculation = Speculation("ngram", tokens, None, False, *lookup)
    else:
        # patches/arguments.py presents some methods to vLLM as ngram.
        path = asked.get("model") or (resolved.model if resolved.method != "ngram" else None)
        completed = {**asked, "method": method, "model": path, "num_speculative_tokens": tokens}
        speculation = with_weights(spec.model, completed, user_args)
    return replace(spec, speculation=speculation, overrides=overrides)


def with_weights(
    target: Checkpoint, asked: Mapping[str, Any], user_args: Mapping[str, Any]
) -> Speculation:
    """Describes a draft model or a head. ``asked`` has its method and its number of drafts."""
    method, path, tokens = asked["method"], asked.get("model"), asked["num_speculative_tokens"]
    if method == "mtp":
        if path not in (None, target.path):
            raise UnsupportedError(
                "An MTP head is read from the served checkpoint. Remove model from "
                "--speculative-config."
            )
        return Speculation(method, tokens)
    if method not in ("draft_model", "eagle", "eagle3"):
        raise UnsupportedError(
            f"The speculative method {method} is not supported on Neuron. "
            "Use draft_model, ngram, mtp, eagle or eagle3."
        )
    if not path:
        raise UnsupportedError(f"The method {method} needs a model in --speculative-config.")
    token = user_args.get("hf_token")
    draft = read_checkpoint(path, asked.get("revision"), target.trust_remote_code, token)
    sizes = target.config.get("vocab_size"), draft.config.get("vocab_size")
    if sizes[0] != sizes[1]:
        raise UnsupportedError(
            f"The draft model {path} has a vocabulary of {sizes[1]} tokens and the target "
            f"one of {sizes[0]}. Use a draft with the target's tokenizer."
        )
    if method == "draft_model":
        return Speculation(method, tokens, draft, is_draft_recurrent=is_recurrent(draft))
    has_own = method == "eagle3" and head_weights.has_embeddings(
        download(draft, user_args.get("download_dir"), token).path
    )
    return Speculation(method, tokens, draft, fused=True, has_own_embeddings=has_own)


def _refuse_unsupported(spec: Spec, asked: Mapping[str, Any], length: Any, tokens: int) -> None:
    problem = None
    if unknown := [key for key in asked if key not in _SPECULATIVE_KEYS and asked[key]]:
        problem = f"{unknown[0]} is not supported on Neuron; remove it"
    elif length not in (None, tokens, tokens + 1):
        problem = "the speculation_length override disagrees with it; remove the override"
    elif spec.scoring_width:
        problem = "its graph also scores prompts; unset VLLM_NEURON_SCORING_WIDTH"
    if problem:
        raise UnsupportedError(f"--speculative-config cannot be honoured: {problem}.")


def fused_if_possible(spec: Spec, user_args: Mapping[str, Any]) -> Spec:
    """Returns the Spec with fused speculation on, if that is possible and not turned off."""
    asked = user_args["override_neuron_config"].get("enable_fused_speculation")
    if not spec.speculation or spec.is_eagle or spec.asks_for_draft_head or asked is False:
        return spec
    fused = replace(spec, speculation=replace(spec.speculation, fused=True))
    part = fused.parts().get(Part.FUSED)
    obstacle = frameworks.get(spec.framework).why_not_fused(part) if part else NOTHING_TO_FUSE
    if not obstacle and not _has_room(fused, user_args):
        obstacle = "a fused graph's own copy of both models would not fit"
    if obstacle and asked:
        raise UnsupportedError(
            f"enable_fused_speculation cannot be honoured: {obstacle}. Remove it."
        )
    if obstacle and spec.speculation.draft:
        logger.info("The draft and the target run in turn, not fused: %s.", obstacle)
    return spec if obstacle else fused


def _has_room(fused: Spec, user_args: Mapping[str, Any]) -> bool:
    wanted = cache.with_default_slots(fused, user_args)
    return memory_budget.MemoryBudget(wanted, memory_budget.budget(fused, user_args)).fits(wanted)
