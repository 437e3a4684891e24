"""Runs NNsight 0.8 on this backend.

The code uses NNsight's private interfaces, so it checks NNsight's version.
"""
