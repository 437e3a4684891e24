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
from pathlib import Path
from typing import Any, NamedTuple

from vllm_neuron.cli import lengths, padding
from vllm_neuron.cli.output import Report
from vllm_neuron.cli.plan import choosing, commands, explanation, reading, speed
from vllm_neuron.cli.plan.choosing import Goal
from vllm_neuron.cli.plan.options import Option, Sizer
from vllm_neuron.cli.plan.reading import Wanted
from vllm_neuron.machine.instances import INSTANCES, Instance
from vllm_neuron.settings import precision

__all__ = ["Goal", "Traffic", "plan"]
_IN_FULL = "with nothing cut and with the weights as asked"


class Traffic(NamedTuple):
    """A file of prompt lengths, with the options that say how to choose buckets for it."""

    file: Path
    column: str | None
    buckets: int | None
    multiple: int


def plan(
    model: str,
    instance: str,
    user_args: dict[str, Any],
    traffic: Traffic | None,
    goal: Goal | None = None,
) -> Report:
    """The report is ok only if its ``command`` serves the model on one instance."""
    if instance not in INSTANCES:
        raise ValueError(f"--instance {instance} is unknown. Choose among {', '.join(INSTANCES)}.")
    if traffic:  # A paged cache prefills in chunks, whose lengths are not the prompts'.
        user_args = user_args | {"enable_prefix_caching": False}
    with _quiet():
        return _Planner(reading.read(model, user_args), instance, traffic, goal or Goal()).report()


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
    def __init__(self, wanted: Wanted, instance: str, traffic: Traffic | None, goal: Goal) -> None:
        if not wanted.spec.task.generates and (goal.max_token_ms or goal.requests_per_second):
            raise ValueError(
                "This model generates no text, so its speed is not estimated. Remove "
                "--max-token-ms and --requests-per-second."
            )
        self._instance, self._machine = instance, INSTANCES[instance]
        self._traffic, self._goal = traffic, goal
        self._sample = lengths.read(traffic.file, traffic.column) if traffic else None
        self._as_asked = Sizer(wanted)

    def report(self) -> Report:
        machine, spec = self._machine, self._as_asked.wanted.spec
        sizer, options = self._on_one_instance()
        chosen = choosing.best(sizer, machine, options, self._goal)
        data: dict[str, Any] = {
            "model": spec.model.path,
            "instance": self._instance,
            "dtype": spec.dtype,
            "goal": self._goal.name,
            "degrees": list(map(vars, options)),
        }
        if _is_unsupported(options):
            problem = options[0].problem
            return Report(data | {"would_fit": [], "error": problem}, [problem], ok=False)
        heading = (
            f"{spec.model.path} in {spec.dtype} on {self._instance} ({machine.cores} cores of "
            "16 GiB). Weights and cache are for each core."
        )
        report = Report(data, [heading, explanation.degrees(options), ""], ok=False)
        if chosen:
            self._recommend(report, sizer.wanted, chosen)
        else:
            problem = max(reversed(options), key=lambda option: option.lacks_memory).problem
            data["would_fit"] = others = self._instances(sizer, whole=False)
            where = ", ".join(others) or "no single Inf2 or Trn1 instance"
            report.parts.append(f"Nothing fits in one stage. {problem} It fits on {where}.")
        if not (any(each.is_whole for each in options) and sizer is self._as_asked):
            self._offer_more(report, chosen)
        if spec.task.generates and ("chosen" in data or "pipeline" in data):
            data["estimate_basis"] = speed.basis(spec)
            report.parts[2:2] = [data["estimate_basis"]]
        return report

    def _on_one_instance(self) -> tuple[Sizer, list[Option]]:
        """Like the engine, this holds a quantized checkpoint in 8 bits if nothing else fits."""
        sizer, machine = self._as_asked, self._machine
        options = [sizer.option(machine, tp) for tp in machine.degrees]
        is_too_large = all(each.problem for each in options) and not _is_unsupported(options)
        if is_too_large and precision.may_narrow(sizer.wanted.spec):
            sizer = Sizer(sizer.wanted.with_8_bit_weights())
            options = [sizer.option(machine, tp) for tp in machine.degrees]
        return sizer, options

    def _instances(self, sizer: Sizer, whole: bool) -> list[str]:
        """Returns the instances on which the model fits, with its ``whole`` sizes or with any."""

        def fits(other: Instance) -> bool:
            options = (sizer.option(other, tp) for tp in other.degrees[-2:])
            return any(each.is_whole if whole else not each.problem for each in options)

        return [name for name, other in INSTANCES.items() if fits(other)]

    def _recommend(self, report: Report, wanted: Wanted, option: Option) -> None:
        data, lines = self._explained(wanted, option)
        data["command"] = data.pop("commands")[0]
        if "host_memory" in data["warnings"]:
            data["warning"] = data["warnings"]["host_memory"]
        report.data |= data
        report.parts += lines
        report.ok = self._goal.allows(option)

    def _offer_more(self, report: Report, chosen: Option | None) -> None:
        """Names the larger instances, or a pipeline, that would give what this instance cannot."""
        larger = self._instances(self._as_asked, whole=True) if chosen else []
        if larger:
            report.data["would_fit_whole"] = larger
            report.parts += ["", f"It fits {_IN_FULL} on {', '.join(larger)}."]
        # A larger instance is simpler than several hosts, and faster.
        most_hosts = 1 if larger else choosing.MOST_HOSTS
        option = choosing.pipeline(self._as_asked, self._machine, self._goal, most_hosts)
        if not option or (chosen and not option.is_whole):
            if not chosen and self._as_asked.wanted.spec.task.generates:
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
            report.parts += [
                "",
                f"In stages, it {fits} on {option.hosts} x {self._instance}.",
                *lines,
            ]

    def _with_own_buckets(self, wanted: Wanted, option: Option) -> Option:
        """Sizes the option again, since each of the chosen buckets is a graph that takes memory."""
        sizer = Sizer(wanted.with_sizes(option.max_model_len, option.max_num_seqs))
        hosts = option.hosts if option.layers_by_stage else 0
        resized = sizer.option(self._machine, option.tensor_parallel_size, hosts)
        if resized.problem:
            raise ValueError(f"Those buckets do not fit, so lower --buckets. {resized.problem}")
        return replace(resized, is_cut=option.is_cut)

    def _explained(self, wanted: Wanted, option: Option) -> tuple[dict[str, Any], list[Any]]:
        """Returns what is said of a recommended option, for programs and for people."""
        is_narrowed, choice = wanted is not self._as_asked.wanted, None
        if (traffic := self._traffic) and (sample := self._sample):
            length = option.max_model_len
            choice = padding.choose(sample.counts, length, traffic.buckets, traffic.multiple)
            wanted = replace(wanted, spec=replace(wanted.spec, prefill_buckets=choice.chosen))
            option = self._with_own_buckets(wanted, option)
        goal, warnings = self._goal, explanation.warnings(wanted, option, self._machine)
        if is_narrowed:
            warnings["8_bits"] = (
                f"Unpacked to {wanted.spec.dtype}, the weights do not fit. Holding them in 8 bits "
                "changes the answers slightly."
            )
        if not goal.allows(option):
            warnings["too_slow"] = f"It is estimated to miss --max-token-ms {goal.max_token_ms:g}."
        data: dict[str, Any] = {"chosen": vars(option), "warnings": warnings}
        lines: list[Any] = [*explanation.described(wanted, option), *warnings.values()]
        if goal.requests_per_second and option.tokens_per_second:
            demand = goal.requests_per_second * goal.output_tokens
            count = option.hosts * math.ceil(demand / option.tokens_per_second)
            data["instances_needed"] = count
            noun, verb = (
                ("request", "needs") if goal.requests_per_second == 1 else ("requests", "need")
            )
            lines.append(
                f"{goal.requests_per_second:g} {noun} a second with {goal.output_tokens} output "
                f"tokens each {verb} at least {count} x {self._instance}."
            )
        if choice and (sample := self._sample):
            data |= {"lengths": sample.as_json(), "buckets": vars(choice)}
            lines += ["", *sample.as_text(), "", *padding.plot(sample.counts, choice)]
        data["compile_command"] = commands.compile_(wanted, option)
        data["commands"] = commands.serve(wanted, option)
        lines += ["", "To compile ahead of time, on one machine:", data["compile_command"], ""]
        lines.append(
            "To serve:"
            if option.hosts == 1
            else f"To serve, set HOST_0 to HOST_{option.hosts - 1} to the hosts' addresses, and "
            "run one line on each. The first host answers requests."
        )
        return data, [*lines, *data["commands"]]
