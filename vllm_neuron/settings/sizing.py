"""Chooses a Spec's framework and sizes. The engine and `vllm-neuron plan` both do so here."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

from vllm_neuron import frameworks
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import DoesNotFitError, UnsupportedError
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.machine import instances
from vllm_neuron.settings import (
    aws_plugin,
    cache,
    comparing,
    environment,
    framework,
    growing,
    memory_budget,
    paging,
    prebuilt,
    speculation,
)
from vllm_neuron.settings.flag_names import flag_of

logger = logging.getLogger(__name__)

_MAY_SHRINK = "num_gpu_blocks_override", "max_num_seqs"  # In this order.
_STEP = 128


class Decision(NamedTuple):
    spec: Spec
    why_static: str | None  # Why static graphs replace a library that can run the model.
    why_not_longer: str | None  # Why a length that the user left open is not the model's own.


def first_sizes(user_args: Mapping[str, Any], longest: int) -> tuple[int, int]:
    """Returns the length and the slots from which to size a model that takes ``longest`` tokens."""
    buckets = (environment.PREFILL_BUCKETS.get() or []) + (environment.DECODE_BUCKETS.get() or [])
    length = min(longest, max([paging.USUAL_LENGTH, *buckets]))
    slots = min(paging.USUAL_SLOTS, user_args.get("max_num_batched_tokens", sys.maxsize))
    slots = max(slots, user_args.get("max_num_active_seqs", 0))
    if "max_model_len" in user_args:  # A pooling model may have fewer positions than that.
        length = longest
    return length, user_args.get("max_num_seqs", slots)


def sized(
    spec: Spec,
    user_args: Mapping[str, Any],
    names: list[str],
    paged_by_default: bool,
    check_cores: Callable[[Spec], object] | None = None,
    longest: int = 0,
) -> Decision:
    """Gives the Spec the best framework in ``names`` that can run it, and its sizes and cache.

    ``user_args`` holds the user's engine arguments. If they leave the length open, it may fall, or
    rise to ``longest``. ``check_cores`` runs before memory is counted, because a wrong number of
    cores is the better error.
    """
    names = [STATIC] if aws_plugin.needs_static_graphs(user_args, names) else names
    if check_cores:
        check_cores(spec)

    def rivals(spec: Spec) -> list[Spec]:
        may_replace = STATIC in names and _may_replace(spec, user_args)
        return [spec, *[replace(spec, framework=STATIC)] * may_replace]

    def at(length: int) -> Spec:
        return framework.choose(replace(spec, max_len=length), names)

    def plainly(spec: Spec) -> Spec:
        return _on_its_framework(spec, user_args, paged_by_default)

    def is_allowed(length: int) -> bool:
        """Whether the user's other settings allow this length, be there memory for it or not."""
        counts_blocks = "num_gpu_blocks_override" in user_args
        error = _Trial(lambda: plainly(at(length)) if counts_blocks else at(length)).error
        return not error or isinstance(error, DoesNotFitError)

    is_open, why_not_longer = "max_model_len" not in user_args, None
    if is_open and not is_allowed(spec.max_len):
        steps = memory_budget.largest(spec.max_len // _STEP, lambda n: is_allowed(n * _STEP))
        spec = replace(spec, max_len=steps * _STEP or spec.max_len)
        why_not_longer = "your other settings allow no more"
    spec = at(spec.max_len)
    trial, why_static = _contest(rivals(spec), plainly)
    modest = trial.spec or trial.adopted()
    growth = growing.Growth(modest, user_args, paged_by_default)
    if modest.max_len < spec.max_len:
        why_not_longer = growing.NO_MEMORY
    elif is_open and longest > spec.max_len and not why_not_longer:
        with _held_log():
            length, why_not_longer = growth.longest(rivals(spec), longest)
        if length > modest.max_len:
            trial, why_static = _contest(rivals(replace(spec, max_len=length)), growth.sized)
            why_static = why_static and f"{why_static}, at a length of {length}"
    return Decision(growth.with_largest_batch(trial.adopted()), why_static, why_not_longer)


def _may_replace(spec: Spec, user_args: Mapping[str, Any]) -> bool:
    """Overrides and a model class of the user's own are written for one library."""
    if spec.framework == STATIC or user_args.get(aws_plugin.HAS_LIBRARY_KEYS):
        return False
    return not frameworks.describe(spec).own_code


def _contest(rivals: list[Spec], size: Callable[[Spec], Spec]) -> tuple[_Trial, str | None]:
    """Returns the first Spec, sized, or else the one on static graphs with the reason for that."""
    spec, *others = rivals
    library = _Trial(lambda: size(spec))
    if not others:
        return library, None
    if library.spec and not comparing.may_lose(library.spec, spec):
        return library, None
    if not (library.spec or isinstance(library.error, DoesNotFitError)):
        return library, None
    static = _Trial(lambda: size(framework.choose(others[0], [STATIC])))
    if not static.spec:
        return library, None
    if not library.spec:
        return static, f"the model does not fit on {spec.framework}"
    reason = comparing.why_better(static.spec, library.spec)
    return static if reason else library, reason


@contextmanager
def _held_log() -> Iterator[BufferingHandler]:
    held, ours = BufferingHandler(sys.maxsize), logging.getLogger("vllm_neuron.settings")
    before = ours.handlers, ours.propagate
    ours.handlers, ours.propagate = [held], False
    try:
        yield held
    finally:
        ours.handlers, ours.propagate = before


class _Trial:
    """Sizes a Spec, and holds back its log, which would mislead if another is then chosen."""

    def __init__(self, size: Callable[[], Spec]) -> None:
        self.spec: Spec | None = None
        self.error: UnsupportedError | None = None
        with _held_log() as self._log:
            try:
                self.spec = size()
            except UnsupportedError as error:
                self.error = error

    def adopted(self) -> Spec:
        """Writes its log, and returns its Spec or raises its error."""
        for record in self._log.buffer:
            logging.getLogger(record.name).handle(record)
        if self.error:
            raise self.error
        assert self.spec
        return self.spec


def with_degree_that_fits(
    error: DoesNotFitError, spec: Spec, size: Callable[[Spec], object]
) -> str:
    """Returns the error's message, with the fewest cores on which ``size`` succeeds."""
    here = instances.like_this_machine()
    for tp in sorted({n for each in instances.INSTANCES.values() for n in each.degrees}):
        having = [name for name, each in instances.INSTANCES.items() if tp in each.degrees]
        is_here = not here.keys().isdisjoint(having)
        # A machine that has a larger degree is not sent to another for this one.
        is_skipped = not is_here and any(tp < each.cores for each in here.values())
        if tp > spec.tp and not is_skipped:
            with _held_log(), suppress(UnsupportedError):
                size(replace(spec, tp=tp))
                where = "" if is_here else f", as on {having[0]}"
                return f"{error} It fits with --tensor-parallel-size {tp}{where}."
    return f"{error} No larger degree holds it; `vllm-neuron plan` shows if a pipeline does."


def _on_its_framework(spec: Spec, user_args: Mapping[str, Any], paged_by_default: bool) -> Spec:
    spec = frameworks.with_own_settings(spec)
    spec = prebuilt.adopt(speculation.fused_if_possible(spec, user_args))
    return _with_cache(spec, user_args, paged_by_default)


def _with_cache(spec: Spec, user_args: Mapping[str, Any], paged_by_default: bool) -> Spec:
    """Sizes the cache, and gives up the sizes of an outdated build if they no longer fit.

    An earlier release estimated memory in another way, and may have filled all that it saw.
    """
    inherited = user_args.get(prebuilt.INHERITED, ())
    size = next((name for name in _MAY_SHRINK if name in user_args and name in inherited), None)
    try:
        return cache.size(spec, user_args, paged_by_default, keeps_graphs=bool(size))
    except DoesNotFitError:
        if not size:
            raise
    logger.warning("The outdated build's %s no longer fits, and is lowered.", flag_of(size))
    return _with_cache(spec, {k: v for k, v in user_args.items() if k != size}, paged_by_default)
