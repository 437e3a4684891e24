"""Runs the frameworks in a child process under another interpreter, or watches them here."""
