"""The cases that every Device must pass, against Hugging Face's own output."""
