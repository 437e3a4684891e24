"""A small copy of a model, with the model's own code, from which its attention masks are learnt.

The copy has random float32 weights, few and narrow layers, and limits that a short prompt passes.
"""

from __future__ import annotations

import functools
import json
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_neuron.errors import UnsupportedError, first_line
from vllm_neuron.model import encoder_states, fixed_rope, shortening
from vllm_neuron.model.architecture import shared_meta_model
from vllm_neuron.model.checkpoint import Checkpoint
from vllm_neuron.model.config import load_config
from vllm_neuron.model.locality import Locality
from vllm_neuron.model.weights import loader

MOST_STAGES = 3  # A first, a middle and a last one.
_MOST_PARAMETERS = 1.5e9  # Two copies of that many in float32 fit the smallest instance's host.
_LONGER_THAN_ANY_PROMPT = 256  # The copy's prompts are far shorter than this.
_LAYER = re.compile(r"\D*?\.(\d+)(?=\.|$)")


class Miniature(NamedTuple):
    checkpoint: Checkpoint
    length: int  # A prompt of this length passes each of its limits twice.
    localities: list[Locality]  # Of each of its own layers.
    true_localities: list[Locality]  # Of each layer of the real model.

    def untouched(self) -> Any:
        """Returns it as transformers makes it, but for the frequencies that we fix on purpose."""
        model = loader.fill(loader.empty_model(self.checkpoint, torch.float32), self.checkpoint)
        fixed_rope.fix(model, self.checkpoint.config, self.length)
        return model

    def output(self, model: Any, prompts: list[list[int]]) -> Tensor:
        """Returns the logits or the hidden states that the model's own code computes."""
        ids = torch.tensor(prompts)
        options = encoder_states.as_inputs(self.checkpoint, [each[0] for each in prompts], model)
        options |= {"use_cache": False} if self.checkpoint.task.generates else {}
        output: Tensor = model(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0]
        return output

    def prompt(self, seed: int) -> list[int]:
        """It has neither the first ids nor the last, which may be special."""
        vocabulary = load_config(self.checkpoint).get_text_config().vocab_size
        chance = torch.Generator().manual_seed(seed)
        return torch.randint(3, vocabulary - 1, [self.length], generator=chance).tolist()


_made: dict[tuple[str, int, int], Miniature] = {}


def of(checkpoint: Checkpoint, max_len: int, stages: int = 0) -> Miniature:
    """Sizing tries many lengths, and those that pass the same limits share one copy."""
    if max_len > _LONGER_THAN_ANY_PROMPT:
        limits = _possible_limits(checkpoint.as_json())
        max_len = min((each for each in limits if each >= max_len), default=sys.maxsize)
    fewest_layers = max(min(stages, MOST_STAGES), 2)

    def key(model: Checkpoint, length: int) -> tuple[str, int, int]:
        return model.as_json(), length, fewest_layers

    if not (made := _made.get(asked := key(checkpoint, max_len))):
        made = _made[asked] = _make(checkpoint, max_len, fewest_layers)
        # The check before a compile builds graphs of the copy, which is its own small copy.
        _made[key(made.checkpoint, made.length)] = made._replace(true_localities=made.localities)
    return made


@functools.lru_cache(maxsize=4)
def _possible_limits(fields: str) -> set[int]:
    return {value for _, value in shortening.possible_limits(Checkpoint(**json.loads(fields)))}


def layer_of(name: str) -> int | None:
    """Returns the index of the layer that a module of this name lies in."""
    found = _LAYER.match(f".{name}")
    return int(found[1]) if found else None


def _make(real: Checkpoint, max_len: int, fewest_layers: int) -> Miniature:
    errors = []
    for shorten in _shortenings(real, fewest_layers):
        try:
            small, limits = shortening.with_small_limits(shorten(), max_len)
            length = min(2 * max(shortening.SMALL_LIMIT, *limits, 0) + 5, max_len)
            made = Miniature(replace(small, is_random=True), length, [], [])
            masks, like = _masks(made), _like_layers(real, small)
        except Exception as error:  # The model's own code may raise anything at sizes it dislikes.
            errors.append(error)
        else:
            return _with_localities(made, masks, like, limits, real)
    raise UnsupportedError(
        f"{real.path} cannot run as static graphs: its own code fails on a small copy with random "
        f"weights, so the graphs cannot be checked ({first_line(errors[-1])})."
    ) from errors[-1]


def _shortenings(real: Checkpoint, fewest_layers: int) -> Iterator[Callable[[], Checkpoint]]:
    """Yields ever more cautious ways to shorten it, since a config's sizes depend on each other."""
    few = functools.partial(shortening.with_few_layers, real, fewest_layers)
    yield lambda: shortening.with_few_heads(shortening.with_narrow_layers(few()))
    yield lambda: shortening.with_narrow_layers(few())
    yield lambda: shortening.with_few_heads(shortening.with_narrow_layers(real))
    yield few


def _like_layers(real: Checkpoint, small: Checkpoint) -> list[int]:
    """Returns for each real layer the first one of its kind, which the small copy must have."""
    kinds = shortening.layer_kinds(real)
    like = list(map(kinds.index, kinds))
    ours, theirs = (getattr(load_config(each), "layer_types", None) for each in (small, real))
    if max(like) >= load_config(small).num_hidden_layers or (
        theirs and ours and any(ours[each] != theirs[each] for each in like)
    ):
        raise ValueError("it lacks a kind of layer")
    return like


@torch.no_grad()
def _masks(made: Miniature) -> dict[int, Tensor]:
    """Runs the model, and returns which keys each layer's own mask lets each query see."""
    if shared_meta_model(made.checkpoint).num_parameters() > _MOST_PARAMETERS:
        raise ValueError("no copy that works is small enough")
    model, length, masks = made.untouched(), made.length, {}

    def note(layer: int, _: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        for each in [options["attention_mask"]] if "attention_mask" in options else args:
            is_mask = isinstance(each, Tensor) and each.dim() == 4 and each.shape[3] >= length
            if is_mask and each.shape[1:3] == (1, length):
                mask = each[0, 0, :, :length]
                masks[layer] = mask if mask.dtype == torch.bool else mask == 0

    for name, module in model.named_modules():
        if (layer := layer_of(name)) is not None and layer_of(name.rpartition(".")[0]) is None:
            module.register_forward_pre_hook(functools.partial(note, layer), with_kwargs=True)
    if not made.output(model, [made.prompt(0)]).isfinite().all():
        raise ValueError("its output is not finite")
    return masks if made.checkpoint.task.generates else {}


def _with_localities(
    made: Miniature,
    masks: dict[int, Tensor],
    like: list[int],
    limits: dict[int, int],
    real: Checkpoint,
) -> Miniature:
    """``limits`` gives the true value of each limit that was made small."""
    named = [each for each in load_config(real).to_dict().values() if type(each) is int]
    true_sizes = {0: 0} | {each: each for each in named} | limits
    layers = range(load_config(made.checkpoint).num_hidden_layers)
    seen = [_locality(masks[each]) if each in masks else Locality() for each in layers]
    # A later layer gets the mask of the first of its kind, so a kind must have only one.
    kinds = shortening.layer_kinds(made.checkpoint)
    is_by_kind = len(set(zip(kinds, seen, strict=False))) == len(set(kinds))
    if not (is_by_kind and all(each and max(each) in true_sizes for each in seen)):
        raise UnsupportedError(
            f"{real.path} cannot run as static graphs: a layer's attention mask is not causal, a "
            "sliding window or chunks, of a size in its config. Serve it with another backend."
        )
    known = [each for each in seen if each]
    true = [Locality(*(true_sizes[size] for size in known[each])) for each in like]
    return made._replace(localities=known, true_localities=true)


def _locality(visible: Tensor) -> Locality | None:
    positions = torch.arange(len(visible))
    reach = int(visible[:, 0].sum())  # How many queries see the first key.
    options = [Locality()] if reach == len(visible) else [Locality(reach, 0), Locality(0, reach)]
    queries = positions[:, None]
    matches = (each for each in options if visible.equal(each.visible(queries, positions, queries)))
    return next(matches, None)
