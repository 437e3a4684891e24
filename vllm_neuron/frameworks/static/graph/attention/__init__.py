"""Attention over our key/value cache."""
