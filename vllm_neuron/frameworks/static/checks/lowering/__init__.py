"""Checks the static graphs through torch-xla, with no device and no Neuron compiler.

torch-neuronx lowers a model in the same way before it compiles. Here XLA runs on the CPU.
"""
