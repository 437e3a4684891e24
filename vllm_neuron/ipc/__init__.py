"""Runs a framework in a child process, or watches one that runs in this process for hangs."""
