"""The guard in a loop without a Trainer: plain PyTorch, or Lightning Fabric."""
