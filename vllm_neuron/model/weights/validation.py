"""Compares the tensors of a checkpoint with those of the model that its config.json describes."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from vllm_neuron.errors import UnsupportedError
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config
from vllm_neuron.model.text_config import decoder_config, without_thinker
from vllm_neuron.model.weights.files import Tensors, is_harmless

_NUMBERED = re.compile(r"(.+?)\.(\d+)\.")
_OLD_SPELLINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_ROWS_AT_ONCE = 4096


def layouts(model: Any, loads_with_transformers_5: bool) -> list[Tensors]:
    """Returns each set of names and shapes under which the model's tensors can be read.

    transformers 5 renames some tensors and merges experts while it loads, and undoes that when it
    saves. It can read both layouts. AWS's libraries and transformers 4 read only the saved one.
    """
    in_memory = model.state_dict(keep_vars=True)
    if transformers.__version__.startswith("4."):
        return [in_memory]
    from transformers.core_model_loading import revert_weight_conversion

    saved = revert_weight_conversion(model, dict(in_memory))
    return [saved, in_memory] if loads_with_transformers_5 else [saved]


def converts_on_load(model: Any) -> bool:
    """Whether the model's own code may rename tensors, so that their names cannot be foreseen."""
    loader = type(model).from_pretrained.__func__
    return loader is not transformers.PreTrainedModel.from_pretrained.__func__ or any(
        module._load_state_dict_pre_hooks for module in model.modules()
    )


def respelled(name: str) -> str:
    """Returns a tensor's name with the spellings of the first BERT checkpoints updated."""
    for old, new in _OLD_SPELLINGS.items():
        name = name.replace(old, new)
    return name


def is_quantized(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.dtype.itemsize < 2


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def unknown_packing(name: str, tensor: torch.Tensor, path: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is stored as {dtype_name(tensor)} in {path}, and not in a format of "
        "docs/checkpoints.md that its config.json declares, so use the float checkpoint or "
        "another quantization of it."
    )


class Comparison:
    """Matches the ``stored`` tensors of a checkpoint with the ``wanted`` tensors of a model.

    It compares names, shapes and types, and reads values only where one weight is stored twice.
    Tensors that are the same object in ``wanted`` are tied, so the checkpoint needs only one of
    their names. The names in ``optional`` may be missing.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        wanted: Tensors,
        stored: Tensors,
        optional: Collection[str] = (),
    ) -> None:
        self._checkpoint, self._model, self._stored = checkpoint, model, stored
        self._prefixes = f"{model.base_model_prefix}.", "model."
        self._buffers = {self._normalized(name) for name, _ in model.named_buffers()}
        by_name = {self._normalized(name): tensor for name, tensor in wanted.items()} | dict(wanted)
        # For each stored name that the model has a place for, the tensor that it expects there.
        self._pairs: dict[str, torch.Tensor] = {}
        for name in stored:
            if (expected := by_name.get(name, by_name.get(self._normalized(name)))) is not None:
                self._pairs[name] = expected
        matched = set(map(id, self._pairs.values()))
        absent = (name for name, tensor in wanted.items() if id(tensor) not in matched)
        self.missing = [n for n in absent if n not in optional and not self._is_computed(n)]

    def require_match(self, path: str | None = None) -> None:
        """Raises UnsupportedError unless the stored tensors are those that the model needs.

        The messages name ``path``, which defaults to the checkpoint's own folder.
        """
        path = path or self._checkpoint.path
        unpaired = (name for name in self._stored if name not in self._pairs)
        unused = [name for name in unpaired if not self.is_spare(name)]
        self._refuse_quantized(path, unused)
        if self.missing:
            instead = f" It holds {unused[0]}, which the model has no place for." if unused else ""
            raise UnsupportedError(
                f"{path} lacks {len(self.missing)} of the model's weights, such as "
                f"{self.missing[0]}.{instead} Use a whole checkpoint, as save_pretrained writes "
                "it by default, with its own config.json."
            )
        if unused:
            raise UnsupportedError(
                f"{path} holds {unused[0]}, which the model in its config.json has no place for "
                f"({len(unused)} such in all). Without it the answers may be wrong. Use the "
                "config.json that the weights were saved with, pass --trust-remote-code if the "
                "model has its own code, or remove the tensor if you know that it is not needed."
            )
        for name, expected in self._pairs.items():
            if (shape := self._stored[name].shape) != expected.shape:
                raise UnsupportedError(
                    f"{name} is {list(shape)} in {path}, and its config.json makes it "
                    f"{list(expected.shape)}. Use the files of one revision."
                )
        self._refuse_unequal_copies(path)

    def _refuse_quantized(self, path: str, unused: list[str]) -> None:
        floats = [name for name, expected in self._pairs.items() if not is_quantized(expected)]
        floats = [name for name in floats if not self._is_computed(name)]
        # A quantized checkpoint may store packed weights under new names, which then count as
        # unused.
        for name in *floats, *(unused if self.missing else ()):
            if is_quantized(tensor := self._stored[name]):
                raise unknown_packing(name, tensor, path)

    def _refuse_unequal_copies(self, path: str) -> None:
        """Refuses tied tensors that differ, since the frameworks do not all keep the same one."""
        copies = defaultdict(list)
        for name, expected in self._pairs.items():
            copies[id(expected)].append(name)
        for first, *others in copies.values():
            for other in others:
                if not _are_equal(self._stored[first], self._stored[other]):
                    raise UnsupportedError(
                        f"{first} and {other} differ in {path}, but its config.json makes them "
                        "one weight, so one would be ignored. If the head was trained apart from "
                        """the embedding, pass --hf-overrides '{"tie_word_embeddings": false}'."""
                    )

    def _normalized(self, name: str) -> str:
        """Returns a name without the base model's prefix, and with old spellings updated.

        A checkpoint of the base model alone has no prefix on its names.
        """
        for prefix in self._prefixes:
            name = name.removeprefix(prefix)
        return respelled(name)

    def _is_computed(self, name: str) -> bool:
        """Whether this is a buffer that the model fills by itself."""
        return self._normalized(name) in self._buffers and (
            is_harmless(name) or self._is_listed(name, "_keys_to_ignore_on_load_missing")
        )

    def is_spare(self, name: str) -> bool:
        """Whether the model gives the same answers without this tensor."""
        return (
            is_harmless(name)
            or self._normalized(name) in self._buffers
            or self._is_listed(name, "_keys_to_ignore_on_load_unexpected")
            or (not self._checkpoint.task.generates and self._is_head(name))
            or self._is_spare_layer(name)
        )

    def _is_listed(self, name: str, attribute: str) -> bool:
        """Whether the name matches one of the patterns that the model lists in ``attribute``."""
        return any(re.search(each, name) for each in getattr(self._model, attribute, None) or ())

    def _is_head(self, name: str) -> bool:
        """Whether the tensor belongs to an output head, which an embedding model does not use.

        Embeddings come from the base model, so whatever was saved outside it counts as a head.
        """
        is_beside = not name.startswith(self._prefixes) and all(
            each.startswith(self._prefixes) for each in self._pairs
        )
        return is_beside or self._normalized(name).startswith(("pooler.", "lm_head.", "cls."))

    def _is_spare_layer(self, name: str) -> bool:
        """Whether the tensor is in a layer that the model is meant to leave out.

        Either the user lowered the number of layers, or the layer is for multi-token prediction.
        """
        config = self._model.config
        numbered = _NUMBERED.match(name)
        count = getattr(config, "num_hidden_layers", None)
        if not numbered or count is None or int(numbered[2]) < count:
            return False
        saved_count, file = count, Path(self._checkpoint.path, "config.json")
        if file.is_file():
            saved = json.loads(file.read_bytes())
            if self._checkpoint.whole_config:
                saved = decoder_config(without_thinker(saved), self._checkpoint.path) or saved
            saved = self._checkpoint.config | saved
            saved_count = load_config(replace(self._checkpoint, config=saved)).num_hidden_layers
        predictors = self._checkpoint.config.get("num_nextn_predict_layers") or 0
        return bool(int(numbered[2]) < saved_count + predictors)


def compare(checkpoint: Checkpoint, model: Any, stored: Tensors, reads_both: bool) -> Comparison:
    """Compares the checkpoint with the model, under the layout that leaves the fewest missing.

    ``reads_both`` says that transformers 5 will load the weights, and so can read either layout.
    """
    comparisons = (Comparison(checkpoint, model, t, stored) for t in layouts(model, reads_both))
    return min(comparisons, key=lambda each: len(each.missing))


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors are equal up to rounding, since their precision may differ."""
    if first.is_meta or second.is_meta:  # A quantizer has rounded one copy of a tied weight.
        return True
    if first.dtype == second.dtype and torch.equal(first, second):
        return True
    pieces = (torch.atleast_1d(each).split(_ROWS_AT_ONCE) for each in (first, second))
    return all(
        torch.allclose(one.float(), other.float(), rtol=2**-7, atol=1e-6, equal_nan=True)
        for one, other in zip(*pieces, strict=True)
    )
