"""The cases that every Device must pass. They compare its output with Hugging Face's."""
