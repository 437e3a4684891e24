"""Any Hugging Face causal language model, as graphs of static shapes."""
