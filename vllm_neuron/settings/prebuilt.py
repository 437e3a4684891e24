"""Makes the settings agree with a build in NEURON_COMPILED_ARTIFACTS, whether ours or AWS's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from vllm_neuron import frameworks
from vllm_neuron.builds import artifacts
from vllm_neuron.builds.key import field_of
from vllm_neuron.device.spec import PLAIN_GRAPHS, Spec
from vllm_neuron.errors import UnsupportedError, build_mismatch, differences, unusable_build
from vllm_neuron.frameworks.registry import FRAMEWORKS, STATIC
from vllm_neuron.model.locality import Locality
from vllm_neuron.settings import environment
from vllm_neuron.settings.overrides import AS_FLAGS

# This key of the user's arguments lists those that an outdated build has filled in. The graphs are
# compiled again, so these need not hold if they no longer fit, or if a fallback has to change them.
INHERITED = "inherited_from_build"
# This one has the BuiltCache of a build of ours with a paged cache.
CACHE = "cache_of_build"
_SIZES = "max_model_len", "max_num_seqs", "num_gpu_blocks_override"


class BuiltCache(NamedTuple):
    """What a build has chosen for its paged cache, apart from the sizes that flags can set."""

    groups: tuple[Locality, ...]
    divides_cache: bool
    fallbacks: frozenset[str]  # Those in force that change how much memory the cache takes.
    snapshots: int | None = None  # A build of an earlier release has no such count.

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> BuiltCache:
        """``fields`` are those of the build's key. An earlier release's have none of these."""
        own = [each.step for each in frameworks.get(fields["framework"]).own_fallbacks]
        steps = [*own, PLAIN_GRAPHS] if own else []
        return cls(
            tuple(Locality(*each) for each in fields.get("groups", [()])),
            bool(fields.get("divides_cache")),
            frozenset(step for step in steps if field_of(step) in fields),
            fields.get("snapshots"),
        )

    def applied(self, spec: Spec) -> Spec:
        """Returns the Spec with these groups and snapshots in its paged cache."""
        assert spec.paging
        snapshots = spec.paging.snapshots if self.snapshots is None else self.snapshots
        return replace(spec, paging=replace(spec.paging, groups=self.groups, snapshots=snapshots))

    def afresh(self) -> BuiltCache:
        """Returns a cache of the same size, for graphs that have not fallen back."""
        return BuiltCache(self.groups, self.divides_cache and not self.fallbacks, frozenset())


def _folder() -> Path | None:
    folder = environment.ARTIFACTS.get()
    if folder and environment.CPU_MODE.get():
        raise UnsupportedError("CPU mode compiles nothing. Unset NEURON_COMPILED_ARTIFACTS.")
    return None if folder is None or artifacts.is_unfinished(folder) else artifacts.newest(folder)


def fill_flags(user_args: dict[str, Any]) -> None:
    """Adds the build's settings to ``user_args``. A flag that contradicts them is an error.

    An outdated build is compiled again, so there the user's sizes win.
    """
    if not (folder := _folder()):
        return
    stages = user_args.get("pipeline_parallel_size", 1)
    is_whole = artifacts.is_ours(folder) or _foreign_build(folder)[0]
    if is_whole and stages > 1:
        raise build_mismatch(folder, [f"the build has one stage, and {stages} are asked for"])
    if not is_whole and artifacts.is_ours(first := folder / "stage-0"):
        if (count := artifacts.read(first).fields["pipeline_parallel_size"]) != stages:
            raise build_mismatch(folder, [f"the build needs --pipeline-parallel-size {count}"])
        folder = artifacts.newest(first)
    chosen = set(user_args)
    built: dict[str, Any]
    fields: Mapping[str, Any] = {}
    _, saved = _foreign_build(folder)
    if saved:
        built = {flag: saved.get(key) for key, flag in AS_FLAGS.items()}
    elif artifacts.is_ours(folder):
        fields = artifacts.read(folder).fields
        built = {flag: fields.get(flag) for flag in AS_FLAGS.values()}
        if "max_num_batched_tokens" in fields:
            user_args.setdefault("max_num_batched_tokens", fields["max_num_batched_tokens"])
    else:
        return
    built["enable_prefix_caching"] = bool(built["enable_prefix_caching"])
    has_static_pages = built["enable_prefix_caching"] and framework() == STATIC
    if has_static_pages and user_args.get("enable_prefix_caching") is False:
        user_args.setdefault("enable_chunked_prefill", True)  # Sizing may have chosen its pages.
    if not built["enable_prefix_caching"]:
        del built["block_size"], built["num_gpu_blocks_override"]
    elif saved and user_args.get("num_gpu_blocks_override") == built["num_gpu_blocks_override"] - 1:
        del user_args["num_gpu_blocks_override"]  # AWS's plugin adds the null block to the flag.
    # Chunked prefill needs a paged cache too, so the build suits it with or without prefix caching.
    elif user_args.get("enable_chunked_prefill"):
        del built["enable_prefix_caching"]
    is_outdated = artifacts.holds_outdated(folder)
    is_resized = any(user_args.get(name, built.get(name)) != built.get(name) for name in _SIZES)
    if is_outdated and is_resized:
        built.pop("num_gpu_blocks_override", None)  # It was chosen for the other sizes.
        built |= {name: user_args[name] for name in _SIZES if name in user_args}
    if "dtype" in user_args:
        user_args["dtype"] = _dtype(user_args["dtype"])
    if gaps := differences(built, {flag: user_args.get(flag, built[flag]) for flag in built}):
        raise build_mismatch(folder, list(gaps.values()))
    user_args |= built
    if fields and "num_gpu_blocks_override" in built:
        cache = BuiltCache.of(fields)
        # The new graphs get another try at what the outdated ones gave up.
        user_args[CACHE] = cache.afresh() if is_outdated else cache
    if is_outdated:
        user_args[INHERITED] = sorted(user_args.keys() - chosen)


def as_chosen(user_args: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments without those that an outdated build has filled in."""
    inherited = user_args.get(INHERITED, ())
    return {name: value for name, value in user_args.items() if name not in inherited}


def _dtype(value: Any) -> str:
    name = str(value).removeprefix("torch.")
    return {"half": "float16", "float": "float32"}.get(name, name)


def framework() -> str | None:
    """Returns the name of the framework that made the build, or None if there is no build."""
    if not (folder := _folder()):
        return None
    if artifacts.is_ours(folder):
        return str(artifacts.read(folder).fields["framework"])
    return _foreign_build(folder)[0]


def lacks_tower() -> bool:
    """Whether there is a build of ours, whose decoder takes no media."""
    folder = _folder()
    return bool(
        folder and artifacts.is_ours(folder) and "images" not in artifacts.read(folder).fields
    )


def adopt(spec: Spec) -> Spec:
    """Adapts the Spec to a build that one of AWS's backends made, if the folder holds one."""
    folder = _folder()
    if not folder or not _foreign_build(folder)[0]:
        return spec
    if spec.speculation or spec.lora or spec.scoring_width or spec.taps:
        raise unusable_build(folder, "speculation, LoRA, scoring and taps need graphs of our own")
    return spec.adjusted(lambda part: frameworks.get(spec.framework).adopt(part, folder))


def _foreign_build(folder: Path) -> tuple[str | None, Mapping[str, Any]]:
    """Returns the framework and saved settings of a build by AWS's backends, or (None, {})."""
    for name in () if artifacts.is_ours(folder) else FRAMEWORKS:
        if (saved := frameworks.get(name).foreign_settings(folder)) is not None:
            return name, saved
    return None, {}
