"""The narrow interface between the engines and the frameworks. Never imports vLLM."""
