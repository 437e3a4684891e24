"""Reads a layer's output, and steers generation. Set VLLM_NEURON_CPU_MODE=1."""

import sys

from nnsight.modeling.vllm import VLLM


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = VLLM(name, max_model_len=128, dispatch=True)
    with model.trace("The capital of Japan is", max_tokens=1):
        japan = model.model.layers[-1].output[-1].save()
    with model.trace("The capital of France is", max_tokens=3, temperature=0) as tracer:
        model.model.layers[-1].output[-1] = japan
        result = tracer.result.save()
    print("Steered:", result.outputs[0].text)


if __name__ == "__main__":
    main(*sys.argv[1:])
