"""The step logic that the V0 and V1 engines share. It imports neither vLLM nor a framework."""
