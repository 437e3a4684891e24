from vllm_neuron.cli import app

app(prog_name="vllm-neuron")
