"""Decides whether a model generates, embeds or classifies, and how it pools a prompt."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vllm_neuron.compat import versions
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model import activations
from vllm_neuron.model.architecture import shared_meta_model
from vllm_neuron.model.checkpoint import Checkpoint, Task
from vllm_neuron.model.config import load_config
from vllm_neuron.settings import sentence_modules, sentence_support
from vllm_neuron.settings.checkpoint import tokenizer_of

_METHODS = "cls", "last", "mean"
_HEADS = {"ForSequenceClassification": "sequence", "ForTokenClassification": "token"}
_OTHER_HEADS = "Classification", "RewardModel"
# vLLM's names for the ways to make labels of tokens: the second's logit less the first's, or one
# label for each.
_DIFFERENCE, _EACH = "from_2_way_softmax", "no_post_processing"
# With these settings, a model's logits are not simply the product with its output head.
_LOGIT_CHANGES = "final_logit_softcapping", "logit_scale", "logits_scaling"


def expected(checkpoint: Checkpoint) -> Checkpoint:
    """Returns the Checkpoint with the task that vLLM would serve it for, judging by its files."""
    if head := _head(checkpoint):
        return _with_head(checkpoint, head)
    classes = checkpoint.config.get("architectures") or ()
    pools = [each.endswith(("Model", "MaskedLM")) and "LMHead" not in each for each in classes]
    has_stages = Path(checkpoint.path, "modules.json").is_file()
    embeds = has_stages or (any(pools) and not checkpoint.whole_config)
    return replace(checkpoint, pooling="mean" if embeds else None)


def served(checkpoint: Checkpoint, model_config: Any) -> Checkpoint:
    """Returns the Checkpoint with the task that vLLM has chosen from its files and the flags."""
    if model_config.runner_type == "generate":
        return checkpoint
    task = getattr(model_config, "convert_type", None) or getattr(model_config, "task", None)
    if model_config.runner_type != "pooling" or task not in ("embed", "classify", "score", "none"):
        raise UnsupportedError(
            f"This backend generates, embeds, classifies and scores, and lacks the task {task}, "
            "so choose one of those or use another backend."
        )
    head = _head(checkpoint)
    if not head and task in ("embed", "none"):
        sentence_support.require_applied(model_config, classifies=False)
        return replace(checkpoint, pooling=_method(model_config))
    if versions.IS_V0:
        raise UnsupportedError(
            "This backend does not classify or rerank on vLLM 0.9.2, so use vLLM 0.13 or later."
        )
    if task == "embed":
        raise UnsupportedError(f"{checkpoint.path} is a classifier, so remove --convert embed.")
    activation(checkpoint, model_config)
    if checkpoint.config.get("classifier_from_token"):
        tokens = _label_tokens(checkpoint, model_config)
        return replace(checkpoint, pooling=_method(model_config), label_tokens=tokens)
    if not head:
        raise UnsupportedError(
            f"{checkpoint.path} has no classifier's head, so name the tokens that stand for its "
            "labels as classifier_from_token in --hf-overrides (docs/pooling.md)."
        )
    sentence_support.require_applied(model_config, classifies=True)
    _require_own_pooling(checkpoint, model_config)
    return _with_head(checkpoint, head)


def activation(checkpoint: Checkpoint, model_config: Any) -> activations.Activation:
    """Returns what turns a classifier's logits into its scores."""
    # With classifier_from_token, the user has described the whole head.
    is_saved = not checkpoint.config.get("classifier_from_token")
    is_replaced = activations.OLD_KEY in (model_config.hf_overrides or {})
    name = sentence_modules.settings(model_config).get("activation_fn") if is_saved else None
    if name and not is_replaced:
        return activations.named(name)
    return activations.of_classifier(checkpoint.config)


def longest(checkpoint: Checkpoint, limit: int) -> int:
    """Returns ``limit``, or less for a pooling model that has no position for so many tokens."""
    if checkpoint.task.generates:
        return limit
    for name, table in shared_meta_model(checkpoint).named_modules():
        if name.endswith("position_embeddings") and isinstance(table, torch.nn.Embedding):
            # RoBERTa and its kin number their positions from just after the padding token's id.
            first = 0 if table.padding_idx is None else table.padding_idx + 1
            limit = min(limit, table.num_embeddings - first)
    return limit


def subtracts_labels(checkpoint: Checkpoint) -> bool:
    """Whether two label tokens make one score, which is the difference of their logits."""
    config = checkpoint.config
    return bool(config.get("is_original_qwen3_reranker")) or config.get("method") == _DIFFERENCE


def has_one_label(checkpoint: Checkpoint) -> bool:
    """Whether the model gives one number for a prompt, as the score of a pair must be."""
    if checkpoint.label_tokens:
        return subtracts_labels(checkpoint) or len(checkpoint.label_tokens) == 1
    return checkpoint.task is Task.CLASSIFY and load_config(checkpoint).num_labels == 1


def _head(checkpoint: Checkpoint) -> str | None:
    for name in (checkpoint.whole_config or checkpoint.config).get("architectures") or ():
        for suffix, head in _HEADS.items():
            if name.endswith(suffix):
                return head
        if name.endswith(_OTHER_HEADS):
            raise UnsupportedError(
                f"This backend lacks the head of {name}, so use a checkpoint whose class ends in "
                f"{' or '.join(_HEADS)}."
            )
    return None


def _with_head(checkpoint: Checkpoint, head: str) -> Checkpoint:
    if checkpoint.whole_config:
        raise UnsupportedError(
            f"{checkpoint.path} is a multimodal classifier, whose head this backend does not read, "
            "so use a classifier of text alone."
        )
    return replace(checkpoint, pooling="own", classifier=head)


def _require_own_pooling(checkpoint: Checkpoint, model_config: Any) -> None:
    """Refuses whatever asks for more than the classifier's own code computes."""
    pooler = model_config.pooler_config
    asked = {getattr(pooler, f"{kind}pooling_type", None) for kind in ("", "seq_", "tok_")}
    if checkpoint.config.keys() & {"classifier_pooling", "pooling"}:  # vLLM may have copied it.
        asked.discard("MEAN")
    if other := asked & {"MEAN", "STEP"}:
        raise UnsupportedError(
            f"A classifier pools as its own code does, so remove the pooling type {other.pop()} "
            "from --pooler-config."
        )


def _method(model_config: Any) -> str:
    pooler = model_config.pooler_config
    chosen = getattr(pooler, "seq_pooling_type", None) or pooler.pooling_type
    if not chosen:  # vLLM 0.9.2 leaves the default to each of its model classes.
        chosen = "cls" if "bert" in model_config.hf_config.model_type else "last"
    if chosen.lower() not in _METHODS:
        remedy = "Use CLS, MEAN or LAST."
        raise UnsupportedError(f"The pooling type {chosen} is not supported. {remedy}")
    return str(chosen).lower()


def _label_tokens(checkpoint: Checkpoint, model_config: Any) -> list[int]:
    config, loaded = checkpoint.config, load_config(checkpoint)
    names = config["classifier_from_token"]
    if not (len(names) == 2 if subtracts_labels(checkpoint) else config.get("method") == _EACH):
        raise UnsupportedError(
            f"classifier_from_token needs a method, so add {_DIFFERENCE} for two tokens, or "
            f"{_EACH}, to --hf-overrides (docs/pooling.md)."
        )
    for key in _LOGIT_CHANGES:
        if getattr(loaded, key, None) not in (None, 1):
            raise UnsupportedError(
                f"classifier_from_token would ignore this model's {key}, so serve it for "
                "generation and ask for the tokens' logprobs."
            )
    vocabulary = tokenizer_of(model_config).get_vocab()
    for name in names:
        if name not in vocabulary:
            raise UnsupportedError(
                f"classifier_from_token names {name!r}, which is not one token of this model, so "
                "spell it as the tokenizer's vocabulary does."
            )
    return [vocabulary[name] for name in names]
