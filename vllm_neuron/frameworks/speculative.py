"""One Device over a target, its draft model and, if there is one, the graph that fuses them."""

from __future__ import annotations

from dataclasses import replace

from vllm_neuron.device.interface import Device, Pending, Result, Row, Tally, Want
from vllm_neuron.device.spec import Spec


class SpeculativeDevice:
    """Fused graphs are greedy and return no logits, so other requests draft and verify."""

    def __init__(
        self, spec: Spec, target: Device, draft: Device, fused: Device | None = None
    ) -> None:
        self._spec = spec
        self._target, self._draft, self._fused = target, draft, fused
        self._parts = [each for each in (target, draft, fused) if each]
        self.tally = Tally()
        self.caps = replace(
            target.caps,
            cache_bytes=sum(each.caps.cache_bytes for each in self._parts),
            chains=False,
            drafts=True,
            fuses=fused is not None,
        )

    def submit(self, rows: list[Row]) -> Pending:
        results = self._guess([row for row in rows if row.want is Want.DRAFTS])
        runs = [row for row in rows if row.want is Want.RUN]
        plain = [row for row in rows if row.want not in (Want.DRAFTS, Want.RUN)]
        for device, own in (self._fused, runs), (self._target, plain):
            if device and own:  # One at a time, since they share the cores.
                results.update(zip((row.slot for row in own), device.submit(own)(), strict=True))
        for name, part in zip(("", "draft-", "fused-"), self._parts, strict=False):
            self.tally.add({name + graph: counts for graph, counts in part.tally.take().items()})
        return lambda: [results[row.slot] for row in rows]

    def set_adapter(self, index: int, path: str | None) -> None:
        self._target.set_adapter(index, path)

    def clear_cache(self) -> None:
        for part in self._parts:
            part.clear_cache()

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def _guess(self, rows: list[Row]) -> dict[int, Result]:
        """The draft's greedy tokens. It holds them all afterwards, but the last."""
        guesses = {row.slot: Result() for row in rows}
        # After a run that was accepted whole, the draft is one token behind.
        behind = [row for row in rows if row.start and len(row.tokens) == 2]
        if behind:
            self._draft.submit([Row(r.slot, r.start, r.tokens[:1], Want.NOTHING) for r in behind])()
        rows = [
            Row(row.slot, row.start + (row in behind), row.tokens[row in behind :], Want.TOKEN)
            for row in rows
        ]
        for _ in range(self._spec.lookahead):
            if not (rows := [row for row in rows if row.end < self._spec.max_len]):
                break
            pairs = zip(rows, self._draft.submit(rows)(), strict=True)
            results = [(row, result) for row, result in pairs if result.is_finite]
            for row, result in results:
                guesses[row.slot].tokens += result.tokens
            rows = [Row(row.slot, row.end, result.tokens, Want.TOKEN) for row, result in results]
        return guesses
