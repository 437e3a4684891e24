"""Passes messages from each stage of a pipeline to the next, and from the last to the first.

vLLM's process group moves the bytes. This adds what a server needs of it: a stage learns promptly
that its neighbour has gone, even while it is idle, and even if that host vanished without a word.
"""

from __future__ import annotations

import logging
import math
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm_neuron.pipeline.transport import Neighbours

logger = logging.getLogger(__name__)

_BEAT, _STOP = b"beat", b"stop"
# The beats also keep the group's own time limit from ending a stage that is idle or compiling.
_BEAT_SECONDS = 1
SILENCE_SECONDS = 30
_CLOSING_SECONDS = 2


class Ring:
    """One stage's two links. If either breaks, the process exits, and vLLM then ends the server."""

    def __init__(
        self, neighbours: Neighbours, deliver: Callable[[Any], None], on_stop: Callable[[], None]
    ) -> None:
        """``deliver`` gets each message, and must not wait. ``on_stop`` follows an orderly end."""
        # Loading can keep a healthy stage silent for long, so there is no limit until it serves.
        self._silence_limit = math.inf
        self._neighbours, self._turn = neighbours, threading.Lock()
        self._under_way: queue.Queue[Callable[[], object] | None] = queue.Queue()
        self._closed, self._silent_beats = threading.Event(), 0
        self._sender = _started(self._confirm_sends)
        self._receiver = _started(self._receive, deliver, on_stop)
        _started(self._watch)

    def send(self, message: Any) -> None:
        """Does not wait. The message is pickled at once, so the caller may go on to change it."""
        self._start_sending(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def limit_silence(self, seconds: float) -> None:
        self._silent_beats, self._silence_limit = 0, seconds

    def close(self) -> None:
        """Tells the other stages that this end is no failure."""
        self._closed.set()
        self._start_sending(_STOP)
        self._under_way.put(None)
        for thread in {self._sender, self._receiver} - {threading.current_thread()}:
            thread.join(_CLOSING_SECONDS)

    def _start_sending(self, message: bytes) -> None:
        with self._turn, self._reaching_next_stage():
            self._under_way.put(self._neighbours.start_sending(message))

    def _confirm_sends(self) -> None:
        while True:
            try:
                wait = self._under_way.get(timeout=_BEAT_SECONDS)
            except queue.Empty:
                self._start_sending(_BEAT)
                continue
            if wait is None:
                return
            with self._reaching_next_stage():
                wait()

    @contextmanager
    def _reaching_next_stage(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._fail(f"The next stage cannot be reached ({error}).")

    def _receive(self, deliver: Callable[[Any], None], on_stop: Callable[[], None]) -> None:
        try:
            while (message := self._neighbours.receive()) != _STOP:
                self._silent_beats = 0
                if message != _BEAT:
                    deliver(pickle.loads(message))
        except Exception as error:  # Whatever ends this thread would leave the pipeline hanging.
            self._fail(f"The stage before this one has gone ({error}).")
        if not self._closed.is_set():
            self.close()
            on_stop()

    def _watch(self) -> None:
        """Counts beats and not seconds, so that a pause of this very process blames no other."""
        while not self._closed.is_set():
            time.sleep(_BEAT_SECONDS)
            self._silent_beats += 1
            if self._silent_beats * _BEAT_SECONDS > self._silence_limit:
                self._fail(f"The stage before this one was silent for {self._silence_limit:g} s.")

    def _fail(self, cause: str) -> None:
        if not self._closed.is_set():
            logger.error("%s The pipeline stops.", cause)
            os._exit(1)  # Other threads are waiting for results that will never come.


def _started(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True, name="neuron-ring")
    thread.start()
    return thread
