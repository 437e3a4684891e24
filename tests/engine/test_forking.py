"""The LLM class forks its engine once the settings are resolved. Other tests have one thread."""

import os
import subprocess
import sys

from tests.support.engines import variables

PROGRAM = """
import os, signal, sys, torch
from vllm import EngineArgs

torch.set_num_threads(2)
EngineArgs(model=sys.argv[1], max_model_len=256).create_engine_config()
assert torch.get_num_threads() == 2
if not (child := os.fork()):
    signal.alarm(30)
    torch.ones(1 << 22).exp()
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_forked_engine_can_compute_on_several_threads(models):
    model = models.get("llama", vocab_size=65536)
    environment = os.environ | variables("cpu") | {"OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", PROGRAM, model.path]
    assert subprocess.run(command, env=environment).returncode == 0
