"""The guard under DeepSpeed, whose engine keeps the gradients and the update to itself."""
