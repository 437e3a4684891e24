"""The types and settings that differ between vLLM releases. Nothing here patches vLLM."""
