"""Runs the Neuron compiler for any framework: its jobs, flags, cache and host memory."""
