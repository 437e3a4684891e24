"""Subclasses of the NxDI models that cannot run a Hugging Face checkpoint as they ship."""
