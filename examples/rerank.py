"""Answers a question from a few passages: retrieves some, reranks those, and reads the best.

A NeuronCore serves one process at a time, so each model runs in a process that ends before the next
one starts. three_servers.sh keeps all three running instead, each on cores of its own.
"""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import torch
from vllm import LLM, SamplingParams

T = TypeVar("T")

PASSAGES = [
    "Sydney is the largest city of Australia, and is often mistaken for its capital.",
    "Canberra is the capital of Australia, and has been the seat of its parliament since 1927.",
    "Vienna is the capital of Austria.",
    "Kangaroos live in Australia and New Guinea.",
    "Bread rises because yeast gives off carbon dioxide.",
    "The Nile flows north into the Mediterranean Sea.",
]


def retrieve(question: str, count: int = 3) -> list[str]:
    llm = LLM("sentence-transformers/all-MiniLM-L6-v2", max_model_len=128)
    vectors = torch.tensor([each.outputs.embedding for each in llm.embed([question, *PASSAGES])])
    return [PASSAGES[index] for index in (vectors[1:] @ vectors[0]).topk(count).indices]


def rerank(question: str, passages: list[str]) -> str:
    llm = LLM("cross-encoder/ms-marco-MiniLM-L6-v2", max_model_len=128)
    scores = [each.outputs.score for each in llm.score(question, passages)]
    return passages[scores.index(max(scores))]


def answer(question: str, passage: str) -> str:
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=256, max_num_seqs=1)
    chat = [{"role": "user", "content": f"{passage}\n\nAnswer from the text above: {question}"}]
    return llm.chat(chat, SamplingParams(temperature=0, max_tokens=24))[0].outputs[0].text


def apart(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(question: str = "What is the capital of Australia?") -> None:
    passages = apart(retrieve, question)
    print("Retrieved:", passages)
    best = apart(rerank, question, passages)
    print("Best:", best)
    print("Answer:", apart(answer, question, best))


if __name__ == "__main__":
    main(*sys.argv[1:])
