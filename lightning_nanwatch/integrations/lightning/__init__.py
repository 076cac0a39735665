"""What ties the guard to a Trainer."""
