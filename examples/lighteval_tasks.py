"""Two tasks over ten local questions: one by log-likelihood, one generative.

vllm-neuron lighteval vllm examples/lighteval_model.yaml "capitals_choice|2,capitals_say|2" \\
    --custom-tasks examples/lighteval_tasks.py
"""

import json
import tempfile
from pathlib import Path

from lighteval.metrics.metrics import Metrics
from lighteval.tasks.lighteval_task import LightevalTaskConfig
from lighteval.tasks.requests import Doc

CAPITALS = {
    "France": "Paris",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Canada": "Ottawa",
    "Norway": "Oslo",
    "Egypt": "Cairo",
    "Australia": "Canberra",
    "Turkey": "Ankara",
}
CITIES = list(CAPITALS.values())

# Lighteval reads its rows from the hub or from a folder.
FOLDER = Path(tempfile.gettempdir(), "vllm-neuron-capitals")
FOLDER.mkdir(exist_ok=True)
ROWS = (json.dumps({"index": index, "country": country}) for index, country in enumerate(CAPITALS))
(FOLDER / "test.jsonl").write_text("\n".join(ROWS))


def ask(row: dict, task_name: str | None = None) -> Doc:
    gold = row["index"] % 3
    choices = [f" {CITIES[(row['index'] + offset - gold) % 10]}" for offset in range(3)]
    query = f"Question: Which city is the capital of {row['country']}?\nAnswer:"
    return Doc(task_name=task_name, query=query, choices=choices, gold_index=gold)


COMMON = {
    "prompt_function": ask,
    "hf_repo": str(FOLDER),
    "hf_subset": "default",
    "hf_avail_splits": ["test"],
    "evaluation_splits": ["test"],
    "few_shots_split": "test",
}
TASKS_TABLE = [
    LightevalTaskConfig(name="capitals_choice", metrics=[Metrics.loglikelihood_acc], **COMMON),
    LightevalTaskConfig(
        name="capitals_say",
        metrics=[Metrics.exact_match],
        generation_size=6,
        stop_sequence=["\n"],
        **COMMON,
    ),
]
