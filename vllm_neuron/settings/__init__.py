"""Turns vLLM's flags, the override dictionary and the environment into one frozen Spec.

Throughout this package, ``user_args`` holds only the engine arguments that the user chose, under
their names in vLLM's EngineArgs. The settings are read once.
"""
