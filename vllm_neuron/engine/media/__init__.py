"""Takes a request's images, videos and audio from vLLM, and refuses those that cannot be served."""
