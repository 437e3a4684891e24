"""Reads a checkpoint's tensors one at a time, in whatever format they are stored."""
