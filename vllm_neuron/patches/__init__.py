"""Every patch of vLLM. Each says why it exists, and which of the tested releases need it.

This file imports nothing, because it loads while vLLM is still importing itself.
"""
