"""Start ranks on a machine with many GPUs, one, or none."""
