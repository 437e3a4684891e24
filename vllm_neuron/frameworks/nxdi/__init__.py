"""NxD Inference 0.5, 0.8 and 0.9."""
