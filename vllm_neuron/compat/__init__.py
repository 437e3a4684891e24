"""Every difference between vLLM releases, and every patch of vLLM, each with its reason."""
