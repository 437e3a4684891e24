"""Runs Lighteval 0.13 on this backend."""
