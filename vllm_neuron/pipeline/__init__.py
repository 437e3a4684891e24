"""A Device whose layers are divided among the stages of a pipeline."""
