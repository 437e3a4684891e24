"""examples/three_servers.sh with tiny models, on a stand-in whose cores each take one process."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers

from tests.support import sdk
from tests.support.classifiers import classifier, logits, with_modules
from tests.support.engines import variables
from tests.support.manual import CHECKOUT
from tests.support.models import prompt, save
from tests.support.server import Server, assert_gone, free_port, wait_for


@pytest.mark.slow
@pytest.mark.skipif(
    sdk.IS_V0 or sdk.IS_REAL, reason="it needs a reranker, and the stand-in's cores"
)
def test_each_equals_hugging_face_on_cores_of_its_own(llama, tmp_path):
    reranker = classifier(tmp_path, "bert")
    embedder = save(reranker.hf.bert, tmp_path / "embedder")
    with_modules(
        embedder, ("Pooling", {"pooling_mode_mean_tokens": True}, None), ("Normalize", {}, None)
    )
    (cores := tmp_path / "cores").mkdir()
    for number in "0123":
        (cores / number).touch()
    port, log = free_port(), tmp_path / "log"
    env = os.environ | variables("static") | {
        "VLLM_NEURON_FRAMEWORK": "",
        "VLLM_NEURON_PYTHON": sdk.child_python(),
        "VLLM_CACHE_ROOT": sdk.fresh_cache(tmp_path),
        "SDK_ON_CPU_CORES": cores,
        "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
        "PORT": str(port),
        "GENERATOR": llama.path, "EMBEDDER": embedder.path, "RERANKER": reranker.path,
    }  # fmt: skip
    del env["VLLM_ENABLE_V1_MULTIPROCESSING"]
    flags = (
        "--host 127.0.0.1 --served-model-name m --dtype float32 --max-model-len 64 --max-num-seqs 2"
    )
    with log.open("w") as output:
        command = [CHECKOUT / "examples/three_servers.sh", *flags.split()]
        process = subprocess.Popen(
            command, env=env, stdout=output, stderr=output, start_new_session=True
        )
    generating, embedding, reranking = servers = [Server(process, port + n, log) for n in range(3)]
    try:
        wait_for(lambda: process.poll() is not None or all(map(Server.is_healthy, servers)), 900)
        assert process.poll() is None, generating.log[-6000:]
        holders = [(cores / number).read_text() for number in "0123"]
        assert all(holders) and holders[0] == holders[1] and len(set(holders)) == 3

        tokens = prompt(9)
        assert generating.complete(tokens, 6) == llama.greedy(tokens, 6)
        (vector,) = embedding.http.post("/v1/embeddings", json={"input": tokens}).json()["data"]
        mean = embedder.hf(torch.tensor([tokens]))[0][0].mean(0).detach()
        assert vector["embedding"] == pytest.approx((mean / mean.norm()).tolist(), abs=1e-4)
        query, texts = "the rain", ["in line", "a stone"]
        ranked = reranking.http.post("/rerank", json={"query": query, "documents": texts}).json()
        tokenizer = transformers.AutoTokenizer.from_pretrained(reranker.path)
        for each in ranked["results"]:
            pair = tokenizer(query, texts.pop(texts.index(each["document"]["text"])))
            types = {name: torch.tensor([pair[name]]) for name in pair.keys() & {"token_type_ids"}}
            wanted = logits(reranker.hf, pair["input_ids"], **types).sigmoid().item()
            assert each["relevance_score"] == pytest.approx(wanted, abs=1e-4)
        assert not texts

        family = generating.descendants()
        generating.descendants(f"--port {port + 1}")[0].kill()
        assert process.wait(60) != 0
        assert_gone(family)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
