"""Times a model's graphs when it is loaded, and gives each call the fastest one that holds it.

A smaller graph is not always faster. On Trn1, one decode took 21.6 ms at a context length of 512
and 17.4 ms at 2,048, and batches of 1 and 2 were slower than one of 4 (measured by foxl-ai/kiln at
fc21e10). No count of bytes or operations predicts that.
"""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from vllm_neuron.errors import GraphError

logger = logging.getLogger(__name__)

SECONDS = 20  # After this long, no further graph is timed.
_CLEAR_WIN = 0.9  # A larger graph must take at most this share of the smaller one's time.
_CONFIRMATIONS = 7  # How many more times both graphs run if the larger one seems to win.


class Bucket(NamedTuple):
    """The kind and the sizes of a graph. Only graphs of one kind can take each other's calls."""

    kind: str
    batch: int
    width: int  # The number of tokens in each row.
    context_len: int = 0  # The number of cache positions that each row attends to, if that varies.

    def holds(self, batch: int, width: int, context_len: int) -> bool:
        return batch <= self.batch and width <= self.width and context_len <= self.context_len

    def __str__(self) -> str:
        context_len = f", context {self.context_len}" if self.context_len else ""
        return f"{self.kind} ({self.batch} x {self.width} tokens{context_len})"


def _size(bucket: Bucket) -> tuple[int, ...]:
    return bucket.width, bucket.batch * bucket.context_len, bucket.batch


class BucketChoice:
    """Until ``measure`` has run, every call keeps the smallest graph that holds it."""

    def __init__(self, buckets: Iterable[Bucket]) -> None:
        self._by_kind: dict[str, list[Bucket]] = {}
        for bucket in sorted(buckets, key=_size):
            self._by_kind.setdefault(bucket.kind, []).append(bucket)
        self._faster: dict[Bucket, list[Bucket]] = {}  # Each list starts with the fastest.

    @property
    def has_several_sizes(self) -> bool:
        return any(len(buckets) > 1 for buckets in self._by_kind.values())

    def choose(
        self, smallest: Bucket, batch: int, width: int, context_len: int = 0, largest: bool = False
    ) -> Bucket:
        """Returns the graph for a call of these sizes, which ``smallest`` holds.

        With ``largest``, it is the largest graph that holds the call, and not the fastest.
        """
        if largest:
            candidates = self._by_kind.get(smallest.kind, [])[::-1]
        elif not (candidates := self._faster.get(smallest, [])):
            return smallest
        fitting = (each for each in candidates if each.holds(batch, width, context_len))
        return next(fitting, smallest)

    def measure(self, prepare: Callable[[Bucket], Callable[[], object]]) -> None:
        """Warms the graphs up and times them. Raises GraphError if one fails.

        ``prepare`` returns a function that runs a graph on padding, and waits for it. The smallest
        graph of each kind always runs, and larger ones follow while there is time.
        """
        deadline, timer = time.monotonic() + SECONDS, _Timer(prepare)
        pairs = list(self._pairs())
        by_size = itertools.zip_longest(*self._by_kind.values())
        for rank, bucket in ((rank, each) for rank, row in enumerate(by_size) for each in row):
            if rank and time.monotonic() > deadline:
                logger.info("The warm-up ran out of time. Larger graphs start on their first use.")
                break
            if bucket:
                timer.run(bucket)
                if any(bucket in pair for pair in pairs) and time.monotonic() <= deadline:
                    timer.run(bucket)  # The first call may have been slow for other reasons.
        for _ in range(_CONFIRMATIONS):
            pairs = [pair for pair in pairs if timer.may_be_beaten(*pair)]
            if time.monotonic() <= deadline:
                for bucket in dict.fromkeys(itertools.chain(*pairs)):
                    timer.run(bucket)
        for smaller, larger in sorted(pairs, key=lambda pair: timer.best(pair[1])):
            if timer.is_beaten(smaller, larger):
                self._replace(smaller, larger, timer)

    def _pairs(self) -> Iterable[tuple[Bucket, Bucket]]:
        """Yields each graph with every other that could take some of its calls."""
        for buckets in self._by_kind.values():
            for one, other in itertools.permutations(buckets, 2):
                shared = tuple(map(min, one[1:], other[1:]))
                # If a graph smaller than ``one`` holds the calls that fit in both, it gets them.
                smaller = (each for each in buckets if each != one and one.holds(*each[1:]))
                if not any(each.holds(*shared) for each in smaller):
                    yield one, other

    def _replace(self, smaller: Bucket, larger: Bucket, timer: _Timer) -> None:
        faster = self._faster.setdefault(smaller, [])
        if not any(each.holds(*smaller[1:]) for each in faster):
            faster.append(larger)
            logger.info(
                "The graph %s took %.1f ms. Calls that fit go to %s, which took %.1f ms.",
                smaller, timer.best(smaller) * 1e3, larger, timer.best(larger) * 1e3,
            )  # fmt: skip


class _Timer:
    """Keeps the seconds of every call. Noise only ever adds to them."""

    def __init__(self, prepare: Callable[[Bucket], Callable[[], object]]) -> None:
        self._prepare = prepare
        self._seconds: dict[Bucket, list[float]] = {}

    def run(self, bucket: Bucket) -> None:
        call = self._prepare(bucket)
        started = time.perf_counter()
        try:
            call()
        except RuntimeError as error:
            raise GraphError(f"The graph {bucket} failed in the warm-up: {error}") from error
        self._seconds.setdefault(bucket, []).append(time.perf_counter() - started)

    def best(self, bucket: Bucket) -> float:
        return min(self._seconds[bucket])

    def may_be_beaten(self, smaller: Bucket, larger: Bucket) -> bool:
        are_warm = all(len(self._seconds.get(each, ())) > 1 for each in (smaller, larger))
        return are_warm and self.best(larger) <= _CLEAR_WIN * self.best(smaller)

    def is_beaten(self, smaller: Bucket, larger: Bucket) -> bool:
        """Whether the larger graph's warm calls, but for one, all beat the smaller one's best."""
        slowest = sorted(self._seconds[larger][1:])[-2:][0]
        return slowest <= _CLEAR_WIN * self.best(smaller)
