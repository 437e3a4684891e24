"""The fallback chain: it replaces a failed build with a simpler one that answers the same.

A step may change only settings that the user did not choose. It never changes max_model_len,
because vLLM's front end has been told that length before the first compile starts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from vllm_neuron import frameworks
from vllm_neuron.builds.failures import Failure, Fallback
from vllm_neuron.builds.key import field_of
from vllm_neuron.device.spec import (
    FEW_BUCKETS,
    FEWER_BLOCKS,
    FEWER_SEQUENCES,
    HIGH_INSTRUCTION_LIMIT,
    HOST_SAMPLING,
    HOST_TOWER,
    NO_ATTENTION_KERNEL,
    NO_SNAPSHOTS,
    OTHER_FRAMEWORK,
    PLAIN_GRAPHS,
    SEPARATE_DRAFT,
    SHORTER_PREFILL,
    SLOT_CACHE,
    SMALLER_TOWER,
    GraphSpec,
    Part,
    Spec,
)
from vllm_neuron.errors import UnsupportedError
from vllm_neuron.frameworks.memory.footprint import Footprint
from vllm_neuron.frameworks.protocol import OwnFallback
from vllm_neuron.frameworks.static.graph import encoder
from vllm_neuron.settings import cache, environment, framework, paging, shrinking
from vllm_neuron.settings.flag_names import flag_of

# An error that we do not know takes these steps, in this order.
_USUAL_STEPS = (
    PLAIN_GRAPHS,
    SLOT_CACHE,
    NO_ATTENTION_KERNEL,
    SEPARATE_DRAFT,
    HOST_SAMPLING,
    OTHER_FRAMEWORK,
)
# A sentence on what each step costs the user. It may name a setting of the Spec that follows.
COSTS = {
    PLAIN_GRAPHS: (
        "Plainer graphs replace those with our exact sampler, so the host samples more requests. "
        "On NxDI a prefix hit may save less. Static graphs also do without all-gathers and compute "
        "every expert, so steps take longer."
    ),
    SLOT_CACHE: (
        "A slot cache replaces the paged one, so prefix caching and chunked prefill are off."
    ),
    NO_ATTENTION_KERNEL: "The flash attention kernel is off, so long prompts take more time.",
    SEPARATE_DRAFT: "The draft model is not fused with its target, so speculation gains less.",
    HOST_SAMPLING: "The host samples, so logits are copied from the device at every step.",
    OTHER_FRAMEWORK: "{spec.framework} runs the model, which may be slower.",
    SMALLER_TOWER: "The tower has no large graphs, so the host's CPU encodes large images, slowly.",
    HOST_TOWER: "The host's CPU runs the tower, so each new image, video or clip is slow to start.",
    SHORTER_PREFILL: (
        "A prefill takes at most {longest_prefill} tokens, so a long prompt takes more calls."
    ),
    HIGH_INSTRUCTION_LIMIT: (
        "The compiler may use three times as many instructions, at -O2, so it takes longer and the "
        "graphs take more memory."
    ),
    FEWER_BLOCKS: (
        "The cache has only {spec.num_blocks} blocks, so long sequences may be preempted."
    ),
    FEW_BUCKETS: "As few graphs as possible are loaded, so short sequences are padded much more.",
    FEWER_SEQUENCES: "Only {spec.slots} sequences run at once, and further requests wait.",
}
# The line of the start-up summary that a step changes, if that is not "graphs".
_CHANGED_BY = {
    OTHER_FRAMEWORK: "framework",
    SLOT_CACHE: "cache",
    FEWER_BLOCKS: "cache",
    FEWER_SEQUENCES: "sequences",
    PLAIN_GRAPHS: "sampler",
    HOST_SAMPLING: "sampler",
}
# Halving a smaller cache than this frees less than loading few graphs does. On Trn1 each further
# graph took about 0.09 GiB (foxl-ai/kiln, docs/neuron-notes.md at fc21e10).
_LARGE_CACHE = 2 << 30
_PAGING_FLAGS = (
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "long_prefill_token_threshold",
    "num_gpu_blocks_override",
    "block_size",
)


class NoFallbackError(RuntimeError):
    """No step is left. The message says which steps the user's own settings rule out."""


class _Guesses(NamedTuple):
    """A run of a framework's own steps, all taken after failures of one kind."""

    kind: tuple[str, str | None]  # The failures' stage and code.
    before: Spec
    after: Spec


def usual_steps(spec: Spec) -> list[str]:
    """Returns those of the usual steps that would change the graphs of the target or its draft."""
    describe = frameworks.get(spec.framework).describe
    useful = {OTHER_FRAMEWORK}.union(*(describe(part).fallbacks for part in _decoders(spec)))
    return [step for step in _USUAL_STEPS if step in useful]


def choice_changed_by(step: str, spec: Spec) -> str:
    """Returns the line of the start-up summary that a step changes."""
    own = _declared(spec).get(step)
    return own.changes if own else _CHANGED_BY.get(step, "graphs")


def in_force(taken: Sequence[Fallback], spec: Spec) -> list[Fallback]:
    """Returns the steps that led to the Spec, without those that were undone on the way."""
    last = {each.step: each for each in taken if each.step in spec.fallbacks}
    own = _declared(spec)
    return [each for each in taken if each.step not in own or each is last.get(each.step)]


class FallbackChain:
    """Chooses the Spec to try next.

    Each step is a method that returns a simpler Spec, or raises UnsupportedError if it is ruled
    out.
    """

    def __init__(self, first: Spec, user_args: Mapping[str, Any]) -> None:
        """``first`` is the Spec that was made from ``user_args``."""
        self._first = first
        self._user_args = {**user_args, "max_model_len": first.max_len}
        self._overrides = user_args.get("override_neuron_config") or {}
        self._shrinker = shrinking.Shrinker(first, user_args)
        self._guesses: _Guesses | None = None
        self._steps: dict[str, Callable[[Spec], Spec]] = {
            PLAIN_GRAPHS: lambda spec: spec.after(PLAIN_GRAPHS),
            SLOT_CACHE: self._slot_cache,
            NO_ATTENTION_KERNEL: self._no_attention_kernel,
            SEPARATE_DRAFT: self._separate_draft,
            HOST_SAMPLING: self._host_sampling,
            OTHER_FRAMEWORK: self._other_framework,
            SMALLER_TOWER: lambda spec: spec.after(SMALLER_TOWER),
            HOST_TOWER: lambda spec: spec.after(HOST_TOWER),
            **self._shrinker.steps,
        }

    def step_down(self, spec: Spec, failure: Failure) -> tuple[Spec, Fallback]:
        """Returns the Spec to try after ``spec`` has failed, and the step that leads to it.

        Raises NoFallbackError if no step is left.
        """
        is_too_large = bool(failure.known and failure.known.is_too_large)
        obstacles = []
        for step in self._steps_after(spec, failure):
            try:
                if own := _declared(spec).get(step):
                    return self._own_step(spec, own, failure)
                if step == PLAIN_GRAPHS:
                    return self._plain_graphs(spec, failure)
                if step == OTHER_FRAMEWORK and is_too_large:
                    plainer = self._other_framework(spec, must_be_smaller=True)
                else:
                    plainer = self._steps[step](spec)
            except UnsupportedError as obstacle:
                obstacles.append(str(obstacle))
                continue
            longest = max(plainer.prefill_buckets or [0])
            cost = COSTS[step].format(spec=plainer, longest_prefill=longest)
            return plainer, Fallback(step, cost, failure.cause)
        if spec.max_len > paging.USUAL_LENGTH:
            obstacles.append(f"A --max-model-len below {spec.max_len} makes smaller graphs.")
        raise NoFallbackError(" ".join(obstacles))

    def repeat(self, spec: Spec, taken: list[Fallback], built: Mapping[str, Any]) -> Spec:
        """Applies an earlier start's steps to ``spec``, except those that it has taken already.

        ``built`` are the key's fields of the build that those steps led to.
        """
        names = [fallback.step for fallback in taken]
        # Steps before a change of framework applied only to the framework that was given up.
        while OTHER_FRAMEWORK in names:
            names, spec = names[names.index(OTHER_FRAMEWORK) + 1 :], _unfused(spec)
        for step in names:
            if step in (SMALLER_TOWER, HOST_TOWER) or step in usual_steps(spec):
                spec = self._steps[step](spec)
        # The key has the last word on these. Sizing turns to few buckets without a step, and a
        # pipeline's stage that followed the last one has recorded none.
        switches = {PLAIN_GRAPHS, FEW_BUCKETS, HIGH_INSTRUCTION_LIMIT, *_declared(spec)}
        in_force = {step for step in switches if field_of(step) in built}
        steps = [each.step for each in taken]
        # These may have lowered the sizes.
        if in_force & _declared(spec).keys() or (spec.divides_cache and PLAIN_GRAPHS in in_force):
            steps.append(FEWER_SEQUENCES)
        spec = replace(spec, fallbacks=spec.fallbacks - switches).after(*in_force)
        return self._shrinker.repeat(spec, steps, built)

    def require_host_sampling_allowed(self, spec: Spec) -> None:
        if spec.sampling == "device":
            raise UnsupportedError(
                "Sampling on the host is ruled out by VLLM_NEURON_SAMPLING=device or the "
                "on_device_generation override. Remove that setting."
            )
        self._require_no_override("Sampling on the host", "on_device_sampling_config")
        if self._overrides.get("async_mode"):  # Host sampling switches it off.
            self._require_no_override("Sampling on the host", "async_mode")
        if spec.is_fused:
            self._require_unfusing_allowed(spec)

    def _steps_after(self, spec: Spec, failure: Failure) -> list[str]:
        """Returns the steps that may avoid this failure, in the order to try them."""
        known = failure.known
        if failure.part == Part.TOWER.name:  # No other step changes the tower.
            may_shrink = known and known.is_too_large and _has_large_tower_graphs(spec)
            return [SMALLER_TOWER if may_shrink else HOST_TOWER]
        steps = usual_steps(spec)
        # If only the fused graph failed, the other parts have compiled.
        first = [SEPARATE_DRAFT] * (failure.part == Part.FUSED.name and SEPARATE_DRAFT in steps)
        own = [
            each
            for each in _declared(spec).values()
            if each.step not in spec.fallbacks and any(map(each.applies, _decoders(spec)))
        ]
        said = f"{failure.code} {failure.cause}"
        cures = [each.step for each in own if any(code in said for code in each.cures)]
        if known and known.is_too_large:
            steps = self._smaller_steps(spec, failure, known.steps)
        elif known and (aimed := [step for step in known.steps if step in steps]):
            return cures + aimed  # The other steps would fail in the same way.
        elif failure.graph != "sampler":
            steps = [each.step for each in own if failure.stage in each.stages] + steps
        return list(dict.fromkeys(cures + first + steps))

    def _own_step(self, spec: Spec, own: OwnFallback, failure: Failure) -> tuple[Spec, Fallback]:
        if own.step == NO_SNAPSHOTS and self._user_args.get("enable_prefix_caching"):
            raise UnsupportedError(
                "Graphs without snapshots are ruled out by --enable-prefix-caching. Remove it."
            )
        plainer = self._shrinker.refitted(spec.after(own.step), f"The fallback to {own.step}")
        kind = failure.stage, failure.code
        self._guesses = _Guesses(kind, self._before_guesses(spec, failure), plainer)
        costs = own.cost, *_lost_sizes(plainer, spec)
        return plainer, Fallback(own.step, " ".join(costs), failure.cause)

    def _plain_graphs(self, spec: Spec, failure: Failure) -> tuple[Spec, Fallback]:
        """Undoes the framework's own steps if they have not cured this failure.

        Plain graphs may cure it alone. If they do not, those steps are taken again.
        """
        before = spec if failure.graph == "sampler" else self._before_guesses(spec, failure)
        plainer, costs = before.after(PLAIN_GRAPHS), [COSTS[PLAIN_GRAPHS]]
        if before != spec:
            costs.append("The steps just before this one cured nothing, and are undone.")
        if paging.is_divided(before):
            plainer = self._shrinker.refitted(plainer, "The fallback to plain graphs")
            costs += ["They cannot divide the cache among cores.", *_lost_sizes(plainer, before)]
        return plainer, Fallback(PLAIN_GRAPHS, " ".join(costs), failure.cause)

    def _before_guesses(self, spec: Spec, failure: Failure) -> Spec:
        """Returns the Spec without those own steps after which it has failed in the same way."""
        guesses, kind = self._guesses, (failure.stage, failure.code)
        return guesses.before if guesses and (guesses.kind, guesses.after) == (kind, spec) else spec

    def _smaller_steps(self, spec: Spec, failure: Failure, steps: Sequence[str]) -> list[str]:
        """Returns those of ``steps`` that would shrink what was too large."""
        useful = {*usual_steps(spec), *self._shrinker.useful_steps(spec)}
        if frameworks.describe(spec).plain_graphs_may_grow:
            useful.discard(PLAIN_GRAPHS)
        if failure.graph == "decode":
            useful -= {SHORTER_PREFILL, OTHER_FRAMEWORK}
        elif failure.graph == "score":
            useful -= {SHORTER_PREFILL, FEWER_SEQUENCES, OTHER_FRAMEWORK}
        # A prefill takes one sequence, and has the others among its inputs only as their cache.
        elif failure.graph == "prefill" and (spec.paging or FEWER_BLOCKS not in steps):
            useful.discard(FEWER_SEQUENCES)
        steps = [step for step in steps if step in useful]
        if FEW_BUCKETS in steps and Footprint.of(spec).cache < _LARGE_CACHE:
            steps.sort(key=lambda step: step not in (SEPARATE_DRAFT, FEW_BUCKETS))
        return steps

    def _slot_cache(self, spec: Spec) -> Spec:
        self._require_slot_cache_allowed()
        return cache.size(replace(spec, paging=None), self._user_args, paged_by_default=False)

    def _no_attention_kernel(self, spec: Spec) -> Spec:
        self._require_no_override("Attention without the kernel", "attn_kernel_enabled")
        overrides = spec.overrides | {"attn_kernel_enabled": False}
        return replace(spec, overrides=overrides).after(NO_ATTENTION_KERNEL)

    def _separate_draft(self, spec: Spec) -> Spec:
        self._require_unfusing_allowed(spec)
        return _unfused(spec)

    def _host_sampling(self, spec: Spec) -> Spec:
        self.require_host_sampling_allowed(spec)
        plainer = replace(_unfused(spec), sampling="host").after(HOST_SAMPLING)
        return framework.choose(plainer, [spec.framework])

    def _other_framework(self, spec: Spec, must_be_smaller: bool = False) -> Spec:
        """Moves to the next framework.

        It starts again from the first Spec, because the steps so far worked around faults of the
        framework that failed. With ``must_be_smaller``, it keeps the batch of ``spec``, and must
        have a shorter prefill.
        """
        ruled_out = "Another framework is ruled out by"
        if spec.cpu:
            raise UnsupportedError("CPU mode has no other framework.")
        if environment.FRAMEWORK.get():
            raise UnsupportedError(f"{ruled_out} VLLM_NEURON_FRAMEWORK. Unset that variable.")
        if self._user_args.get("quantization"):  # Each library rounds the weights in its own way.
            raise UnsupportedError(f"{ruled_out} --quantization. Remove that flag.")
        self._require_no_override(
            "Another framework", *self._first.overrides, "enable_fused_speculation"
        )
        names = framework.candidates(self._user_args.get("model_impl"))
        # Sizing may have passed over frameworks that can run the model, and those come next.
        at, unfused = names.index(self._first.framework), _unfused(self._first)
        unfused = replace(unfused, paging=None, divides_cache=False)
        passed_over = [
            name
            for name in names[:at]
            if not framework.why_unsupported(replace(unfused, framework=name))
        ]
        names = [names[at], *passed_over, *names[at + 1 :]]
        if not (later := names[names.index(spec.framework) + 1 :]):
            if self._user_args.get("model_impl", "auto") != "auto":
                raise UnsupportedError(f"{ruled_out} --model-impl. Remove that flag.")
            raise UnsupportedError("No further framework is installed.")
        obstacles = []
        for name in later:
            try:
                moved = self._moved_to(name, spec.slots if must_be_smaller else None)
            except UnsupportedError as obstacle:
                obstacles.append(str(obstacle))
                continue
            is_smaller = shrinking.longest_prefill(moved) < shrinking.longest_prefill(spec)
            if is_smaller or not must_be_smaller:
                return moved
            obstacles.append(f"The graphs of {name} would be no smaller.")
        raise UnsupportedError(" ".join(obstacles))

    def _moved_to(self, name: str, slots: int | None = None) -> Spec:
        """Returns the first Spec on this framework, if that can honour what the user chose."""
        ruled_out = f"{name} is ruled out by"
        other = replace(_unfused(self._first), paging=None, divides_cache=False, framework=name)
        if objection := framework.why_unsupported(other):
            raise UnsupportedError(f"{name} cannot run the model: {objection}.")
        other = frameworks.with_own_settings(other)
        before, after = frameworks.describe(self._first), frameworks.describe(other)
        if before.returns_logits and not after.returns_logits:
            raise UnsupportedError(f"{ruled_out} VLLM_NEURON_SAMPLING=device. Unset that variable.")
        if before.own_code and before.own_code != after.own_code:
            raise UnsupportedError(f"{ruled_out} your own model class in {before.own_code[0]}.")
        user_args = self._user_args | ({"max_num_seqs": slots} if slots else {})
        other = replace(other, slots=slots or other.slots)
        other = cache.size(other, user_args, paged_by_default=bool(self._first.paging))
        if self._first.paging and not other.paging:
            self._require_slot_cache_allowed()
        return other

    def _require_slot_cache_allowed(self) -> None:
        in_the_way = [name for name in _PAGING_FLAGS if self._user_args.get(name)]
        # Without chunked prefill, one step must have room for the longest prompt.
        if self._user_args.get("max_num_batched_tokens", self._first.max_len) < self._first.max_len:
            in_the_way.append("max_num_batched_tokens")
        if in_the_way:
            flag = flag_of(in_the_way[0])
            raise UnsupportedError(f"A slot cache is ruled out by {flag}. Remove that flag.")
        self._require_no_override("A slot cache", "prefix_buckets")

    def _require_unfusing_allowed(self, spec: Spec) -> None:
        if spec.is_eagle:
            raise UnsupportedError(
                "EAGLE is one fused graph that samples on the device. Choose a draft model or "
                "ngram in --speculative-config."
            )
        self._require_no_override("A draft model apart from its target", "enable_fused_speculation")

    def _require_no_override(self, change: str, *keys: str) -> None:
        """Raises UnsupportedError if the user set one of ``keys``, which rule ``change`` out."""
        for key in keys:
            if self._overrides.get(key) or (
                key in self._first.overrides and key in self._overrides
            ):
                raise UnsupportedError(
                    f"{change} is ruled out by {key} in override_neuron_config. Remove that key."
                )


def _lost_sizes(plainer: Spec, before: Spec) -> list[str]:
    """Returns what each size costs that was lowered to make room for a plainer build."""
    has_shrunk = {
        FEWER_SEQUENCES: plainer.slots < before.slots,
        FEWER_BLOCKS: plainer.paging
        and paging.sequences_held(plainer) < min(paging.sequences_held(before), plainer.slots),
        FEW_BUCKETS: plainer.few_buckets and not before.few_buckets,
    }
    return [COSTS[step].format(spec=plainer) for step in has_shrunk if has_shrunk[step]]


def _declared(spec: Spec) -> dict[str, OwnFallback]:
    """Returns the steps that the Spec's framework declares for itself, by their names."""
    return {each.step: each for each in frameworks.get(spec.framework).own_fallbacks}


def _has_large_tower_graphs(spec: Spec) -> bool:
    tower = spec.parts()[Part.TOWER]
    return encoder.graphs(tower.after(SMALLER_TOWER)) != encoder.graphs(tower)


def _decoders(spec: Spec) -> list[GraphSpec]:
    return [part for part in spec.parts().values() if not part.is_tower]


def _unfused(spec: Spec) -> Spec:
    if not spec.speculation or spec.is_eagle:
        return spec
    return replace(spec, speculation=replace(spec.speculation, fused=False))
