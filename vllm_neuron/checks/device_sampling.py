"""The part of the check at start that tries the samplers in a device's graphs."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from vllm_neuron.checks import sampler
from vllm_neuron.checks.probe import Probe, difference_of, gap
from vllm_neuron.device.interface import LAST_SAMPLED, Mode, Outputs, Result, Row
from vllm_neuron.sampling.types import ExactSampling


def check(probe: Probe, tokens: list[int], prefilled: Result) -> None:
    """``prefilled`` is the Result of a prefill of ``tokens``. Faults go into the report."""
    _check_exact_sampler(probe, tokens, prefilled)
    if probe.report.sampler_fault:  # The other checks depend on the sampler's tokens.
        return
    if probe.capabilities.feeds_back_tokens:
        _check_fed_back_token(probe, tokens[:-1], len(tokens) - 2)
    if probe.capabilities.keeps_last_tokens:
        _check_fed_back_token(probe, tokens[:-1], 0)
    _check_fused_graph(probe, tokens[:-1])
    if probe.capabilities.can_choose_graphs:
        _check_fused_graph(probe, tokens[:-1], in_largest_graph=True)


def _check_exact_sampler(probe: Probe, tokens: list[int], prefilled: Result) -> None:
    """Tries the exact sampler in a prefill and in a decode, which are different graphs."""
    if not probe.capabilities.has_exact_sampler:
        return

    def run(start: int, sampling: ExactSampling) -> Result:
        slot = probe.spec.slots - 1  # A wrong offset into the counts would not show in slot 0.
        probe.rewind(tokens, start, slot)
        row = probe.row(slot, tokens, start, len(tokens), Outputs.TOKEN_AND_LOGITS)
        return probe.device.submit([replace(row, sampling=sampling)])()[0]

    assert prefilled.logits is not None
    for start in 0, len(tokens) - 1:
        fault = sampler.first_fault(prefilled.logits[0], partial(run, start))
        probe.report.sampler_fault = probe.report.sampler_fault or fault
    if probe.capabilities.applies_masks and not probe.report.sampler_fault:
        _check_masks(probe, tokens, prefilled)


def _check_masks(probe: Probe, tokens: list[int], prefilled: Result) -> None:
    """The graph that applies masks must find the logits that another graph has kept."""
    slot, end = probe.spec.slots - 1, len(tokens)
    probe.send([probe.row(slot, tokens, 0, end, Outputs.KEPT)])

    def run(is_largest: bool, sampling: ExactSampling) -> Result:
        row = Row(slot, end - 1, tokens[-1:], Outputs.TOKEN_AND_LOGITS, sampling)
        row.mode, row.in_largest_graph = Mode.SAMPLE, is_largest
        return probe.device.submit([row])()[0]

    assert prefilled.logits is not None
    for is_largest in False, True:
        fault = sampler.mask_fault(prefilled.logits[0], partial(run, is_largest))
        if (
            not difference_of(run(is_largest, ExactSampling(())), prefilled)
            <= probe.report.tolerance
        ):
            fault = "it does not keep the logits that are to be masked"
        probe.report.mask_fault = probe.report.mask_fault or fault


def _check_fed_back_token(probe: Probe, tokens: list[int], start: int) -> None:
    """A decode must give the same logits whether its token is fed back or sent by the host.

    The token comes from a Row that begins at ``start``.
    """
    end = len(tokens)
    probe.send([probe.row(0, tokens, 0, end - 1)])
    pending = probe.device.submit([probe.row(0, tokens, start, end)])
    following = probe.device.submit([probe.row(0, [*tokens, LAST_SAMPLED], end, end + 1)])
    tokens = tokens + pending()[0].tokens
    fed_back = probe.copy_of(following()[0])
    probe.rewind(tokens, end)
    (sent,) = probe.send([probe.row(0, tokens, end, end + 1)])
    if not difference_of(fed_back, sent) <= probe.report.tolerance:
        probe.report.sampler_fault = "the next decode does not get the token that it sampled"


def _check_fused_graph(probe: Probe, tokens: list[int], in_largest_graph: bool = False) -> None:
    """The fused graph returns only tokens, which must be the target's likeliest."""
    if not probe.capabilities.has_fused_speculation:
        return
    length = len(tokens)
    for start in 0, length:  # The first call is a prefill, and the second drafts and verifies.
        row = probe.row(0, tokens, start, len(tokens), Outputs.TOKEN)
        row.mode, row.in_largest_graph = Mode.DRAFT_AND_VERIFY, in_largest_graph
        tokens = tokens + probe.send([row])[0].tokens[:1]
    if probe.report.sampler_fault:
        return
    gaps = []
    for end in length, length + 1:
        (result,) = probe.send([probe.row(0, tokens, 0, end)])
        assert result.logits is not None
        gaps.append(gap(result.logits[0], tokens[end], 1))
    if not max(gaps) <= 4 * probe.report.tolerance:
        probe.report.sampler_fault = "the fused graph's tokens are not the target's likeliest"
