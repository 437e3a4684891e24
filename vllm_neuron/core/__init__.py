"""What both engine generations share. Never imports vLLM or a framework."""
