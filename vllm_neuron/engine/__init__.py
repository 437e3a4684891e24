"""Code that the V0 and V1 workers share, and that needs vLLM's types.

It covers the admission of requests, sampling options, loading the model, LoRA adapters and metrics.
"""
