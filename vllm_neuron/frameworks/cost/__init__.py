"""Estimates the time that a step takes on the device, by counting the work in its graphs."""
