"""Names a model and what it is used for. This module needs neither torch nor NumPy."""

from __future__ import annotations

import json
import weakref
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

_texts: dict[int, str] = {}  # Kept apart, since a build's key and the child get all of its fields.


class Task(Enum):
    """What a model is served for. The values are vLLM's names for its tasks."""

    GENERATE = "generate"
    EMBED = "embed"
    CLASSIFY = "classify"
    TOKEN_CLASSIFY = "token_classify"

    @property
    def generates(self) -> bool:
        """Whether the model generates tokens.

        A model that does not generate has no output head and no cache, and sees each prompt once.
        """
        return self is Task.GENERATE


@dataclass(frozen=True)
class Checkpoint:
    path: str  # This is a hub id until the worker has downloaded the model, and then a folder.
    # The text decoder's part of config.json, with the user's hf_overrides. It never says how the
    # weights are stored, so a quantized checkpoint has the same one as its float model.
    config: dict[str, Any]
    revision: str | None = None
    trust_remote_code: bool = False
    # How a prompt is pooled: "cls", "last", "mean", or "own" if the classifier's head does it.
    pooling: str | None = None
    # The whole config.json of a multimodal checkpoint, with the user's hf_overrides.
    whole_config: dict[str, Any] | None = None
    # How quantized weights are stored, as the fields of ``StoredFormat`` in formats.py.
    stored_format: dict[str, Any] | None = None
    classifier: str | None = None  # What the model's own head labels: "sequence" or "token".
    # The tokens whose logits stand for the labels, if a language model serves as a classifier.
    label_tokens: list[int] | None = None
    is_random: bool = False  # Whether random weights take the place of any that it has.

    @property
    def is_plain(self) -> bool:
        """Whether the files hold only the decoder, in floats, so that any library can read them."""
        return self.whole_config is None and self.stored_format is None and not self.is_random

    @property
    def task(self) -> Task:
        if not self.pooling:
            return Task.GENERATE
        if self.classifier == "token":
            return Task.TOKEN_CLASSIFY
        return Task.CLASSIFY if self.classifier or self.label_tokens else Task.EMBED

    @property
    def encoder_positions(self) -> int:
        """How many of an encoder's vectors the decoder attends to, or 0 if it stands alone."""
        is_whisper = self.config.get("model_type") == "whisper"
        return int(self.config.get("max_source_positions", 1500)) if is_whisper else 0

    def as_json(self) -> str:
        """Returns its fields as one text, by which caches know it. It is made only once."""
        if id(self) not in _texts:
            _texts[id(self)] = json.dumps(vars(self), default=str)
            weakref.finalize(self, _texts.pop, id(self))
        return _texts[id(self)]

    def own_code(self) -> list[Path]:
        """The Python files that the checkpoint brings, if transformers may run them."""
        is_used = self.trust_remote_code and "auto_map" in self.config
        return sorted(Path(self.path).glob("*.py")) if is_used else []


@dataclass(frozen=True)
class DraftHead:
    """A layer that drafts from the target's hidden states, and is built into its static graphs."""

    draft: Checkpoint | None = None  # That of an EAGLE-3 head. An MTP head lies in the target's.
    has_embeddings: bool = False  # Otherwise it uses the target's.

    @property
    def method(self) -> str:
        return "eagle3" if self.draft else "mtp"
