"""Find the samples that a step fails on, and train without them."""
