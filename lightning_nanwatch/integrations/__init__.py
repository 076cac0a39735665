"""What ties the guard to a training loop."""
