"""Tells from a draft model's files which method of speculation it is for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.weights.files import Weights
from vllm_neuron.settings.checkpoint import download, read_config

# An EAGLE head has one layer, or a few. A deeper draft is not downloaded just to be looked at.
_DEEPEST_EAGLE = 4


def completed(user_args: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the user's speculative_config, with the method that its draft model needs."""
    config = dict(user_args["speculative_config"])
    if not config.get("method") and config.get("model") not in (None, "ngram", "[ngram]"):
        try:
            config["method"] = _method(str(config["model"]), config.get("revision"), user_args)
        except UnsupportedError:  # The draft is refused later, together with any other faults.
            config["method"] = "draft_model"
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
