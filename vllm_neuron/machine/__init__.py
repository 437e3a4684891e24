"""Facts about this machine: its NeuronCores, its instance type and its processes."""
