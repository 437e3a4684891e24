"""Divides a model among the cores, and among the stages of a pipeline."""
