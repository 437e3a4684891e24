"""Chooses a Spec's framework and sizes. The engine and `vllm-neuron plan` both do so here."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Mapping
from logging.handlers import BufferingHandler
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
    names = [STATIC] if aws_plugin.needs_static_graphs(user_args, names) else names
    spec = framework.choose(spec, names)
    if check_cores:
        check_cores(spec)
    if STATIC not in names or not _may_replace(spec, user_args):
        return _on_its_framework(spec, user_args, paged_by_default)
    return _contest(spec, user_args, paged_by_default)[0].adopted()


def why_static(spec: Spec, user_args: Mapping[str, Any], paged_by_default: bool) -> str | None:
    """Says why static graphs replace the framework of this unsized Spec, or returns None."""
    return _contest(spec, user_args, paged_by_default)[1]


def _may_replace(spec: Spec, user_args: Mapping[str, Any]) -> bool:
    """Overrides and a model class of the user's own are written for one library."""
    if spec.framework == STATIC or user_args.get(aws_plugin.HAS_LIBRARY_KEYS):
        return False
    return not frameworks.describe(spec).own_code


def _contest(
    spec: Spec, user_args: Mapping[str, Any], paged_by_default: bool
) -> tuple[_Trial, str | None]:
    """Returns the better of the Spec's library and static graphs, with the reason for those."""
    library = _Trial(lambda: _on_its_framework(spec, user_args, paged_by_default))
    if library.spec and not comparing.may_lose(library.spec, spec):
        return library, None
    if not (library.spec or isinstance(library.error, DoesNotFitError)):
        return library, None
    static = _Trial(
        lambda: _on_its_framework(framework.choose(spec, [STATIC]), user_args, paged_by_default)
    )
    if not static.spec:
        return library, None
    if not library.spec:
        return static, f"the model does not fit on {spec.framework}"
    reason = comparing.why_better(static.spec, library.spec)
    return static if reason else library, reason


class _Trial:
    """Sizes a Spec, and holds back its log, which would mislead if another is then chosen."""

    def __init__(self, size: Callable[[], Spec]) -> None:
        self.spec: Spec | None = None
        self.error: UnsupportedError | None = None
        self._log, ours = BufferingHandler(sys.maxsize), logging.getLogger("vllm_neuron.settings")
        ours.addHandler(self._log)
        ours.propagate = False
        try:
            self.spec = size()
        except UnsupportedError as error:
            self.error = error
        finally:
            ours.removeHandler(self._log)
            ours.propagate = True

    def adopted(self) -> Spec:
        """Writes its log, and returns its Spec or raises its error."""
        for record in self._log.buffer:
            logging.getLogger(record.name).handle(record)
        if self.error:
            raise self.error
        assert self.spec
        return self.spec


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
