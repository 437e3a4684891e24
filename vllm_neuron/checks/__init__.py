"""The checks of a loaded Device: the one at every start, and the conformance cases."""
