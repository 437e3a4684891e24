"""Estimates the memory that a model takes on each core, before anything is compiled."""
