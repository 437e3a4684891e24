"""The torch-neuronx framework, which runs a Hugging Face model as graphs of static shapes.

CPU mode runs the same code eagerly on the host.
"""
