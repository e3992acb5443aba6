"""The training step, the epoch loop, and trials that share a device."""
