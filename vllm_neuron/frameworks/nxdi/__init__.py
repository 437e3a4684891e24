"""The framework for AWS's NxD Inference library (NxDI), in its releases 0.5, 0.8 and 0.9."""
