"""Lighteval 0.13."""
