"""Runs the real Lighteval, in an environment of its own and with no download."""

import functools
import json
import os
import subprocess
from pathlib import Path

from tests.support import sdk

TASKS = Path(__file__).parents[2] / "examples" / "lighteval_tasks.py"
READ_DETAILS = """
import json, pathlib, sys
import pyarrow.parquet
rows = {}
for file in pathlib.Path(sys.argv[1]).rglob("details_*.parquet"):
    for row in pyarrow.parquet.read_table(file).to_pylist():
        rows[f"{row['doc']['task_name']} {row['doc']['query']}"] = row["model_response"]
print(json.dumps(rows))
"""


@functools.cache
def python():
    pins = f"-r requirements/vllm-{sdk.VLLM}.txt -r requirements/lighteval.txt"
    found = sdk.environment(f"lighteval-{sdk.VLLM}", f"{pins} -e .[lighteval]")
    # Its registry downloads this at import unless it is there. No task here reads it.
    (tasks,) = found.parents[1].glob("lib/python*/site-packages/lighteval/tasks/tasks")
    (tasks / "tinyBenchmarks.pkl").touch()
    return found


def environment(folder, **variables):
    for name in "punkt", "punkt_tab":  # Likewise.
        (folder / "nltk" / "tokenizers" / name).mkdir(parents=True, exist_ok=True)
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "NLTK_DATA": str(folder / "nltk")}
    return os.environ | offline | {"HF_DATASETS_CACHE": str(folder / "datasets")} | variables


def evaluate(backend, model, tasks, folder, **variables):
    """The scores by task, the responses by question, and the log."""
    folder.mkdir(exist_ok=True)
    words = [
        "lighteval",
        backend,
        model,
        tasks,
        "--custom-tasks",
        TASKS,
        "--save-details",
        "--json",
    ]
    done = subprocess.run(
        [python().with_name("vllm-neuron"), *words],
        env=environment(folder, **variables),
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    details = subprocess.check_output([python(), "-c", READ_DETAILS, folder])
    return json.loads(done.stdout)["results"], json.loads(details), done.stderr
