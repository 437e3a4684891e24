"""Runs in NeMo's environment, and prints what its exporter returns."""

import json
import os
import shutil
import sys
import tempfile

import numpy as np
import safetensors.torch
from nemo_deploy import DeployPyTriton
from nemo_deploy.llm import NemoQueryvLLM
from nemo_export.vllm_exporter import vLLMExporter


def through_triton(exporter, text, port):
    server = DeployPyTriton(
        "m", model=exporter, http_port=port, allow_grpc=False, address="127.0.0.1"
    )
    server.deploy()
    server.run()
    try:
        return NemoQueryvLLM(f"127.0.0.1:{port}", "m").query_llm(
            [text], max_tokens=5, n_log_probs=1
        )
    finally:
        server.stop()


def failure(exporter, text, adapter):
    """What ``forward`` raises for a request whose adapter overflows."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(adapter, folder, dirs_exist_ok=True)
        tensors = safetensors.torch.load_file(f"{adapter}/adapter_model.safetensors")
        large = {name: each * 1e30 for name, each in tensors.items()}
        safetensors.torch.save_file(large, f"{folder}/adapter_model.safetensors")
        exporter.add_lora_models("large", folder)
        try:
            exporter.forward([text], lora_model_name="large")
        except RuntimeError as error:
            return str(error)
    return "nothing"


def main(model, text, port, *adapters):
    exporter, found = vLLMExporter(), {}
    exporter.export(model, model_format="hf", dtype="float32", enable_lora=True)
    found["greedy"] = exporter.forward([text], max_tokens=5, n_log_probs=2, n_prompt_log_probs=1)
    sampled = {"max_tokens": 9, "min_tokens": 9, "top_k": 5, "top_p": 0.95, "temperature": 1.5}
    found["sampled"] = [
        exporter.forward([text], seed=seed, **sampled)["token_ids"][0] for seed in (1, 1, 2)
    ]
    for name, path in zip("ab", adapters, strict=True):
        exporter.add_lora_models(name, path)
    found["adapted"] = [
        exporter.forward([text], max_tokens=5, lora_model_name=name)["token_ids"][0]
        for name in "aba"
    ]
    found["failure"] = failure(exporter, text, adapters[0])
    asked = {"compute_logprob": True, "n_top_logprobs": 2, "echo": True}
    found["ray"] = exporter.ray_infer_fn({"prompts": [text], "max_tokens": 5, **asked})
    found["triton"] = through_triton(exporter, text, int(port))
    if "VLLM_NEURON_FRAMEWORK" in os.environ:
        os.environ["VLLM_NEURON_FRAMEWORK"] = "torch-neuronx"
    embedder = vLLMExporter()
    embedder.export(model, model_format="hf", dtype="float32", task="embedding")
    found["embedding"] = embedder.model.embed([text])[0].outputs.embedding
    print("\nFOUND", json.dumps(found, default=np.ndarray.tolist))


if __name__ == "__main__":
    main(*sys.argv[1:])
