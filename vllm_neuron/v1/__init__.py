"""The worker for the V1 engine: vLLM 0.13 and later."""
