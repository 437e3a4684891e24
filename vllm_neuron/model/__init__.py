"""Facts about a checkpoint: its configuration, its layers, its weights and its adapters."""
