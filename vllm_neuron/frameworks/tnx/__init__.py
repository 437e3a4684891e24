"""transformers-neuronx."""
