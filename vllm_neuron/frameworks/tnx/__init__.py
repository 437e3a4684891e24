"""The framework for AWS's transformers-neuronx library, which we call TNX for short."""
