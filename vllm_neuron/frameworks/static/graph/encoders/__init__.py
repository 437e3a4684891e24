"""A multimodal model's vision tower as static graphs, which turn an image into token vectors."""
