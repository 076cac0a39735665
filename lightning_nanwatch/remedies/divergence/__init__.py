"""Tell when training has diverged, go back to before it, and go on with a lower learning rate."""
