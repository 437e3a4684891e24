"""The `plan` command.

It runs the engine's own sizing for each tensor-parallel degree of an instance, and recommends one.
If one instance is too small, it also proposes a pipeline.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vllm_neuron.cli import lengths, padding
from vllm_neuron.cli.output import Report
from vllm_neuron.cli.plan import chart, choosing, commands, explanation, reading, speed
from vllm_neuron.cli.plan.choosing import Goal
from vllm_neuron.cli.plan.line import parse
from vllm_neuron.cli.plan.options import Option, Sizer
from vllm_neuron.cli.plan.place import Place
from vllm_neuron.cli.plan.reading import Wanted
from vllm_neuron.cli.plan.speed import Request
from vllm_neuron.machine import cores
from vllm_neuron.machine.instances import INSTANCES
from vllm_neuron.machine.interpreter import temporary_variables
from vllm_neuron.settings import pipeline, precision
from vllm_neuron.settings.flag_names import flag_of

__all__ = ["Goal", "Request", "Traffic", "plan"]
_IN_FULL = "with nothing cut and with the weights as asked"


class Traffic(NamedTuple):
    """A file of prompt lengths, with the options that say how to choose buckets for it."""

    file: Path
    column: str | None
    buckets: int | None
    multiple: int


def plan(
    words: list[str],
    instance: str,
    some_cores: str | None = None,
    goal: Goal | None = None,
    request: Request | None = None,
    traffic: Traffic | None = None,
) -> Report:
    """``words`` are a launch line. The report is ok only if it has one for the hosts asked for."""
    line = parse(words)
    if visible := line.variables.pop(cores.VISIBLE, None):
        some_cores = some_cores or (visible if "-" in visible else f"{visible}-{visible}")
    line.variables.pop("VLLM_HOST_IP", None)  # It differs between hosts.
    place = Place.of(instance, some_cores)
    if traffic:  # A paged cache prefills in chunks, whose lengths are not the prompts'.
        for name in "enable_prefix_caching", "enable_chunked_prefill":
            if line.flags.setdefault(name, False):
                raise ValueError(f"--lengths needs a slot cache. Remove {flag_of(name)}.")
    with temporary_variables(line.variables), _quiet():
        wanted = reading.read(line)
        return _Planner(wanted, place, goal or Goal(), request or Request(), traffic).report()


@contextmanager
def _quiet() -> Iterator[None]:
    """Otherwise each layout would repeat the same log messages."""
    loggers = [logging.getLogger(name) for name in ("vllm_neuron", "transformers")]
    levels = [each.level for each in loggers]
    for each in loggers:
        each.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)


def _is_unsupported(options: list[Option]) -> bool:
    """Whether the model is refused for a cause that no other instance would remove."""
    return all(option.problem and not option.lacks_memory for option in options)


class _Planner:
    def __init__(
        self, wanted: Wanted, place: Place, goal: Goal, request: Request, traffic: Traffic | None
    ) -> None:
        self._generates, flags = wanted.spec.task.generates, wanted.flags
        if not self._generates and (goal.max_token_ms or goal.requests_per_second):
            raise ValueError(
                "This model generates no text, so its speed is not estimated. Remove "
                "--max-token-ms and --requests-per-second."
            )
        self._place, self._traffic, self._goal = place, traffic, goal
        # What the line says of the layout. A degree may also come from an override.
        self._degree = flags.get("tensor_parallel_size")
        self._replicas = wanted.line.flags.get("data_parallel_size")
        self._stages, self._hosts = pipeline.count(flags), flags.get("nnodes", 1)
        if self._hosts > 1 and (self._replicas or 1) > 1:
            raise ValueError(
                "Replicas are planned for one instance. Remove --nnodes or --data-parallel-size."
            )
        self._sample = sample = lengths.read(traffic.file, traffic.column) if traffic else None
        counts = sample.counts if sample else {}
        mean = sum(size * count for size, count in counts.items()) // (sum(counts.values()) or 1)
        self._request = request.completed(wanted.longest, "max_model_len" in flags, mean)
        self._asked_length = self._request.length if request.input_tokens else 0
        self._as_asked = Sizer(wanted, self._request)

    def report(self) -> Report:
        place, spec = self._place, self._as_asked.wanted.spec
        sizer, options = self._in_the_table()
        chosen = choosing.best(options, self._goal, self._request.length)
        data: dict[str, Any] = {
            "model": spec.model.path,
            "instance": place.instance,
            "dtype": spec.dtype,
            "goal": self._goal.name,
            "degrees": list(map(vars, options)),
        }
        is_pinned = bool(self._degree or self._replicas or self._stages > 1)
        others = [sizer.sizes(tp) for tp in place.degrees] if is_pinned and not chosen else options
        if _is_unsupported(others) and not chosen:
            problem = others[0].problem
            return Report(data | {"would_fit": [], "error": problem}, [problem], ok=False)
        heading = f"{spec.model.path} in {spec.dtype} on {place}, with 16 GiB for each core."
        report = Report(data, [heading, explanation.degrees(options), ""], ok=False)
        if chosen:
            self._recommend(report, sizer.wanted, chosen)
        else:
            self._say_what_fits(report, sizer, options, others)
        holds_all = any(each.is_whole for each in others) and sizer is self._as_asked
        if not (holds_all or (is_pinned and not all(each.problem for each in others))):
            self._offer_more(report, chosen)
        if self._generates and ("chosen" in data or "pipeline" in data):
            data["typical_request"] = vars(self._request)
            data["estimate_basis"] = speed.basis(spec)
            report.parts[2:2] = [explanation.typical(self._request), data["estimate_basis"]]
        return report

    def _in_the_table(self) -> tuple[Sizer, list[Option]]:
        """Like the engine, this holds a quantized checkpoint in 8 bits if nothing else fits."""
        sizer, degrees = self._as_asked, [self._degree] if self._degree else self._place.degrees
        options = [self._option(sizer, tp) for tp in degrees]
        is_too_large = all(each.problem for each in options) and not _is_unsupported(options)
        if is_too_large and precision.may_narrow(sizer.wanted.spec):
            sizer = Sizer(sizer.wanted.with_8_bit_weights(), self._request)
            options = [self._option(sizer, tp) for tp in degrees]
        return sizer, options

    def _option(self, sizer: Sizer, tp: int) -> Option:
        at = partial(sizer.option, self._place, tp, self._stages, self._hosts, self._replicas)
        if "max_num_seqs" in sizer.wanted.flags:
            return at()
        return choosing.with_batch_for(self._goal, at(), at)

    def _say_what_fits(
        self, report: Report, sizer: Sizer, options: list[Option], others: list[Option]
    ) -> None:
        """``others`` are the place's degrees with one stage, whatever the line asks for."""
        problem = max(reversed(options), key=lambda option: option.lacks_memory).problem or ""
        # The engine's advice to use more cores gives way to the layouts that do exist.
        problem = problem.replace(", or more cores", "").removesuffix(" Use more cores.")
        degrees = [each.tensor_parallel_size for each in others if not each.problem]
        if degrees:
            report.data |= {"would_fit": [self._place.instance], "would_fit_degrees": degrees}
            named = " or ".join(map(str, degrees))
            remedy = f"One replica in one stage fits with --tensor-parallel-size {named}."
        else:
            report.data["would_fit"] = instances = self._instances(sizer, whole=False)
            remedy = f"It fits on {', '.join(instances) or 'no single Inf2 or Trn1 instance'}."
        report.parts.append(f"Nothing fits as asked. {problem} {remedy}")

    def _instances(self, sizer: Sizer, whole: bool) -> list[str]:
        """Returns the instances on which the model fits, with its ``whole`` sizes or with any."""
        # The engine would raise an open length only if the usual one fits, and that takes time.
        sizer = Sizer(replace(sizer.wanted, longest=0), self._request)

        def fits(degrees: tuple[int, ...]) -> bool:
            options = (sizer.sizes(tp) for tp in reversed(degrees[-2:]))
            return any(each.is_whole if whole else not each.problem for each in options)

        return [name for name, other in INSTANCES.items() if fits(other.degrees)]

    def _recommend(self, report: Report, wanted: Wanted, option: Option) -> None:
        data, lines = self._explained(wanted, option)
        if option.hosts == 1:
            data["command"] = data.pop("commands")[0]
        if "host_memory" in data["warnings"]:
            data["warning"] = data["warnings"]["host_memory"]
        report.data |= data
        report.parts += lines
        report.ok = self._goal.allows(option) and option.max_model_len >= self._asked_length

    def _offer_more(self, report: Report, chosen: Option | None) -> None:
        """Names the larger instances, or a pipeline, that would give what this place cannot."""
        place, larger = self._place, self._instances(self._as_asked, whole=True) if chosen else []
        if larger:
            report.data["would_fit_whole"] = larger
            report.parts += ["", f"It fits {_IN_FULL} on all the cores of {', '.join(larger)}."]
        # A larger instance is simpler than several hosts, and faster.
        most_hosts = 1 if larger or not place.is_whole else choosing.MOST_HOSTS
        option = choosing.pipeline(self._as_asked, place, most_hosts)
        if not option or (chosen and not option.is_whole):
            if not chosen and self._generates and place.is_whole:
                report.parts.append(
                    f"No pipeline on up to {choosing.MOST_HOSTS} of these instances can serve it."
                    if choosing.HAS_PIPELINES
                    else "A pipeline over several instances needs vLLM 0.16 or later."
                )
        elif not chosen and option.hosts == 1:
            report.parts.append("")
            self._recommend(report, self._as_asked.wanted, option)
        else:
            report.data["pipeline"], lines = self._explained(self._as_asked.wanted, option)
            fits = f"fits {_IN_FULL}" if chosen else "fits"
            report.parts += ["", f"In stages, it {fits} on {option.hosts} x {place}.", *lines]

    def _with_buckets(
        self, wanted: Wanted, option: Option, buckets: list[int]
    ) -> tuple[Wanted, Option]:
        """Sizes the option again, since each of the chosen buckets is a graph that takes memory."""
        wanted = wanted.with_sizes(option.max_model_len, option.max_num_seqs).with_buckets(buckets)
        layout = option.tensor_parallel_size, option.pipeline_parallel_size, option.hosts
        resized = Sizer(wanted, self._request).option(self._place, *layout, option.replicas)
        if resized.problem:
            raise ValueError(f"Those buckets do not fit, so lower --buckets. {resized.problem}")
        return wanted, replace(resized, is_cut=option.is_cut)

    def _explained(self, wanted: Wanted, option: Option) -> tuple[dict[str, Any], list[Any]]:
        """Returns what is said of a recommended option, for programs and for people."""
        as_asked, choice, place, goal = self._as_asked.wanted, None, self._place, self._goal
        is_narrowed = wanted is not as_asked
        if (traffic := self._traffic) and (sample := self._sample):
            length = option.max_model_len
            choice = padding.choose(sample.counts, length, traffic.buckets, traffic.multiple)
            wanted, option = self._with_buckets(wanted, option, choice.chosen)
        warnings = explanation.warnings(as_asked, option, place)
        if is_narrowed:
            warnings["8_bits"] = (
                f"Unpacked to {wanted.spec.dtype}, the weights do not fit. Holding them in 8 bits "
                "changes the answers slightly."
            )
        if not goal.allows(option):
            warnings["too_slow"] = f"It is estimated to miss --max-token-ms {goal.max_token_ms:g}."
        if option.max_model_len < self._asked_length:
            warnings["too_short"] = (
                f"A typical request does not fit, so the figures are for one of "
                f"{option.max_model_len} tokens."
            )
        data: dict[str, Any] = {"chosen": vars(option), "warnings": warnings}
        lines: list[Any] = [*explanation.described(wanted, option), *warnings.values()]
        pods = 1
        if goal.requests_per_second and option.tokens_per_second:
            demand = goal.requests_per_second * self._request.output_tokens
            pods = math.ceil(demand / option.tokens_per_second)
            data["instances_needed"] = count = option.hosts * pods
            noun, verb = (
                ("request", "needs") if goal.requests_per_second == 1 else ("requests", "need")
            )
            lines.append(
                f"{goal.requests_per_second:g} typical {noun} a second {verb} at least {count} x "
                f"{place}."
            )
        if choice and (sample := self._sample):
            data |= {"lengths": sample.as_json(), "buckets": vars(choice)}
            lines += ["", *sample.as_text(), "", *padding.plot(sample.counts, choice)]
        data["compile_command"] = commands.compile_(wanted.line, option)
        data["commands"] = commands.serve(wanted.line, option)
        data["values"] = chart.values(wanted, option, place, pods)
        lines += ["", "To compile ahead of time, on one machine:", data["compile_command"], ""]
        lines.append(
            "To serve:"
            if option.hosts == 1
            else f"To serve, set HOST_0 to HOST_{option.hosts - 1} to the hosts' addresses, and "
            "run one line on each. The first host answers requests."
        )
        return data, [
            *lines,
            *data["commands"],
            "",
            *chart.described(data["values"], wanted, place),
        ]
