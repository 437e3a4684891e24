"""A device call that never returns ends the process that made it, with the cause."""

import math
import signal
import subprocess
import sys
import time

import psutil
import pytest

from vllm_neuron.device.interface import Capabilities, GraphCounts
from vllm_neuron.errors import DeviceLostError
from vllm_neuron.ipc.process import Child
from vllm_neuron.ipc.watchdog import WatchedDevice

HANGING = """
import ctypes, sys, types
from vllm_neuron.ipc.watchdog import WatchedDevice

def call(name):
    while name == sys.argv[1]:
        ctypes.PyDLL(None).pause()  # This keeps the interpreter's lock.

device = types.SimpleNamespace(
    capabilities=None,
    graph_counts=None,
    submit=lambda rows: call("submit") or (lambda: call("collect")),
    set_adapter=lambda index, path: call("set_adapter"),
    clear_cache=lambda blocks: call("clear_cache"),
    close=lambda: call("close"),
)
watched = WatchedDevice(device, 1)
watched.submit([])()
watched.set_adapter(0, None)
watched.clear_cache()
watched.close()
"""


def test_each_call_is_watched():
    processes = {
        call: subprocess.Popen([sys.executable, "-c", HANGING, call], stderr=subprocess.PIPE)
        for call in ("submit", "collect", "set_adapter", "clear_cache", "close")
    }
    try:
        for call, process in processes.items():
            log = process.communicate(timeout=60)[1].decode()
            assert process.returncode == 1, call
            assert "Timeout (0:00:01)!" in log and "in _within_step_timeout" in log
            assert "line 7 in call" in log
    finally:
        for process in processes.values():
            process.kill()


class SlowDevice:
    def __init__(self):
        self.capabilities, self.graph_counts = Capabilities(cache_bytes=1), GraphCounts()

    def submit(self, rows):
        time.sleep(0.05)
        return lambda: rows

    def clear_cache(self, blocks):
        raise RuntimeError("The call failed.")

    def close(self):
        pass


def test_neither_idling_nor_many_calls_in_a_row_count_as_a_hang():
    device = WatchedDevice(SlowDevice(), 1)
    for step in range(40):
        pending = device.submit([step])
    with pytest.raises(RuntimeError):
        device.clear_cache()
    time.sleep(2)
    assert pending() == [39]
    device.close()


def test_a_limit_beyond_the_timers_range():
    assert WatchedDevice(SlowDevice(), 1e30).submit([1])() == [1]


def stopped_child():
    before = set(psutil.Process().children())
    child = Child(sys.executable)
    (process,) = set(psutil.Process().children()) - before
    process.suspend()
    return child


def test_a_hung_child_blocks_neither_sending_nor_closing():
    with pytest.raises(DeviceLostError, match="no answer in 1 s"):
        stopped_child().tell(1, "submit", "more than a socket holds" * 100_000)
    child = stopped_child()
    child.tell(math.inf, "call", "clear_cache")  # This is the limit in CPU mode.
    assert child.end(0.1) == -signal.SIGKILL
