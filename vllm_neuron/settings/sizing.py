"""Chooses a Spec's framework and sizes. The engine and `vllm-neuron plan` both do so here."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import DoesNotFitError, UnsupportedError
from vllm_neuron.frameworks.registry import STATIC
from vllm_neuron.settings import aws_plugin, cache, comparing, framework, prebuilt, speculation
from vllm_neuron.settings.flag_names import flag_of

logger = logging.getLogger(__name__)

_MAY_SHRINK = "num_gpu_blocks_override", "max_num_seqs"  # In this order.


def sized(
    spec: Spec,
    user_args: Mapping[str, Any],
    names: list[str],
    paged_by_default: bool,
    check_cores: Callable[[Spec], object] | None = None,
) -> Spec:
    """Returns the Spec with the best framework in ``names`` that can run it, and with its cache.

    ``user_args`` holds the user's engine arguments. ``check_cores`` runs before memory is counted,
    because a wrong number of cores is the better error.
    """
    spec = framework.choose(spec, names)
    if check_cores:
        check_cores(spec)
    if STATIC in names and why_static(spec, user_args, paged_by_default):
        spec = replace(spec, framework=STATIC)
    return _on_its_framework(spec, user_args, paged_by_default)


def why_static(spec: Spec, user_args: Mapping[str, Any], paged_by_default: bool) -> str | None:
    """Says why static graphs should replace the framework of this unsized Spec, or returns None."""
    if spec.framework == STATIC or user_args.get(aws_plugin.HAS_LIBRARY_KEYS):
        return None
    if frameworks.describe(spec).own_code:
        return None
    with _without_logs():
        try:
            library = _on_its_framework(spec, user_args, paged_by_default)
        except DoesNotFitError:
            library = None
        if library and not comparing.may_lose(library, spec):
            return None
        try:
            static = _on_its_framework(
                framework.choose(spec, [STATIC]), user_args, paged_by_default
            )
        except UnsupportedError:
            return None
        if not library:
            return f"the model does not fit on {spec.framework}"
        return comparing.why_better(static, library)


@contextmanager
def _without_logs() -> Iterator[None]:
    """What sizing says of a framework would mislead if another is then chosen."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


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
