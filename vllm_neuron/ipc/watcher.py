"""The watchdog's process. It is run as a script, and imports only the standard library."""

from __future__ import annotations

import mmap
import os
import select
import signal
import sys
import time

CALLS = ("submit", "collect", "set_adapter", "clear_cache", "close")
# Two shared 64-bit words: the running call's serial number (0 for none), and its index in CALLS.
SHARED_BYTES = 16
DUMP_SIGNAL = signal.SIGRTMIN + 7  # Programs often have their own use for SIGUSR1 and SIGUSR2.
_TICK_SECONDS = 0.25
_DUMP_SECONDS = 1


def main(parent: int, memory: int, limit: float) -> None:
    shared = memoryview(mmap.mmap(memory, SHARED_BYTES)).cast("q")
    # Ticks are counted in place of clock time, so that a paused container is not taken for hung.
    watched, waited = 0, 0.0
    while waited < limit:
        is_dismissed = select.select([sys.stdin], [], [], _TICK_SECONDS)[0]
        if is_dismissed or os.getppid() != parent:
            return
        serial = shared[0]
        waited = waited + _TICK_SECONDS if serial and serial == watched else 0.0
        watched = serial
    try:
        sys.stderr.write(
            f"ERROR The device gave no answer in {limit:g} s to the call `{CALLS[shared[1]]}`, so "
            f"process {parent} is ended. Its stacks follow. Raise VLLM_NEURON_STEP_TIMEOUT if a "
            "step really takes that long. With VLLM_NEURON_PYTHON, a hung device is restarted.\n"
        )
        sys.stderr.flush()
        os.kill(parent, DUMP_SIGNAL)
        time.sleep(_DUMP_SECONDS)
    finally:
        if os.getppid() == parent:
            os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
