"""The arithmetic of sampling, which the host's sampler and the graphs share."""
