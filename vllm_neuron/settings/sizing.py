"""Chooses a Spec's framework and sizes. The engine and `vllm-neuron plan` both do so here."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

from vllm_neuron import frameworks
from vllm_neuron.device.spec import Spec
from vllm_neuron.errors import DoesNotFitError
from vllm_neuron.settings import cache, framework, prebuilt, speculation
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
    """Returns the Spec with the first framework in ``names`` that can run it, and with its cache.

    ``user_args`` holds the user's engine arguments. ``check_cores`` runs before memory is counted,
    because a wrong number of cores is the better error.
    """
    spec = framework.choose(spec, names)
    spec = frameworks.with_own_settings(spec)
    spec = prebuilt.adopt(speculation.fused_if_possible(spec, user_args))
    if check_cores:
        check_cores(spec)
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
