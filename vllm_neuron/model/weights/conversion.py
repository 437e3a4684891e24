"""Renames and merges stored tensors as transformers 5 does while it loads, but one at a time."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import transformers
from torch import Tensor

from vllm_neuron.model.weights.lazy import Joined, Lazy, Stacked

# The stored tensors that make up one of the model's, by the pattern that their names matched.
_Sources = dict[str, list[Lazy]]


def converted(model: Any, stored: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Returns the tensors under the model's names. One that has no place keeps its stored name."""
    if transformers.__version__.startswith("4."):
        return dict(stored)
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    wanted, prefix = model.state_dict(), model.base_model_prefix
    result: dict[str, Lazy] = {}
    gathered: dict[str, _Sources] = defaultdict(lambda: defaultdict(list))
    for name in sorted(stored, key=loading.dot_natural_key):  # Expert 10 must follow expert 9.
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, wanted)
        if target not in wanted:
            result.setdefault(name, stored[name])
        elif pattern is None:
            result[target] = stored[name]
        else:
            gathered[target][pattern].append(stored[name])
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    for target, sources in gathered.items():
        rule = by_pattern[next(iter(sources))]
        steps = [(type(step), getattr(step, "dim", None)) for step in rule.operations]
        stacking = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
        if steps == stacking or (steps == stacking[:1] and len(sources) == 1):
            # Experts are most of a model, and transformers would copy a layer's twice over.
            kinds = [sources[each] for each in rule.source_patterns if each in sources]
            result[target] = Joined([Stacked(each, target) for each in kinds], 1, target)
        else:
            result |= _Conversion(model, rule, target, sources).results()
    return result


def renamer(model: Any) -> Callable[[str], str]:
    """Returns what gives a stored tensor its name in the model, if its values load unchanged."""
    if transformers.__version__.startswith("4."):
        return lambda name: name
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    return lambda name: loading.rename_source_key(name, renamings, [])[0]


class _Conversion:
    """One application of one of transformers' own converters."""

    def __init__(self, model: Any, rule: Any, target: str, sources: _Sources) -> None:
        self._model, self._rule, self._target, self._sources = model, rule, target, sources

    def results(self) -> dict[str, Lazy]:
        shapes = self.run(lambda source: source.header().to("meta"))
        return {name: _Converted(self, name, tuple(each.shape)) for name, each in shapes.items()}

    def run(self, read: Callable[[Lazy], Tensor]) -> dict[str, Tensor]:
        rule = copy.deepcopy(self._rule)  # A converter keeps the tensors that it is given.
        for pattern, sources in self._sources.items():
            for source in sources:
                rule.add_tensor(self._target, pattern, pattern, read(source))
        made = rule.convert(self._target, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


class _Converted(Lazy):
    def __init__(self, conversion: _Conversion, name: str, shape: tuple[int, ...]) -> None:
        self._conversion, self._name, self.shape = conversion, name, shape

    def fill(self, out: Tensor) -> None:
        out.copy_(self._conversion.run(lambda source: source.read(out.dtype))[self._name])
