"""What both workers share that needs vLLM's types: admission, options, loading, adapters."""
