"""The worker for vLLM 0.9.2."""
