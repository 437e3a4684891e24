"""Run one with `make benchmark NAME=step_time`. docs/performance.md has the results."""
