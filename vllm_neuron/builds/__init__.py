"""Compiled builds: what identifies one, and where it is kept."""
