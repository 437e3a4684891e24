"""Serves a model through NeMo's exporter and PyTriton on loopback, and queries it."""

import sys

from nemo_deploy import DeployPyTriton
from nemo_deploy.llm import NemoQueryvLLM
from nemo_export.vllm_exporter import vLLMExporter


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", port: str = "8000") -> None:
    exporter = vLLMExporter()
    exporter.export(model, model_format="hf")
    server = DeployPyTriton(
        "demo", model=exporter, http_port=int(port), allow_grpc=False, address="127.0.0.1"
    )
    server.deploy()
    server.run()
    try:
        client = NemoQueryvLLM(f"127.0.0.1:{port}", "demo")
        print(client.query_llm(prompts=["The capital of France is"], max_tokens=4))
    finally:
        server.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
