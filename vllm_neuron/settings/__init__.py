"""From flags, the override dictionary and the environment to one frozen Spec, read once."""
